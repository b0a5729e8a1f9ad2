import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import RELEASED, dialogue

from reg.config.training import Retriever
from reg.retrieval import scoring
from reg.retrieval.calibration import plan_scale
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Index, Shard, shard_of
from reg.retrieval.planner import Plan
from reg.runtime.local import LocalExecutor
from reg.runtime.storage import Location
from reg.safety.pseudonyms import stored_id
from reg.training.data.candidates import Candidates


def index_of(names, keys, shards):
    table = pa.table({"conversation_id": pa.array(names, pa.string()), "turn": range(len(names))})
    homes = np.array([shard_of(name, shards) for name in names])
    return Index(Shard.build(table.filter(homes == number), keys[homes == number]) for number in range(shards))


@given(st.lists(st.sampled_from("abcde"), min_size=1, max_size=30), st.integers(1, 6), st.integers(1, 40))
def test_sharded_search_is_exact_and_skips_the_own_conversation(names, shards, k):
    random = np.random.default_rng(len(names))
    keys, query = random.normal(size=(len(names), 4)).astype("f"), random.normal(size=(1, 4)).astype("f")
    [hits] = index_of(names, keys, shards).search(query, k, [{"a", "b"}])
    best = [row for row in np.argsort(-keys @ query[0]) if names[row] not in "ab"][:k]
    assert [hit.exemplar()["turn"] for hit in hits] == best


@pytest.mark.parametrize(("chance", "kept"), [(0, 1), (0.5, 0.5), (1, 0)])
def test_augmentation_swaps_at_its_rate_and_never_draws_the_own_conversation(chance, kept):
    names, random = ["own"] * 300 + [str(n) for n in range(700)], np.random.default_rng(0)
    index, query = index_of(names, random.normal(size=(1000, 4)).astype("f"), 2), np.ones(4, "f")
    with LocalExecutor().actors([lambda shard=shard: shard for shard in index.shards]) as shards:
        candidates, queries, own = Candidates(shards, 2), np.tile(query, (100, 1)), ["own"] * 100
    proposed = candidates.proposed(queries, 6, own)
    rounds, best = (
        candidates.augmented(proposed, queries, own, 6, chance, random),
        [one.exemplar for one in proposed[0]],
    )
    assert best == [hit.exemplar() for hit in index.search(query[None], 6, [{"own"}])[0]]
    assert all(len(found) == 6 and found[0].score >= found[-1].score for found in rounds)
    assert all(one.exemplar["conversation_id"] != "own" for found in rounds for one in found)
    assert np.mean([one.exemplar in best for found in rounds for one in found]) == pytest.approx(kept, abs=0.06)


@pytest.mark.parametrize("scale", [1, 0.03])
def test_the_score_by_hand(tiny, scale):
    plan = Plan(
        np.array([[2, 0, 0, 2]]),
        np.array([[False, False, False, True]]),
        *np.array([[[0.8, 0.2]], [[0.2, 0.8]], [[0.8, 0.2]]]),
        *np.zeros((2, 1, 0)),
        scale,
    )
    [key] = scoring.keys(np.array([[0.6, 0.8] + [0] * 30]), np.array([[0, 0, 0, 0]]), np.array([[0.5, 0.5]]))
    config = Retriever(level_weight=0.25, feeling_weight=2, clash_weight=0.5)
    encoder, vectors = Encoder.pretrained(str(tiny / "encoder"), 32), np.eye(1, 32, dtype=np.float32)
    loose, strict = (scoring.queries(encoder, vectors, plan, config, strict=s)[0] @ key for s in (False, True))
    assert loose == pytest.approx(0.6 + scale * (-0.25 - 0.25 + 2 * 0.5 - 0.5 * 0.5))
    assert strict == pytest.approx(loose - 10)


def test_the_int8_encoder_is_near_the_exact_one_and_ignores_its_batch():
    dialogues = [dialogue("I lost my job."), dialogue("what a day", "oh ?", "my dog died " * 100), dialogue("[SEP]")]
    exact, fast = (Encoder.load(Location.of(RELEASED / "1/run/retriever"), int8) for int8 in (False, True))
    vectors = fast.embed(dialogues)
    assert 0 < np.abs(vectors - exact.embed(dialogues)).max() < 0.02
    assert np.array_equal(vectors[:1], fast.embed(dialogues[:1]))


def test_an_older_runs_personal_id_is_still_the_own_conversation():
    [shard] = index_of(["jo@example.org", "other"], np.eye(2, dtype="f"), 1).shards
    queries, own = np.eye(2, dtype="f")[:1], [stored_id("jo@example.org")]
    with LocalExecutor().actors([lambda: shard]) as shards:
        candidates = Candidates(shards, 1)
    [found] = candidates.augmented(candidates.proposed(queries, 9, own), queries, own, 9, 0, np.random.default_rng(0))
    assert [one.exemplar["conversation_id"] for one in found] == ["other"] * 9


@pytest.mark.parametrize(("replies", "expected"), [("aabb", 0.3), ("abab", 1), ("aaaa", 1)])
def test_the_plan_gives_way_only_where_replies_follow_the_topic(replies, expected):
    """Pairs 0 and 1 share a topic, worth 1. Pairs 0 and 2 share a feeling, worth 2."""
    topics, feelings = np.eye(2)[[0, 0, 1, 1]], np.eye(2)[[0, 1, 0, 1]]
    assert plan_scale(np.hstack([topics, feelings]), 2 * feelings, list(replies), list("wxyz")) == expected
