"""Reads JSON Lines, and JSON documents of any length."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

from pydantic_core import from_json

from reg.corpus.formats.text import lines_of
from reg.corpus.layout import Columns
from reg.corpus.rows import MAX_ROW_CHARACTERS, Broken, Fields, Rows, Table, flaw_of
from reg.corpus.sources import adapter_for

MAX_DEPTH = 200  # the limit of pydantic's parser
MAX_DOCUMENT_CHARACTERS = 2**28
"""An object that is not in an array may hold a whole export, and is parsed in memory."""
_OPENING = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]])')
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)
"""Half of an emoji, where a program cut a text short. The group matches what must be kept."""
_SPLITS = {"train", "dev", "valid", "validation", "test"}
_GAP = re.compile(r"[\s,]*")
_CHUNK_CHARACTERS = 2**18


def looks_like_json(start: str) -> bool:
    return bool(_OPENING.match(start))


def table(text: Callable[[], IO[str]], named_lines: bool, wanted: Mapping[str, str]) -> Table:
    """Return the file as a table, telling JSON Lines from a JSON document by its first two lines.

    Each call of `text` must read the file from its start. `named_lines` says that the file's name suggests JSON Lines.
    """
    top_lines = list(islice(filter(str.strip, lines_of(text())), 2))
    is_complete = [not isinstance(_parse(line), Broken) for line in top_lines]
    opening = top_lines[0].strip() if top_lines else ""
    if is_complete[:1] == [True] and len(top_lines) == 2:
        by_line = True
    elif opening.startswith("[") or opening == "{" or is_complete == [True]:
        by_line = False
    else:
        by_line = named_lines or any(is_complete)
    if by_line:
        return Table(
            "JSON Lines", "line", ((n, _parse(line)) for n, line in enumerate(lines_of(text()), 1) if line.strip())
        )
    if opening.startswith("["):
        return Table("JSON", "item", _values(text(), in_array=True))
    rows = _values(text(), in_array=False)
    first_rows = list(islice(rows, 2))
    if (
        len(first_rows) == 1
        and isinstance(first_rows[0][1], dict)
        and (wrapped := _wrapped_rows(first_rows[0][1], wanted))
    ):
        return Table("JSON", "item", ((n, as_row(value)) for n, value in enumerate(wrapped, 1)))
    return Table("JSON", "line" if len(top_lines) == 1 else "item", chain(first_rows, rows))


def _wrapped_rows(document: Fields, wanted: Mapping[str, str]) -> list[Any] | None:
    """Return the rows in a document such as {"data": [...]} or in pandas' default format, or None if it has none."""
    if adapter_for(document):
        return None
    if document and all(isinstance(column, dict) for column in document.values()):
        keys = dict.fromkeys(key for column in document.values() for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    lists = {
        name: value
        for name, value in document.items()
        if value and isinstance(value, list) and isinstance(value[0], dict)
    }
    if lists and lists.keys() <= _SPLITS:
        return [row for rows in lists.values() for row in rows]
    if exported := [rows for rows in lists.values() if adapter_for(rows[0])]:
        return exported[0]
    if len(lists) != 1 or Columns(list(document), wanted).is_one_conversation(*lists.values()):
        return None
    return lists.popitem()[1]


def _parse(text: str, limit: int = MAX_ROW_CHARACTERS) -> Fields | Broken:
    if flaw := flaw_of(text, limit):
        return Broken(flaw, text, _start_of(text[:100_000]))
    try:
        with suppress(ValueError):
            return as_row(from_json(text))
        return as_row(from_json(_LONE_SURROGATE.sub(lambda match: match[1] or "\ufffd", text.lstrip("\ufeff"))))
    except ValueError as error:
        if "recursion" in str(error):
            return Broken(f"nested deeper than the limit of {MAX_DEPTH} levels; flatten it", text)
        return Broken(
            f"Invalid JSON ({str(error).replace('line 1 column', 'column')}); mend or remove it", text, _start_of(text)
        )


def _start_of(text: str) -> list[Fields]:
    """Return the fields before the flaw in a line. Two guesses say that they are not the whole row."""
    with suppress(ValueError):
        if isinstance(fields := from_json(text.rstrip().encode(errors="replace"), allow_partial=True), dict):
            return [fields, {}]
    return []


def as_row(value: Any) -> Fields | Broken:
    """Return a JSON value as a row. A bare list is taken to be a conversation's messages."""
    if isinstance(value, list):
        return {"messages": value}
    return value if isinstance(value, dict) else Broken("not a JSON object; mend or remove it", value)


def _values(text: IO[str], in_array: bool) -> Rows:
    """Yield each value of a JSON array, or of a series of JSON values.

    A syntax error ends the reading, because the start of the next value cannot be found.
    """
    limit = MAX_ROW_CHARACTERS if in_array else MAX_DOCUMENT_CHARACTERS
    decoder = json.JSONDecoder()
    buffer = ""
    position = 0
    number = 0
    while in_array and text.read(1) not in "[":
        pass
    while True:
        position = _GAP.match(buffer, position).end()  # type: ignore[union-attr]
        if in_array and buffer.startswith("]", position):
            in_array = False
            position += 1
            continue
        try:
            _, end = decoder.raw_decode(buffer, position)
        except (ValueError, RecursionError):
            rest = buffer[position:]
            if len(rest) > limit:
                raise SyntaxError(
                    f"item {number + 1}: not valid JSON, or over {limit:,} characters; save it as JSON Lines"
                ) from None
            if more := text.read(max(_CHUNK_CHARACTERS, len(rest))):
                buffer = rest + more
                position = 0
                continue
            if rest or in_array:
                reason = (
                    getattr(_parse(rest, limit), "reason", "")
                    if rest
                    else "the file ends inside its array; copy it again"
                )
                raise SyntaxError(f"item {number + 1}: {reason}") from None
            return
        number += 1
        yield number, _parse(buffer[position:end], limit)
        position = end
