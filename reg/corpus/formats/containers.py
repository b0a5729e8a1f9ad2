"""Detects a file's format from its first bytes, and streams its rows."""

import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from reg.corpus.formats import delimited, frames, jsonrows
from reg.corpus.formats.text import SAMPLE_BYTES, encoding_of, lines_of, text_of
from reg.corpus.inputs import Source
from reg.corpus.layout import Columns
from reg.corpus.rows import IsHeader, Table
from reg.corpus.sources import adapter_for, whatsapp
from reg.errors import InputError

_BUFFER_BYTES = 2**20


@contextmanager
def opened(
    source: Source, wanted: Mapping[str, str], passed_over: Counter[str], is_header: IsHeader | None = None
) -> Iterator[list[Table]]:
    """Open a file as a list of tables: one table, or one for each sheet of a workbook.

    Damage that affects more than a single row raises `InputError`, even if it is found while the rows are read.
    """

    def is_known_header(cells: Any) -> bool:
        names = [cell.strip() for cell in cells]
        return Columns(names, wanted).is_header() or adapter_for(dict.fromkeys(names)) is not None

    with ExitStack() as stack:

        def stream() -> IO[bytes]:
            raw = io.BufferedReader(stack.enter_context(source.file.open()), _BUFFER_BYTES)
            return gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # type: ignore[return-value]

        try:
            if source.frame is not None:
                yield [frames.table(source.frame)]
                return
            start = stream().read(SAMPLE_BYTES)
            name = source.file.name.lower().removesuffix(".gz")
            if start.startswith(b"PAR1") or name.endswith(".parquet"):
                yield [_parquet(stream())]
            elif start.startswith(b"PK\x03\x04"):
                from reg.corpus.formats import workbook  # openpyxl is slow to import

                yield workbook.tables(stream(), is_header or is_known_header, passed_over)
            elif start.startswith(b"\xd0\xcf\x11\xe0"):
                raise SyntaxError("an old or password-protected Excel file; save it as plain .xlsx or .csv")
            else:
                encoding = encoding_of(start)

                def text() -> IO[str]:
                    return text_of(stream(), encoding)

                opening = start[:1024].decode(encoding, "replace")
                if jsonrows.looks_like_json(opening) or re.search(r"[.d]jsonl?$", name):
                    table = jsonrows.table(text, not name.endswith(".json"), wanted)
                elif whatsapp.is_export(opening):
                    table = Table("text", "line", whatsapp.rows(lines_of(text())))
                else:
                    table = delimited.table(lambda: lines_of(text()), is_header or is_known_header, passed_over)
                yield [table if encoding == "utf-8-sig" else replace(table, format=f"{table.format} in {encoding}")]
        except SyntaxError as error:
            raise InputError(f"{source.name}: {error}") from None
        except UnicodeDecodeError:
            raise InputError(f"{source.name}: ends in the middle of a character; copy or export it again") from None
        except (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile, pa.ArrowException) as error:
            raise InputError(f"{source.name}: damaged or incomplete ({error}); copy or export it again") from None
        except PermissionError:
            raise InputError(f"{source.name}: no permission to read it; check who owns it") from None


def _parquet(stream: IO[bytes]) -> Table:
    def rows() -> Iterator[dict[str, Any]]:
        try:
            for batch in file.iter_batches(256, use_threads=False):
                yield from batch.to_pylist()
        except (OSError, UnicodeDecodeError):
            raise SyntaxError("damaged Parquet; copy or export it again") from None
        except OverflowError:
            raise SyntaxError("holds a date outside the years 1 to 9999; export that column as text") from None

    file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    types = {f.name: f.type.value_type if pa.types.is_dictionary(f.type) else f.type for f in file.schema_arrow}
    return Table("Parquet", "row", enumerate(rows(), 1), has_header=True, types=types)
