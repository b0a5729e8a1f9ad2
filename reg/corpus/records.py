"""Reads small tables that are not corpora, such as replies and ratings, from any supported file format."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from reg.corpus.formats.containers import opened
from reg.corpus.inputs import Source
from reg.corpus.rows import Broken
from reg.errors import InputError, first_problem
from reg.runtime.storage import Location

Record = TypeVar("Record", bound=BaseModel)


def read_records(where: str | Location, kind: type[Record]) -> list[tuple[str, Record]]:
    """Return each row validated as `kind`, preceded by a label (file, sheet and number) for error messages."""
    name = str(where)
    file = where if isinstance(where, Location) else Location.of(where)
    if file.size() is None:
        raise InputError(f"{name}: no such file; check the path")
    required = [field for field, info in kind.model_fields.items() if info.is_required()]

    def is_header(names: Iterable[str]) -> bool:
        return set(map(_folded, names)).issuperset(required)

    records = []
    with opened(Source(file, name, name), {}, Counter(), is_header) as tables:
        for table in tables:
            for number, row in table.rows:
                row_label = " ".join(filter(None, (f"{name}:", table.sheet, f"{table.unit} {number}")))
                if isinstance(row, Broken):
                    raise InputError(f"{row_label}: {row.reason}")
                fields = {_folded(column): value for column, value in row.items()}
                if not is_header(fields):
                    raise InputError(f"{row_label}: expected the fields {', '.join(required)}")
                if duplicates := [field for field in kind.model_fields if list(map(_folded, row)).count(field) > 1]:
                    raise InputError(f"{row_label}: has {duplicates[0]} twice; keep one")
                try:
                    records.append((row_label, kind.model_validate(fields)))
                except ValidationError as error:
                    raise InputError(f"{row_label}: {first_problem(error)}") from None
    if not records:
        raise InputError(f"{name}: has no rows; expected some with {', '.join(required)}")
    return records


def _folded(column: str) -> str:
    """Return a column name in lower snake case."""
    return "_".join(re.findall(r"[^\W_]+", column.lower()))
