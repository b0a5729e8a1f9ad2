"""Reading in groups of files, and choosing and ordering the training pairs."""

from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import chat, saved

import reg
from reg.attributes.levels import ATTRIBUTES
from reg.config.reading import Options
from reg.config.training import Data
from reg.corpus import staging
from reg.corpus.inputs import find_files
from reg.corpus.reader import read_whole
from reg.runtime.local import LocalExecutor
from reg.runtime.parts import part
from reg.runtime.storage import Location
from reg.training.data.dataset import Dataset
from reg.training.data.stream import STRIP_PAIRS, BalancedStream, Stream

fields = st.fixed_dictionaries(
    {}, optional={"emotion": st.just("sad"), "rank": st.sampled_from([1, 2.5, "top", None]), "Team": st.just("a")}
)


def table_of(parts):
    return pa.concat_tables(one.file.read_table() for one in parts)


@given(st.lists(st.dictionaries(st.sampled_from("abcd"), fields, min_size=1), min_size=2, max_size=4))
def test_groups_give_what_one_reader_gives(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("groups")
    for number, rows in enumerate(files):
        lines = [chat("Hi", f"Hello {number}", id=name, **more) for name, more in rows.items()]
        saved(folder, "".join(lines).replace("Team", ("Team", "team")[number % 2]), f"in/{number}.jsonl")
    found = find_files([folder / "in"], Counter())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "GROUP_BYTES", 1)
        read = staging.stage(found, Options(), Location.of(folder), lambda c: next(c.batches(9)), LocalExecutor())
    pairs, corpus = read_whole(found, Options())
    assert len(read.results) == len(files)
    assert pa.concat_tables(read.results) == pairs
    assert read.tally.ledger() == corpus.tally.ledger()


@pytest.mark.parametrize(("ids", "groups"), [("abcd", 2), ("abbc", 1)])
def test_a_tables_parts_are_read_apart_unless_they_share_a_conversation(tmp_path, monkeypatch, ids, groups):
    monkeypatch.setattr(staging, "GROUP_BYTES", 1)
    for number, own in enumerate((ids[:2], ids[2:])):
        rows = pa.table({"conversation_id": list(own), "context": ["Hi"] * 2, "reply": ["Hello"] * 2})
        part(Location.of(tmp_path / "in"), number).write_table(rows)
    found = find_files([tmp_path / "in"], Counter())
    read = staging.stage(found, Options(), Location.of(tmp_path), lambda c: next(c.batches(9)), LocalExecutor())
    assert len(read.results) == groups
    assert pa.concat_tables(read.results) == reg.read(tmp_path / "in")


@pytest.mark.parametrize("most", [None, 30])
def test_whole_conversations_are_chosen_however_they_are_grouped(tiny, tmp_path, monkeypatch, most):
    for number, line in enumerate((tiny / "chats.jsonl").read_text().splitlines()):
        saved(tmp_path, line, f"in/{number:02}.jsonl")
    settings, chosen = Data(train=str(tmp_path / "in"), valid_pairs=8, max_pairs=most), []
    for size in (2**30, 4000):
        monkeypatch.setattr(staging, "GROUP_BYTES", size)
        data = Dataset.read(settings, 0, Location.of(tmp_path / "work"))
        chosen.append([Counter(table_of(parts)["conversation_id"].to_pylist()) for parts in (data.train, [data.valid])])
    [train, valid], every = chosen[0], Counter(reg.read(tmp_path / "in")["conversation_id"].to_pylist())
    assert len(data.train) > 1
    assert chosen[1] == [train, valid]
    assert (valid.total(), train.keys() & valid.keys()) == (8, set())
    assert all(count == every[name] for name, count in train.items())
    assert 30 <= train.total() < 34 if most else len(train | valid) == 60


def test_each_epoch_holds_each_pair_once(tmp_path):
    sizes, numbers = [3 * STRIP_PAIRS, 1, STRIP_PAIRS + 50], iter(range(1000))
    for number, size in enumerate(sizes):
        table = pa.table({"n": [next(numbers) for _ in range(size)]})
        part(Location.of(tmp_path), number).write_table(table, row_group_size=STRIP_PAIRS)
    stream, count = Stream(Location.of(tmp_path), sizes, seed=0), sum(sizes)
    taken = [n for start in range(0, 2 * count, 70) for n in stream.take(start, 70)["n"].to_pylist()]
    first, second = taken[:count], taken[count : 2 * count]
    assert sorted(first) == sorted(second) == list(range(count))
    assert first != second
    assert stream.take(5, 2 * count - 5)["n"].to_pylist() == taken[5 : 2 * count]


def test_balancing_favours_rare_levels_but_only_after_the_plain_share(tmp_path):
    levels = dict.fromkeys(ATTRIBUTES, ["low"] * 3000) | {"exploration": ["mid", *["low"] * 19] * 150}
    part(Location.of(tmp_path), 0).write_table(pa.table(levels | {"n": range(3000)}), row_group_size=STRIP_PAIRS)
    taken = BalancedStream(Location.of(tmp_path), [3000], 0, plain_share=0.8, balance=1).take(0, 1000)
    rare = [level == "mid" for level in taken["exploration"].to_pylist()]
    assert len(set(taken["n"].to_pylist())) == 1000
    assert sum(rare[:800]) / 800 == pytest.approx(0.05, abs=0.01)
    assert sum(rare[800:]) / 200 > 0.25
