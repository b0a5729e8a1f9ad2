"""The value of a cell, however a spreadsheet, a data frame or a CSV file has stored it."""

import ast
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from reg.corpus.rows import NOT_TEXT, BadRow, Fields

_LIST = re.compile(r"""\s*\[\s*(\{\s*["']|["'].*["']\s*\]\s*$)""", re.DOTALL)
_QUOTED = re.compile(r"""\"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
# Excel writes a truth value in its own language.
_TRUE = {"true", "1", "1.0", "yes", "t", "y", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"}
_FALSE = {"false", "0", "0.0", "no", "f", "n", "falsch", "faux", "falso", "onwaar"}


def as_text(value: Any, what: str) -> str:
    """Return a cell as text. A sheet or a data frame stores the text 42 as a number, and an empty cell as NaN."""
    match value:
        case str():
            return value
        case None:
            return ""
        case float():
            if value != value:  # NaN
                return ""
            return str(int(value)) if value.is_integer() else str(value)
        case list() | dict():
            raise BadRow(f"{what} holds a list or an object; it must be plain text, or name a key in it as COLUMN.KEY")
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise BadRow(NOT_TEXT) from None
    return str(value)


def as_key(value: Any) -> str | None:
    """Return a value as the text that a filter compares, or None if there is none."""
    if isinstance(value, list | dict | bool):
        return to_json(value, fallback=str).decode()
    return as_text(value, "a value").strip() or None


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in _TRUE


def is_false(value: Any) -> bool:
    return str(value).strip().lower() in _FALSE


def is_rejected(row: Fields) -> bool:
    """Return whether a reply is marked as one not to learn from. A `label` of 0 is more likely a class's number."""
    if row.keys().isdisjoint(("weight", "kto_tag", "label", "train")):
        return False
    is_unwanted = is_false(row.get("weight")) or is_false(row.get("kto_tag"))
    return is_unwanted or "false" in (str(row.get(name)).lower() for name in ("label", "train"))


def is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_LIST.match(value)))


def parse_list(text: str, column: str) -> Any:
    """Parse a cell that holds a list or an object, as JSON or as a Python literal, which is how pandas saves one."""
    try:
        with suppress(ValueError):
            return from_json(text)
        if re.search(r"\0\s*\0", _QUOTED.sub("\0", text)):
            raise SyntaxError  # as NumPy prints it, with no commas: Python would join the texts
        return from_json(to_json(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow(f"{column} is cut short or is no JSON list; export the table as Parquet or JSON Lines") from None


def nested(value: Any) -> Any:
    """Return the list or object that a text holds, or else the value as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(BadRow):
            return parse_list(value, "")
    return value


def at_path(row: Fields, path: str) -> Any:
    """Return the value that a name such as author.type leads to, or None."""
    if path in row:
        return row[path]
    outer, _, inner = path.partition(".")
    return at_path(value, inner) if isinstance(value := nested(row.get(outer)), dict) else None
