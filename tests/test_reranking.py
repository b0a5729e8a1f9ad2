"""Several candidates, and what guides a reply with a request."""

from dataclasses import replace

import pytest
from support import RELEASED, dialogue

import reg
from reg import config
from reg.attributes.sentiment import works_against
from reg.bot import Replier
from reg.generation.jobs import Draft, Wishes
from reg.generation.reranking import Reranker, agreement, copied
from reg.retrieval.encoder import Encoder
from reg.run import Run

RUN = Run.open(RELEASED / "1/run")
DRAFT = Draft(dialogue("My dog is ill.", "Oh no, poor thing.", "He will not eat."), {}, frozenset(), [], False)
MERITS = [name for name in config.Rerank.model_fields if name != "exemplars"]


def test_merits_by_hand():
    # Against the first, 2 of 3 and 3 words are shared, and 1 of 2 and 2 pairs. Against the second, nothing.
    assert agreement("so sorry friend", ["So sorry!", "wow"]) == pytest.approx((2 / 3 + 1 / 2) / 4)
    assert copied("so my dog is ill", ["My dog is", "dog is ill"], 3) == pytest.approx(2 / 3)
    assert agreement("", []) == copied("", [], 2) == 0
    assert [works_against(value, level) for level in ("low", "mid", "high") for value in (-1, 1)] == [0, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("merit", "worse", "better", "changes"),
    [
        ("consensus", "How nice.", "I am so sorry.", {"neighbours": ("So sorry.",)}),
        ("context", "How nice.", "My dog is ill. Oh no, poor thing. He will not eat.", {}),
        ("echo", "So he will not eat.", "Call the vet.", {}),
        ("repetition", "The poor thing.", "My dog is ill too.", {}),
        ("untidy", "thats sad", "That's sad.", {}),
        (
            "levels",
            "I see.",
            "What did the vet say?",
            {"attributes": {"exploration": "high"}, "requested": {"exploration"}},
        ),
    ],
)
def test_each_merit_can_overturn_the_generators_order(merit, worse, better, changes):
    def chosen(weight):
        weights = config.Rerank(**dict.fromkeys(MERITS, 0) | {"order": 1e-4, merit: weight})
        reranker = Reranker(weights, Encoder.load(RUN.folder / "retriever"), RUN.folder / "tagger")
        return reranker.best(replace(DRAFT, **changes), [worse, better])

    assert (chosen(0), chosen(1)) == (0, 1)


def test_reranking_changes_replies_and_shows_no_more_exemplars():
    dialogues = reg.read(RELEASED / "1/chats.jsonl")["context"].to_pylist()[:12]
    replier = Replier(RUN, RUN.config_with({"decoding.candidates": 4}))

    def replies(**wishes):
        return replier.answer(dialogues, {}, [()] * 12, [Wishes(**wishes)] * 12)

    plain = reg.load(RELEASED / "1/run").replies(dialogues)
    assert replies(rerank=False) == plain != replies() == replies()
    assert [reply.exemplars for reply in replies()] == [reply.exemplars for reply in plain]
    assert replies(temperature=1, seed=1) == replies(temperature=1, seed=1) != replies(temperature=1, seed=2)
    assert {len(reply.text.split()) for reply in replies(max_tokens=2)} <= {1, 2}
