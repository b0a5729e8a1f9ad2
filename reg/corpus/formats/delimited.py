"""Reads CSV and TSV, detecting the separator and the header row from the column names."""

import csv
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice

from reg.corpus.rows import (
    MAX_ROW_CHARACTERS,
    TITLE_ROWS,
    Broken,
    IsHeader,
    Table,
    broken_line,
    flaw_of,
    under_header,
)
from reg.corpus.sources import empathetic

SEPARATORS = ",;\t|"

csv.field_size_limit(2**31 - 1)


def table(lines: Callable[[], Iterator[str]], is_header: IsHeader, passed_over: Counter[str]) -> Table:
    """Return the file as a table. Each call of `lines` must read the file from its start."""
    top_lines = list(islice(((n, line) for n, line in enumerate(lines(), 1) if line.strip()), TITLE_ROWS))
    splits = [
        (n, separator, _cells(line, separator))
        for n, line in top_lines
        if not flaw_of(line)
        for separator in SEPARATORS
    ]
    found = next((split for split in splits if is_header(split[2])), None)
    if not found and (flawed := [(n, Broken(flaw, line)) for n, line in top_lines if (flaw := flaw_of(line))]):
        return Table("CSV", "line", iter(flawed[:1]), has_header=True)
    if not splits:
        return Table("CSV", "line", iter(()))
    # If no line has known column names, take the likeliest header, so that the error can list its columns.
    start, separator, header = found or max(splits, key=lambda split: sum(0 < len(cell) < 30 for cell in split[2]))
    passed_over["lines above the header"] += sum(n < start for n, _ in top_lines)

    def body() -> Iterator[tuple[int, str]]:
        return islice(enumerate(lines(), 1), start, None)

    if empathetic.is_header(header):
        quoted = empathetic.is_quoted(body(), separator, len(header))
        records = empathetic.split_lines(body(), separator, header, quoted)
        rows = under_header(header, records, passed_over, empathetic.ADVICE)
    else:
        rows = under_header(header, _records(body(), separator, len(header)), passed_over)
    return Table("TSV" if separator == "\t" else "CSV", "line", rows, has_header=True, is_delimited=True)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _records(lines: Iterator[tuple[int, str]], separator: str, width: int) -> Iterator[tuple[int, list[str] | Broken]]:
    """Yield each row's first line number and its cells, or `Broken` if it cannot be parsed.

    A stray quote would swallow the lines after it, so those lines are parsed again after an error.
    """
    row_lines: list[tuple[int, str]] = []
    to_reread: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        size = 0
        while line := to_reread.popleft() if to_reread else next(lines, None):
            size = len(line[1]) + (size if row_lines else 0)
            row_lines.append(line)
            if size > MAX_ROW_CHARACTERS:
                raise csv.Error
            yield line[1].removeprefix("\ufeff")  # where exports were joined

    quote_is_open = False
    while True:
        row_lines.clear()
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                is_multiline_tsv = separator == "\t" and len(row_lines) > 1
                if is_multiline_tsv and all(line.count("\t") == width - 1 for _, line in row_lines):
                    raise csv.Error  # these are complete rows, so the two quotes around them are literal characters
                text = "".join(line for _, line in row_lines)
                flaw = flaw_of(text)
                if quote_is_open and text.count('"') % 2:
                    flaw = "it ends a text that a bad row above began; mend that row"
                    quote_is_open = False
                yield row_lines[0][0], broken_line(flaw, text, separator) if flaw else cells
                row_lines.clear()
            return
        except csv.Error:
            (number, line), *swallowed = row_lines
            to_reread.extendleft(reversed(swallowed))
            plain = line.rstrip("\r\n").split(separator)
            if flaw := flaw_of(line):
                yield number, broken_line(flaw, line, separator)
            elif separator == "\t" and len(plain) == width:
                yield number, plain  # TSV is often written with no quoting at all
            else:
                quote_is_open |= bool(line.count('"') % 2)
                unclosed = f"a quote is not closed within {MAX_ROW_CHARACTERS:,} characters, or stands in a text"
                yield number, broken_line(f'{unclosed}; inside quotes, write a quote as ""', line, separator)
