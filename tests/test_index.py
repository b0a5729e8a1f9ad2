"""`reg index add` and `remove`."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import RELEASED, chat, dialogue, read_lines, saved

import reg
from reg.cli.main import main
from reg.config.training import Data, Retriever
from reg.errors import JobError
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import ReplyRequest
from reg.retrieval import editing, vectors
from reg.run.run import Run
from reg.runtime import lease
from reg.runtime.storage import Location
from reg.training.data.dataset import Dataset

CHATS = RELEASED / "1/chats.jsonl"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RELEASED / "1/run", tmp_path / "run")


@pytest.fixture
def index(run, capsys):
    def index(verb, *words):
        assert main(["index", verb, str(run), *map(str, words)]) == 0
        return capsys.readouterr().out

    return index


def stored(run):
    """From every Parquet file in the folder, whether the manifest names it or not."""
    return [row for file in run.rglob("*.parquet") for row in pq.read_table(file).drop_columns("topic").to_pylist()]


def test_an_added_conversation_is_redacted_found_and_replaced(run, index, tmp_path):
    before, said = len(stored(run)), "my dog and my cat are so good"
    assert "Added 1 conv" in index("add", saved(tmp_path, chat(said, "Call 020 7946 0958", "Ok", "Bye", id="007")))
    assert "Added 0 conversations, replaced 1" in index(
        "add", saved(tmp_path, chat(said, "Call 020 7946 0959", id="007"))
    )
    [new] = [row for row in stored(run) if row["conversation_id"] == "007"]
    assert (new["reply"], len(stored(run))) == ("Call [number]", before + 1)
    levels = {name: new[name] for name in ("sentiment", "emotional_presence", "interpretation", "exploration")}
    assert reg.load(run).reply(dialogue(said), levels).exemplars[0]["conversation_id"] == "007"
    assert main(["evaluate", str(run), str(CHATS), "--limit", "3"]) == 0


def test_a_removed_conversation_is_gone_and_stays_out(run, index, tmp_path):
    shutil.copytree(run / "index/1", run / "index/2-left-by-a-kill")
    printed = index("remove", "sample-003", "--ids", saved(tmp_path, '\ufeff"sample-004"\r\n\r\nnobody\r\n'))
    assert printed.splitlines() == ["Removed 2 of 3 conversations. The index is at version 2.", "Not found: nobody"]
    gone = {"sample-003", "sample-004"}
    assert len(stored(run)) == sum(row["conversation_id"] not in gone for row in stored(RELEASED / "1/run"))
    assert set(json.loads((run / "manifest.json").read_text())["removed"]) == gone

    renamed = [row | {"id": "renamed"} if row["id"] == "sample-004" else row for row in read_lines(CHATS)]
    source = saved(tmp_path, "\n".join(map(json.dumps, renamed)))
    assert "left out 2" in index("add", source)
    assert not {*gone, "renamed"} & {row["conversation_id"] for row in stored(run)}
    data = Dataset.read(Data(train=str(source), exclude=str(run)), 0, Location.of(tmp_path / "work"))
    used = {name for one in (*data.train, data.valid) for name in one.file.read_table()["conversation_id"].to_pylist()}
    assert (len(used), used & {*gone, "renamed"}, set(data.removed["removed"])) == (18, set(), gone)


def test_a_held_out_conversation_stays_out_and_a_common_opening_does_not(run, index, tmp_path):
    index("add", saved(tmp_path, chat("Hi", "Hello", id="short")))
    assert "Not found: unseen" in index("remove", "short", "unseen")
    more = chat("a", "b", id="unseen") + chat("Hi", "Hello", "It broke", "Oh no", id="other")
    assert "Added 1 conversations, replaced 0, and left out 1" in index("add", saved(tmp_path, more))


def test_transcripts_without_an_id_are_told_apart(run, index, tmp_path):
    for name, said in (("a.csv", "My zebra is ill"), ("b.csv", "My yak is lost")):
        assert "Added 1 conversations, replaced 0" in index(
            "add", saved(tmp_path, f"role,text\nuser,{said}\nagent,Oh", name)
        )
    assert "Added 0 conversations, replaced 1" in index("add", tmp_path / "a.csv")
    assert all(animal in str(stored(run)) for animal in ("zebra", "yak"))


def test_the_users_own_id_removes_it_however_the_files_were_given(run, index, tmp_path):
    files = [
        saved(tmp_path, f"id,context,reply\n4711,{said},Oh\n", name)
        for name, said in (("jan.csv", "zebra"), ("feb.csv", "yak"))
    ]
    index("add", *files, saved(tmp_path, chat("gnu", "Oh", id="other:4711"), "other.jsonl"))
    assert "4711 was stored as feb.csv:4711, jan.csv:4711" in index("remove", "4711")
    assert [animal in str(stored(run)) for animal in ("zebra", "yak", "gnu")] == [False, False, True]
    changed = saved(tmp_path, "id,context,reply\n4711,zebras again,Oh\n", "mar.csv")
    for given in (files[:1], [changed], [files[1], changed]):
        assert "Added 0 conversations" in index("add", *given)


def test_a_file_with_a_long_number_in_its_name_can_be_replaced_and_removed(run, index, tmp_path):
    names = ("export_1704067200.csv", "export_1706745600.csv")
    index("add", *(saved(tmp_path, "id,context,reply\n4711,zebra,Oh\n", name) for name in names))
    assert "replaced 1" in index("add", saved(tmp_path, "id,context,reply\n4711,yak,Oh\n", names[0]))
    assert [str(stored(run)).count(animal) for animal in ("zebra", "yak")] == [1, 1]
    index("remove", "4711")
    assert [str(stored(run)).count(animal) for animal in ("zebra", "yak")] == [0, 0]


def test_a_removed_exchange_does_not_return_inside_a_longer_conversation(run, index, tmp_path):
    secret = ["I am Maria Lopez and my zebra has a rash", "Sorry to hear that, Maria."]
    stock = ["I need some help please", "Of course."]
    inside = chat("Hi", "Hello", *stock, *secret, "Bye", "Bye", id="longer")
    others = chat(*stock, "It broke", "Oh no", id="unrelated")
    index("add", saved(tmp_path, chat(*stock, *secret, id="mine") + inside + others))
    assert "Also removed longer" in index("remove", "mine")
    later = chat("Hi", "Hello", *secret, id="later") + chat(*stock, "It is late", "Oh no", id="new")
    assert "Added 1 conversations, replaced 0, and left out 1" in index("add", saved(tmp_path, later))
    assert "zebra" not in str(stored(run))
    assert {"unrelated", "new"} <= {row["conversation_id"] for row in stored(run)}


def test_a_removal_reaches_the_report(run, index):
    name = re.search(r"sample-\d+", (run / "report.html").read_text())[0]
    index("remove", name)
    page = (run / "report.html").read_text()
    assert (name in page, "Sample replies" in page, "Loss curves" in page) == (False, False, True)


@pytest.mark.parametrize("name", ["jo.smith@example.org", "+447700900123", "Maria Lopez"])
def test_a_personal_id_is_neither_stored_nor_shown_and_still_removes(run, index, tmp_path, name):
    def shown():
        exemplars = ReplyPipeline(Run.open(run)).drafter([ReplyRequest(dialogue("Hi"), exemplars=99)])[0].exemplars
        return [exemplar["conversation_id"] for exemplar in exemplars if "zebra" in exemplar["reply"]]

    index("add", source := saved(tmp_path, chat("Hi", "A zebra!", id=name)))
    [alias] = shown()
    assert name not in alias + str(stored(run))
    assert alias not in str(stored(run))  # or a guessed address could be confirmed by hashing it
    assert "Removed 1 of 1" in index("remove", alias if "@" not in name else name.upper())
    assert (shown(), name in (run / "manifest.json").read_text()) == ([], False)
    assert "left out 1" in index("add", source)


def test_an_emptied_run_still_replies(run, index):
    index("remove", *{row["conversation_id"] for row in stored(run)})
    reply = reg.load(run).reply(dialogue("Hi"))
    assert (bool(reply.text), reply.exemplars) == (True, [])


def test_changes_at_once_all_apply(run):
    names = sorted({row["conversation_id"] for row in stored(run)})[:4]
    with ThreadPoolExecutor(4) as pool:
        versions = list(pool.map(lambda name: editing.remove(Run.open(run), [name]).version, names))
    assert (sorted(versions), Run.open(run).manifest.removed) == ([2, 3, 4, 5], names)
    assert not set(names) & {row["conversation_id"] for row in stored(run)}
    assert not list(run.glob(".*"))


def test_a_live_claim_refuses_and_a_dead_one_expires(tmp_path):
    with lease.leased(Location.of(tmp_path)) as held:
        with pytest.raises(JobError, match="another command"), lease.leased(Location.of(tmp_path), 0):
            pass
        os.utime(next(tmp_path.iterdir()), (1, 1))
        with lease.leased(Location.of(tmp_path)), pytest.raises(JobError, match="took over"):
            held.check()


def test_a_large_shard_is_compressed_and_a_change_rounds_no_key_again():
    random, settings = np.random.default_rng(0), Retriever(exact_up_to=100, probes=8)
    keys = (random.normal(size=(50, 21))[random.integers(50, size=4000)] + random.normal(size=(4000, 21)) / 4).astype(
        "f"
    )
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    exact, large = vectors.build(keys), vectors.build(keys, settings)
    truth, found = (vectors.searcher(index)(keys[:200], 10)[1] for index in (exact, large))
    assert (large.d, faiss.extract_index_ivf(large).code_size) == (21, 32)
    assert np.mean([len(set(a) & set(b)) for a, b in zip(truth, found, strict=True)]) > 9
    kept = large.reconstruct_n(0, 4000)[100:]
    assert np.array_equal(vectors.build(kept, settings, large).reconstruct_n(0, 3900), kept)


@pytest.mark.parametrize("count", [0, 3, 500])
def test_exact_keys_are_searched_and_stored_as_faiss_does(count):
    keys, queries = (np.random.default_rng(n).normal(size=(n, 21)).astype("f") for n in (count, 40))
    theirs = faiss.IndexFlatIP(21)
    theirs.add(keys)
    stored = faiss.serialize_index(theirs).tobytes()
    assert vectors.to_bytes(vectors.build(keys)) == stored
    ours = vectors.from_bytes(stored)
    (scores, rows), (their_scores, their_rows) = vectors.searcher(ours)(queries, 5), theirs.search(queries, 5)
    assert np.array_equal(rows, their_rows[:, :count])
    assert np.allclose(scores, their_scores[:, :count], atol=1e-5)
    odd = vectors.searcher(ours, np.arange(1, count, 2))(queries, count)[1]
    assert [list(row) for row in odd] == [
        [n for n in row if n % 2] for row in vectors.searcher(ours)(queries, count)[1]
    ]
