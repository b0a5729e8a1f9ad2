"""Reads EmpatheticDialogues (Rashkin et al. 2019), which has one row per message, in its own CSV dialect."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from reg.config.reading import folded
from reg.corpus.cells import as_text
from reg.corpus.download import fetch
from reg.corpus.rows import BadRow, Broken, Fields, broken_line, flaw_of
from reg.corpus.said import Record, Said
from reg.errors import unknown
from reg.messages import SIDES

NAME = "EmpatheticDialogues"
ALIAS = "empatheticdialogues"
TERMS = "In the layout of EmpatheticDialogues (Rashkin et al. 2019), which is under CC BY-NC 4.0"
URL = "https://dl.fbaipublicfiles.com/parlai/empatheticdialogues/empatheticdialogues.tar.gz"
SHA256 = "56f234d77b7dd1f005fd365bb17769cfe346c3c84295b69bc069c8ccb83be03d"
SPLITS = ("train", "valid", "test")
_PUBLISHED = {"convid", "utteranceidx", "utterance", "context", "prompt", "speakeridx", "selfeval", "tags"}
"""The published columns. None is copied to the output, as the listener never saw the situation in `prompt`."""
ADVICE = "keep each message on one line and write its commas as _comma_"
_TURN = re.compile(r"0*[1-9][0-9]{0,8}(\.0)?")
_RATINGS = re.compile(r"(\d(\|\d)+_?)*+")


def download(name: str) -> list[str]:
    """Download `empatheticdialogues:SPLIT` and return its local path in a list. The default split is train."""
    split = name.lower().partition(":")[2] or "train"
    if split not in SPLITS:
        raise unknown(f"{ALIAS} split", split, SPLITS)
    return fetch(URL, SHA256, [f"{ALIAS}/{split}.csv"])


def is_header(names: Iterable[str]) -> bool:
    return {"convid", "utteranceidx", "utterance"} <= set(map(folded, names))


def recognises(row: Fields) -> bool:
    """A copy that has lost the `prompt` and gained a column of roles is an ordinary table."""
    names = set(map(folded, row))
    return is_header(row) and ("prompt" in names or not names & {"role", "speaker", "from", "sender", "author"})


def records(row: Fields) -> list[Record]:
    """`utterance_idx` is odd for the speaker and even for the listener, and `context` is the emotion's label."""
    cells = dict(zip(map(folded, row), row.values(), strict=True))
    number = as_text(cells["utteranceidx"], "utterance_idx").strip()
    if not _TURN.fullmatch(number):
        raise BadRow("utterance_idx must be a whole number from 1")
    if not as_text(cells["convid"], "conv_id").strip():
        raise BadRow("conv_id is empty; every row needs one")
    turn = int(float(number))
    text = as_text(cells["utterance"], "utterance").replace("_comma_", ",")
    message = Said(SIDES[1 - turn % 2], text, order=("utterance_idx", turn))
    fields = {} if cells.keys() <= _PUBLISHED else {name: row[name] for name in row if folded(name) not in _PUBLISHED}
    emotion = as_text(cells.get("context"), "context").strip().lower() or None
    return [Record("message", cells["convid"], [message], fields, emotion, turn, must_be_unique=True)]


def is_quoted(lines: Iterable[tuple[int, str]], separator: str, width: int) -> bool:
    """Return whether the lines are quoted CSV, as a spreadsheet saves them. The published files' quotes are literal."""
    cell = rf'"(?:[^"]|"")*+"|[^"{re.escape(separator)}]*+'
    well_formed = re.compile(rf"(?:{cell})(?:{re.escape(separator)}(?:{cell})){{{width - 1},}}")
    return all(well_formed.fullmatch(line.rstrip("\r\n")) for _, line in lines if '"' in line)


def split_lines(
    lines: Iterable[tuple[int, str]], separator: str, header: Sequence[str], quoted: bool
) -> Iterator[tuple[int, list[str] | Broken]]:
    """Yield each line's number and its cells, or `Broken` if the line is malformed."""
    names = [folded(name) for name in header]
    for number, line in lines:
        cells = next(csv.reader([line], delimiter=separator)) if quoted else line.rstrip("\r\n").split(separator)
        if flaw := flaw_of(line):
            yield number, broken_line(flaw, line, separator)
        elif len(cells) > len(names) and any(cells) and not _surplus_is_harmless(cells, names):
            yield (
                number,
                broken_line(f"{len(cells)} fields where the header has {len(names)}; {ADVICE}", line, separator),
            )
        else:
            yield number, cells[: len(names)]


def _surplus_is_harmless(cells: list[str], names: list[str]) -> bool:
    """Return whether a row's extra fields can be dropped.

    The valid and test splits can have an unnamed field of candidate replies, which is harmless. An unescaped comma in
    the text also adds a field, but cuts the text short.
    """
    row = dict(zip(names, cells, strict=False))
    if not row.get("speakeridx", "0").isdigit():
        return False
    after_text = cells[names.index("utterance") + 1]
    has_candidates = len(cells) == len(names) + 1 and "|" in cells[-1] and not _RATINGS.fullmatch(cells[-1])
    return has_candidates or bool(_RATINGS.fullmatch(after_text))
