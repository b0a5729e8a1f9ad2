"""Reuses the results in an earlier output, so that a growing corpus costs only what is new or changed in it."""

import hashlib
import pickle
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import reg
from reg.config.reading import Options
from reg.corpus.inputs import Source
from reg.corpus.reader import open_corpus
from reg.errors import InputError
from reg.runtime.storage import Location

_BATCH_SIZE = 4096


class EarlierResults:
    """The added columns of earlier pairs, by a hash of their text, in a temporary database."""

    def __init__(self, output: Location, added: pa.Schema, judges: Mapping[str, str]) -> None:
        """Only pairs with all the `added` columns count, and with the names of today's `judges` in those columns."""
        self.added = added
        self.count = 0
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE results (digest PRIMARY KEY, row) WITHOUT ROWID")
        try:
            for pairs in _batches(output, added):
                self._store(pairs, judges)
        except (InputError, pa.ArrowException, KeyError, OSError, TypeError, ValueError):
            return  # a damaged output is about to be replaced, and what could not be read of it is done again

    def close(self) -> None:
        self._db.close()

    def look_up(self, pairs: pa.Table) -> list[tuple[Any, ...] | None]:
        query = "SELECT row FROM results WHERE digest = ?"
        found = (self._db.execute(query, (digest,)).fetchone() for digest in _digests(pairs))
        return [row and pickle.loads(row[0]) for row in found]

    def completed(self, pairs: pa.Table, new: pa.Table | None) -> pa.Table:
        """Return the pairs with their added columns: the earlier ones, and those of `new` for the rest, in order."""
        fresh = iter(_rows(new, self.added.names) if new else ())
        rows = [row or next(fresh) for row in self.look_up(pairs)]
        for field, values in zip(self.added, zip(*rows, strict=True), strict=True):
            pairs = pairs.append_column(field, pa.array(values, field.type))
        return pairs

    def _store(self, pairs: pa.Table, judges: Mapping[str, str]) -> None:
        for column, name in judges.items():
            pairs = pairs.filter(pc.equal(pairs[column], name))
        if "empathy" in self.added.names:
            pairs = pairs.filter(pc.is_valid(pairs["empathy"]))  # an LLM may have given no scores
        rows = map(pickle.dumps, _rows(pairs, self.added.names))
        self._db.executemany("INSERT OR IGNORE INTO results VALUES (?, ?)", zip(_digests(pairs), rows, strict=True))
        self.count += len(pairs)


def stamp_file(output: Location) -> Location:
    return output.parent / f".{output.name}.stamp.json"


def write_stamp(output: Location, added: pa.Schema) -> None:
    stamp_file(output).write_json(_stamp(output, added.names))


def _stamp(output: Location, columns: list[str]) -> dict[str, Any]:
    """Say what made an output. The stamp only saves work, so any other format of it counts as none."""
    return {
        "format": 1,
        "code": _code_digest(),
        "sizes": [file.size() for file in _files_of(output)],
        "columns": columns,
    }


@cache
def _code_digest() -> int:
    """Return a checksum of the code and the bundled models that make results."""
    folders = (Path(reg.__file__).with_name(name) for name in ("attributes", "safety", "tagging"))
    files = sorted(file for folder in folders for file in folder.rglob("*.*") if file.suffix != ".pyc")
    return reduce(lambda checksum, file: zlib.crc32(file.read_bytes(), checksum), files, 0)


def _files_of(output: Location) -> list[Location]:
    return output.children() if output.is_folder() else [output]


def _batches(output: Location, added: pa.Schema) -> Iterator[pa.Table]:
    """Yield an output's texts and added columns, if its stamp says that this very code added them."""
    files = _files_of(output)
    stamp = stamp_file(output).read_json()
    if stamp | {"columns": []} != _stamp(output, []) or not set(stamp["columns"]) >= set(added.names):
        return
    if files[0].name.lower().endswith(".parquet"):
        for file in files:
            with file.open() as stream:
                batches = pq.ParquetFile(stream).iter_batches(_BATCH_SIZE, columns=["context", "reply", *added.names])
                yield from (pa.Table.from_batches([batch]) for batch in batches)
        return
    with open_corpus([Source(output, output.name, output.path)], Options()) as corpus:
        for pairs in corpus.batches(_BATCH_SIZE):
            columns = {field.name: _typed(pairs[field.name], field.type) for field in added}
            yield pa.table({"context": pairs["context"], "reply": pairs["reply"], **columns})


def _typed(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """A CSV file has only texts, and an empty one for no value."""
    return (pc.if_else(pc.equal(column, ""), None, column) if column.type == pa.string() else column).cast(kind)


def _rows(pairs: pa.Table, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*(pairs[name].to_pylist() for name in names), strict=True)


def _digests(pairs: pa.Table) -> list[bytes]:
    """Hash each pair's roles and texts. They are joined in Arrow, which is several times faster than in Python."""
    contexts = pairs["context"].combine_chunks()
    messages = contexts.flatten()
    lengths = pc.utf8_length(messages.field("content")).cast(pa.string())
    joined = pc.binary_join_element_wise(messages.field("role"), lengths, messages.field("content"), " ")
    offsets = pc.subtract(contexts.offsets, contexts.offsets[0])
    texts = pc.binary_join(pa.ListArray.from_arrays(offsets, joined), "\0")
    whole = pc.binary_join_element_wise(texts, pairs["reply"].combine_chunks(), "\0\0").cast(pa.binary())
    return [hashlib.blake2b(text, digest_size=16).digest() for text in whole.to_pylist()]
