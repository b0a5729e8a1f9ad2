"""Reads the sheets of an xlsx workbook."""

import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

import openpyxl
from lxml import etree
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape

from reg.corpus.rows import TITLE_ROWS, IsHeader, Table, is_blank, under_header

MAX_WORKBOOK_BYTES = 2**31
_EXACT_BELOW = 10**15
"""Excel keeps 15 digits of a number."""


def tables(stream: IO[bytes], is_header: IsHeader, passed_over: Counter[str]) -> list[Table]:
    """Return a table for each visible sheet with a known header or, failing that, for the first one with rows."""
    members = zipfile.ZipFile(stream).infolist()
    if not any(member.filename == "xl/workbook.xml" for member in members):
        raise SyntaxError("a zip archive, but no xlsx workbook; unpack it, or save it as .xlsx or .csv")
    if sum(member.file_size for member in members) > MAX_WORKBOOK_BYTES:
        raise SyntaxError(f"unpacks to more than the limit of {MAX_WORKBOOK_BYTES // 2**30} GiB; save it as CSV")
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles
            sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
    except (KeyError, TypeError, ValueError):
        raise SyntaxError("this workbook cannot be read; save it again from a spreadsheet, or as CSV") from None

    known = list[Table]()
    fallback = list[Table]()
    for sheet in sheets:
        rows = _rows(sheet)
        if sheet.sheet_state != "visible" or not (top_rows := list(islice(rows, TITLE_ROWS))):
            continue
        headers = [["" if cell is None else str(cell) for cell in cells] for _, cells in top_rows]
        known_index = next((n for n, header in enumerate(headers) if is_header(header)), None)
        fullest_index = headers.index(max(headers, key=lambda names: sum(map(bool, names))))
        header_index = fullest_index if known_index is None else known_index
        width = max(map(len, headers))
        # A sheet does not store the empty cells at the end of a row.
        header = headers[header_index] + [""] * (width - len(headers[header_index]))
        body = _padded(width, chain(top_rows[header_index + 1 :], rows))
        named_rows = under_header(header, body, passed_over, "give each column a name")
        table = Table("xlsx", "row", named_rows, has_header=True, sheet=sheet.title)
        (fallback if known_index is None else known).append(table)
        passed_over["lines above the header"] += known_index or 0
    passed_over["sheets that are hidden, empty or without known columns"] += len(sheets) - len(known)
    return known or fallback[:1] or [Table("xlsx", "row", iter(()))]


def _rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield the rows that are not blank. Each row of a merged cell has its value, which is stored only in the first."""
    sheet.reset_dimensions()  # some programs state a wrong size, and the rows beyond it would go unread
    merges_by_row = _merges(sheet)
    merged: dict[int, tuple[int, Any]] = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_cell_value, row))
        if all(map(is_blank, cells)):
            continue
        merged = {column: merge for column, merge in merged.items() if merge[0] >= number}
        cells += [None] * (max(merged, default=-1) + 1 - len(cells))
        for column, (_, value) in merged.items():
            cells[column] = value
        merged |= {column: (last, cells[column]) for column, last in merges_by_row[number] if column < len(cells)}
        del merges_by_row[number]
        yield number, cells


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Map each row to the merged cells that start in it, as their column's index and their last row."""
    merges = defaultdict(list)
    with sheet._get_source() as source:  # openpyxl reads merged cells only if it holds the whole sheet in memory
        for _, element in etree.iterparse(source, tag=("{*}row", "{*}mergeCell"), resolve_entities=False):
            if reference := element.get("ref"):
                column, first, _, last = range_boundaries(reference)
                merges[first].append((column - 1, last))
            element.clear()
    return merges


def _padded(width: int, rows: Iterator[tuple[int, list[Any]]]) -> Iterator[tuple[int, list[Any]]]:
    return ((number, cells + [None] * (width - len(cells))) for number, cells in rows)


def _cell_value(cell: Any) -> Any:
    """Return a cell's value as the sheet displays it, where that matters: 7 formatted as 000 is the id 007."""
    value = cell.value
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return f"{value:.14E}" if isinstance(value, int | float) and value >= _EXACT_BELOW else value
