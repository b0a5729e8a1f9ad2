"""Filters on the columns that an index keeps, such as a tenant or a user's id."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reg.config.reading import folded
from reg.corpus.cells import as_key
from reg.errors import InputError

Where = tuple[tuple[str, frozenset[str]], ...]
"""Conditions that must all hold. Each is a column's normalised name, and the values that it may have."""
_MAX_VALUES = 1000


def parse_where(where: Mapping[str, Any] | None) -> Where:
    """Check a filter such as {"tenant": "a", "plan": ["gold", "silver"]}. Values are compared as text."""
    if not isinstance(where, Mapping | None):
        raise InputError('where must map columns to values, such as {"tenant": "a"}')
    conditions = []
    for name, given in (where or {}).items():
        values = list(given) if isinstance(given, list | tuple | set) else [given]
        if len(values) > _MAX_VALUES or not all(isinstance(value, str | int | float) for value in values):
            raise InputError(f"where: {str(name)[:40]!r} needs a text or a number, or a list of up to {_MAX_VALUES:,}")
        conditions.append((folded(str(name)), frozenset(as_key(value) or "" for value in values)))
    return tuple(conditions)


def parse_conditions(texts: Iterable[str]) -> Where:
    """Parse the COLUMN=VALUE of `--where`. A column that is named twice may have either value."""
    where: dict[str, list[str]] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not (name.strip() and value.strip()):
            raise InputError(f"--where {text[:80]!r}: expected COLUMN=VALUE, such as user_id=u10")
        where.setdefault(folded(name), []).append(value)
    return parse_where(where)


def check_columns(where: Where, kept: Collection[str]) -> None:
    for name, _ in where:
        if name not in map(folded, kept):
            columns = f"it keeps {', '.join(kept)}" if kept else "add conversations with --keep COLUMN"
            raise InputError(f"where: the index keeps no column {name[:40]!r}; {columns}")


def matching_rows(exemplars: pa.Table, where: Where) -> np.ndarray:
    """Return the numbers of the rows that meet a filter. A row with no value in a column meets no condition on it."""
    columns = {folded(name): name for name in exemplars.column_names}
    matches = np.ones(len(exemplars), dtype=bool)
    for name, values in where:
        if name not in columns:
            return np.zeros(0, dtype=np.int64)
        matches &= pc.is_in(exemplars[columns[name]], pa.array(list(values), pa.string())).to_numpy()
    return np.flatnonzero(matches)
