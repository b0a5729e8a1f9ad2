"""The common form of every file format: numbered rows of named fields."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

MAX_ROW_CHARACTERS = 16_000_000
NOT_TEXT = "not UTF-8 text, or in another encoding than the rest; save the file as UTF-8"
MAX_COLUMNS = 1000
TITLE_ROWS = 20
"""The number of rows at the top of a file that are searched for the header."""

Fields = dict[str, Any]
IsHeader = Callable[[Sequence[str]], bool]


class BadRow(Exception):
    """One row cannot be used. The message says why, and what to do."""

    def __init__(self, message: str, role: tuple[str, str] | None = None) -> None:
        super().__init__(message)
        self.role = role
        """If a role is at fault, its name and its likeliest side."""


class Ambiguous(BadRow):
    """The whole file cannot be read without another option, so skipping rows would not help."""


@dataclass(frozen=True)
class Broken:
    """A row that could not be split into fields."""

    reason: str
    content: Any
    guesses: Sequence[Fields] = ()
    """What its fields may be, to tell which conversation it is from."""


Rows = Iterator[tuple[int, Fields | Broken]]


@dataclass(frozen=True)
class Table:
    """The rows of one file or sheet."""

    format: str
    unit: str
    """What the row numbers count: lines, rows or items."""
    rows: Rows
    has_header: bool = False
    """If true, all rows have the same fields, so a wrong field name is an error in the file and not in one row."""
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    sheet: str = ""
    is_delimited: bool = False


def flaw_of(text: str, limit: int = MAX_ROW_CHARACTERS) -> str | None:
    """Return why a text is unusable (too long, or not UTF-8), or None if it is usable."""
    if len(text) > limit:
        return f"longer than the limit of {limit:,} characters; split it up"
    try:
        text.encode()
    except UnicodeEncodeError:
        return NOT_TEXT
    return None


def under_header(
    header: Sequence[str],
    rows: Iterable[tuple[int, Sequence[Any] | Broken]],
    passed_over: Counter[str],
    advice: str = "put quotes around a text that holds the separator or a line break",
) -> Rows:
    """Yield each row as a dict keyed by the header, skipping blank rows and repeated headers.

    An unnamed column is called `column_N` in the rows where it has a value. A repeated name gets a trailing `_`.
    Where exports were joined, a later header may have its columns in another order, and it holds for the rows below it.
    """
    if sum(map(bool, header)) > MAX_COLUMNS + 16:
        raise SyntaxError(f"has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}; remove some")
    spellings = {cell.strip().casefold(): cell for cell in header if cell.strip()}
    names, unnamed, min_width = _column_names(header)
    for number, cells in rows:
        if isinstance(cells, Broken):
            yield number, replace(cells, guesses=_alignments(names, cells.guesses[0]["cells"]) if cells.guesses else ())
        elif all(map(is_blank, cells)):
            continue
        elif new_header := _as_header(cells, spellings):
            names, unnamed, min_width = _column_names(new_header)
            passed_over["repeated headers"] += 1
        elif len(cells) < min_width or not all(map(is_blank, cells[len(names) :])):
            reason = f"{len(cells)} fields where the header has {len(names)}; {advice}"
            yield number, Broken(reason, cells, _alignments(names, cells))
        else:
            fields = dict(zip(names, cells, strict=False))
            for name in unnamed:
                if is_blank(fields.get(name)):
                    fields.pop(name, None)
            yield number, fields


def broken_line(reason: str, line: str, separator: str) -> Broken:
    """Return a line that cannot be parsed, for `under_header`, which names its likely cells."""
    return Broken(reason, line, [{"cells": [cell.strip(' "\r\n') for cell in line[:10_000].split(separator)]}])


def _column_names(header: Sequence[str]) -> tuple[list[str], list[str], int]:
    """Return each column's name, the names that had to be made up, and how many cells reach the last named column."""
    names: dict[str, bool] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip() or f"column_{number}"
        while name in names:
            name += "_"
        names[name] = bool(cell.strip())
    min_width = max((n for n, named in enumerate(names.values(), 1) if named), default=0)
    return list(names), [name for name, named in names.items() if not named], min_width


def _as_header(cells: Sequence[Any], spellings: Mapping[str, str]) -> list[str] | None:
    """Return the row as a header if it has all, or all but a few, of the first header's names."""
    if spellings.keys().isdisjoint([str(cell)[:80].strip("\ufeff ").casefold() for cell in cells[:2]]):
        return None
    texts = ["" if cell is None else str(cell).strip("\ufeff ") for cell in cells]
    if len(spellings.keys() & map(str.casefold, texts)) < max(0.75 * len(spellings), min(len(spellings), 3)):
        return None
    return [spellings.get(text.casefold(), text) for text in texts]


def _alignments(names: Sequence[str], cells: Sequence[Any]) -> list[Fields]:
    """Name the cells from the left and from the right, since a stray separator shifts those on one side of it."""
    return [dict(zip(names, cells, strict=False)), dict(zip(names[::-1], cells[::-1], strict=False))]


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
