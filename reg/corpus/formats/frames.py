"""Reads what a Python program holds: a pandas or Polars frame, an Arrow table, a dataset, or a list of rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from reg.corpus.formats.jsonrows import as_row
from reg.corpus.rows import Table
from reg.errors import InputError

_SLICE_ROWS = 4096


def table(frame: Any) -> Table:
    if isinstance(frame, Mapping):
        names = ", ".join(map(str, list(frame)[:8]))
        raise InputError(f"got a mapping of {names}; give one split of a dataset, a frame, or a list of rows")
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        rows: Iterable[Any] = _pandas_rows(frame)
    elif hasattr(frame, "__arrow_c_stream__"):
        rows = (row for batch in pa.RecordBatchReader.from_stream(frame) for row in batch.to_pylist())
    elif isinstance(frame, Iterable) and not isinstance(frame, bytes):
        rows = frame
    else:
        raise InputError(f"cannot read a {type(frame).__name__}; give a path, a frame, a dataset or a list of rows")
    return Table("rows in memory", "row", ((n, as_row(_plain(row))) for n, row in enumerate(rows, 1)))


def _pandas_rows(frame: Any) -> Iterator[Any]:
    """Arrow would refuse a column of mixed types, which pandas allows."""
    if any(name and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    for start in range(0, len(frame), _SLICE_ROWS):
        rows = frame.iloc[start : start + _SLICE_ROWS]
        yield from rows.astype(object).where(rows.notna(), None).to_dict("records")


def _plain(value: Any) -> Any:
    """Replace NumPy's and pandas' values with Python's own."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, Mapping):
        return {str(name): _plain(inner) for name, inner in value.items()}
    if hasattr(value, "to_pydatetime"):
        return value.to_pydatetime(warn=False)
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
