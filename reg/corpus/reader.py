"""The one reader: finds out what each input is, and gives its pairs."""

import csv
import hashlib
import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pydantic_core import from_json

from reg import samples
from reg.corpus import chats, empathetic, tagged
from reg.corpus.pairs import PAIR, Pair
from reg.errors import InputError
from reg.storage import Location, PathLike

MAX_LINE_CHARACTERS = 16_000_000
_TITLE_LINES = 20
_UNKNOWN_TERMS = "Those of the conversations' source, which the file does not state"

csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class Corpus:
    pairs: pa.Table
    left_out: Counter[str]
    """What the files held that is in no pair, by kind."""
    terms: dict[str, str]
    """Credit and terms of use, by file name."""

    def summary(self) -> str:
        conversations = len(self.pairs["conversation_id"].unique())
        left_out = ", ".join(f"{kind}: {count:,}" for kind, count in self.left_out.items() if count)
        return f"{len(self.pairs):,} pairs in {conversations:,} conversations" + (
            f" (left out: {left_out})" if left_out else ""
        )

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for batch in self.pairs.to_batches(4096):
            for row in batch.to_pylist():
                digest.update(json.dumps(row).encode())
        return digest.hexdigest()


def read(source: PathLike | Sequence[PathLike]) -> pa.Table:
    """The context and reply pairs of a file, a corpus name, or a list of them."""
    return read_corpus([source] if isinstance(source, str | os.PathLike) else source).pairs


def read_corpus(sources: Sequence[PathLike]) -> Corpus:
    if not sources:
        raise InputError("no input: give at least one file")
    left_out: Counter[str] = Counter()
    files: dict[str, list[Pair]] = {}
    terms = {}
    for source in map(str, sources):
        file = _locate(source)
        if file.path in files:
            raise InputError(f"{source}: given twice; name each input once")
        pairs, terms[file.name] = _parse(file, source, left_out)
        files[file.path] = list(pairs)
        if not files[file.path]:
            raise InputError(f"{source}: no pairs; a pair needs a message from the user and a reply after it")
    _separate_ids(files)

    rows = [pair for pairs in files.values() for pair in pairs]
    extras = [pa.field("emotion", pa.string())] if any(row["emotion"] for row in rows) else []
    extras += list(tagged.TAGS) if any("tagger" in row for row in rows) else []
    return Corpus(pa.Table.from_pylist(rows, pa.schema([*PAIR, *extras])), left_out, terms)


def _locate(source: str) -> Location:
    if source == samples.NAME:
        return Location.of(samples.CONVERSATIONS)
    file = Location.of(source)
    if source.lower().partition(":")[0] == empathetic.NAME and (not file.exists() or file.is_folder()):
        return Location.of(empathetic.download(source))
    if not file.exists():
        raise InputError(f"{source}: no such file; check the path")
    return file


def _parse(file: Location, source: str, left_out: Counter[str]) -> tuple[Iterable[Pair], str]:
    if file.is_folder() or file.name.lower().endswith(".parquet"):
        parts = [part for part in file.children() if part.name.endswith(".parquet")] if file.is_folder() else [file]
        if not parts:
            raise InputError(f"{source}: a folder, but not an output of `reg tag`; name the files in it")
        return tagged.read(tagged.parquet_rows(parts), left_out), _UNKNOWN_TERMS

    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {number}: not UTF-8 text; save the file as UTF-8") from None
    lines = [(n, line.strip("\r\n")) for n, line in enumerate(io.StringIO(text, newline=""), 1) if line.strip()]
    if not lines:
        raise InputError(f"{source}: the file is empty")
    if long := next((n for n, line in lines if len(line) > MAX_LINE_CHARACTERS), None):
        raise InputError(f"{source}, line {long}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters")

    if lines[0][1].lstrip().startswith("{") or file.name.lower().endswith(".jsonl"):
        if _is_pair(lines[0][1]):
            return tagged.read(((f"{source}, line {n}", line) for n, line in lines), left_out), _UNKNOWN_TERMS
        return chats.read(lines, source, left_out), samples.TERMS if source == samples.NAME else _UNKNOWN_TERMS
    for above, (number, line) in enumerate(lines[:_TITLE_LINES]):
        if empathetic.header_of(line):
            left_out["lines above the header"] += above
            return empathetic.read(lines[above:], source, left_out), empathetic.TERMS
        if tagged.header_of(line):
            left_out["lines above the header"] += above
            return tagged.read(tagged.csv_rows(text, number, source), left_out), _UNKNOWN_TERMS
    raise InputError(
        f"{source}: unknown format; expected JSON Lines with `messages`, an output of `reg tag`, "
        f"or EmpatheticDialogues with the columns {', '.join(empathetic.COLUMNS)}"
    )


def _is_pair(line: str) -> bool:
    try:
        record = from_json(line)
    except ValueError:
        return False
    return isinstance(record, dict) and "reply" in record and "messages" not in record


def _separate_ids(files: dict[str, list[Pair]]) -> None:
    """Put the file's name in front of each id that several files use; its path, if the names clash too."""
    users = Counter(name for pairs in files.values() for name in {pair["conversation_id"] for pair in pairs})
    shared_folder = os.path.commonprefix([path.split("/")[:-1] for path in files])  # noqa: RUF071
    names = Counter(path.rpartition("/")[2] for path in files)
    for path, pairs in files.items():
        name = path.rpartition("/")[2]
        prefix = name if names[name] == 1 else "/".join(path.split("/")[len(shared_folder) :])
        for pair in pairs:
            if users[pair["conversation_id"]] > 1:
                pair["conversation_id"] = f"{prefix}:{pair['conversation_id']}"
