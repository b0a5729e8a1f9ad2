"""Chooses one name and one type, across all input files, for each extra column that is copied to the output."""

from collections.abc import Iterable, Mapping
from datetime import date, datetime
from typing import Any, Self

import pyarrow as pa
from pydantic_core import to_json

from reg.config.reading import folded
from reg.corpus.rows import MAX_COLUMNS, BadRow, Fields
from reg.errors import InputError

MESSAGE_IDS = "message_ids"
ANSWERED_IDS = "answered_ids"
_ID_NAMES = ("messageid", "msgid", "commentid", "utteranceid", "partid", "id")
_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), datetime: pa.timestamp("us"), date: pa.date32()}


class ExtraColumns:
    """Collects the names and types of the user's extra columns, then converts their values for the output."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved = set(map(folded, reserved))
        self._seen: dict[str, set[Any]] = {}
        self.has_message_ids = False
        """Whether messages have ids of their own, which each pair then lists."""
        self._spellings: dict[str, str] = {}
        self._names: dict[str, tuple[str, bool]] = {}

    def note(self, fields: Fields, declared: Mapping[str, pa.DataType], of_message: bool = False) -> None:
        """Record the names and types of a row's fields. `declared` has the types that the file states, if any."""
        for name, value in fields.items():
            key = self._key(name, fields)
            self.has_message_ids |= of_message and folded(name) in _ID_NAMES
            if (kinds := self._seen.get(key)) is None:
                if len(self._seen) == MAX_COLUMNS:
                    raise BadRow(f"brings the columns beyond the limit of {MAX_COLUMNS:,}; nest or remove some")
                kinds = self._seen[key] = set()
                self._spellings.setdefault(name.casefold(), name)
            if value is not None:
                too_big = type(value) is int and abs(value) > 2**53
                inferred = str if too_big else type(value)
                kinds.add(declared.get(name, inferred))

    def merge(self, later: Self) -> None:
        """Add the columns recorded for files that come later in the input."""
        self.has_message_ids |= later.has_message_ids
        for name, kinds in later._seen.items():
            self._seen.setdefault(self._key(name, later._seen), set()).update(kinds)
            self._spellings.setdefault(name.casefold(), name)
        if len(self._seen) > MAX_COLUMNS:
            raise InputError(f"the files together pass the limit of {MAX_COLUMNS:,} columns; nest or remove some")

    def settle(self) -> list[pa.Field]:
        """Fix and return the output columns. A column with mixed types or nested JSON becomes text."""
        fields = [pa.field(name, pa.list_(pa.string())) for name in (MESSAGE_IDS, ANSWERED_IDS) if self.has_message_ids]
        taken = self._reserved | {folded(field.name) for field in fields}
        for name, kinds in self._seen.items():
            types = {_TYPES.get(kind, kind) if isinstance(kind, type) else kind for kind in kinds}
            if kinds == {int, float}:
                kind = pa.float64()
            elif len(types) == 1:
                kind = types.pop()
            else:
                kind = None
            column = name
            while folded(column) in taken or (column != name and column in self._seen):
                column = f"input_{column}"
            taken.add(folded(column))
            self._names[name] = column, isinstance(kind, pa.DataType)
            fields.append(pa.field(column, kind if isinstance(kind, pa.DataType) else pa.string()))
        return fields

    def cells(self, fields: Fields) -> Fields:
        """Return a row's fields under their output names and types. Call `settle` first."""
        cells = {}
        for name, value in fields.items():
            column, typed = self._names[self._key(name, fields)]
            cells[column] = value if typed or value is None else as_text(value)
        return cells

    def _key(self, name: str, fields: Fields) -> str:
        """Return the first spelling seen of a name: `Team` and `team` are one column, unless a row has both."""
        first = self._spellings.get(name.casefold(), name)
        return name if first in fields else first


def message_id(*sets_of_fields: Fields) -> str:
    """Return a message's own id, from the first of these that has one."""
    for fields in sets_of_fields:
        ids = {folded(name): value for name, value in fields.items() if folded(name) in _ID_NAMES and value is not None}
        if ids:
            return as_text(ids[min(ids, key=_ID_NAMES.index)])
    return ""


def as_text(value: Any) -> str:
    """Return a value as text, using JSON for lists, dicts and booleans."""
    if isinstance(value, list | dict | bool):
        return to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=str).decode()
    return str(value)
