"""The stored form of tagged pairs: Parquet, JSON Lines or CSV, with the same columns in each."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError
from pydantic_core import from_json

from reg.attributes.levels import ATTRIBUTES
from reg.corpus.pairs import Folded, Messages, Pair, spoken
from reg.errors import InputError, first_problem
from reg.storage import Location

FORMAT = 1
SUFFIXES = (".parquet", ".jsonl", ".csv")
TAGS = pa.schema(
    [field for name in ATTRIBUTES for field in ((name, pa.string()), (f"{name}_score", pa.float64()))]
    + [("tagger", pa.string()), ("reg_format", pa.int64())]
)
# A spreadsheet runs a cell that starts with one of these, so CSV puts a ' in front; hence ' itself is among them.
_ACTIVE = ("=", "+", "-", "@", "\t", "\r", "'")

Level = Annotated[Literal["low", "mid", "high"], Folded]


class Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    reg_format: int = FORMAT
    conversation_id: str = Field(min_length=1)
    turn: PositiveInt = Field(lt=2**31)
    context: Annotated[Messages, BeforeValidator(lambda value: from_json(value) if isinstance(value, str) else value)]
    reply: str = Field(min_length=1)
    emotion: Annotated[str | None, Folded] = None
    sentiment: Level
    sentiment_score: float
    emotional_presence: Level
    emotional_presence_score: float
    interpretation: Level
    interpretation_score: float
    exploration: Level
    exploration_score: float
    tagger: str = "unknown"


def read(rows: Iterable[tuple[str, Any]], left_out: Counter[str]) -> Iterator[Pair]:
    """Pairs from rows, each a JSON text or a dict, and each given with its place in its file."""
    seen = set()
    for where, stored in rows:
        try:
            row = Row.model_validate_json(stored) if isinstance(stored, str) else Row.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{where}: {first_problem(error)}; expected a pair as `reg tag` writes it") from None
        if row.reg_format > FORMAT:
            raise InputError(f"{where}: written by a newer REG (format {row.reg_format}); upgrade reg-dialogue")
        if (row.conversation_id, row.turn) in seen:
            raise InputError(f"{where}: turn {row.turn} of {row.conversation_id} occurs twice; remove one of the rows")
        seen.add((row.conversation_id, row.turn))
        context = spoken(row.context, left_out)
        if not context or context[-1]["role"] != "user":
            raise InputError(f"{where}: the context must end with a message from the user")
        yield row.model_dump(exclude={"context"}) | {"context": context, "emotion": row.emotion or None}


def parquet_rows(files: Iterable[Location]) -> Iterator[tuple[str, Any]]:
    for file in files:
        try:
            rows = file.read_table().to_pylist()
        except (pa.ArrowException, OSError):
            raise InputError(f"{file}: not a readable Parquet file; write it again with `reg tag`") from None
        yield from ((f"{file}, row {number}", row) for number, row in enumerate(rows, 1))


def header_of(line: str) -> tuple[str, list[str]] | None:
    """The separator and the column names, if this line is the header of a tagged CSV file."""
    for separator in ",;\t":
        names = [name.strip(' "').lower() for name in line.split(separator)]
        if {"conversation_id", "context", "reply"} <= set(names):
            return separator, names
    return None


def csv_rows(text: str, header_line: int, file: str) -> Iterator[tuple[str, Any]]:
    lines = io.StringIO(text, newline="").readlines()[header_line - 1 :]
    separator, names = header_of(lines[0].strip()) or ("", [])
    reader = csv.reader(lines[1:], delimiter=separator)
    for cells in reader:
        where = f"{file}, line {header_line + reader.line_num}"
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) != len(names):
            raise InputError(f"{where}: {len(cells)} fields where the header has {len(names)}; check its quotes")
        plain = (cell[1:] if cell.startswith("'") and cell[1:].startswith(_ACTIVE) else cell for cell in cells)
        yield where, dict(zip(names, plain, strict=True))


def write(tables: Iterable[pa.Table], schema: pa.Schema, out: Location) -> None:
    """Write one file, in the format that its suffix names."""
    with out.create() as stream:
        if out.name.lower().endswith(".parquet"):
            with pq.ParquetWriter(stream, schema) as writer:
                for table in tables:
                    writer.write_table(table)
            return
        rows = (row for table in tables for row in table.to_pylist())
        if out.name.lower().endswith(".jsonl"):
            stream.writelines(f"{json.dumps(row, ensure_ascii=False)}\n".encode() for row in rows)
            return
        with io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as text:
            sheet = csv.writer(text)
            sheet.writerow(schema.names)
            sheet.writerows(map(_cell, row.values()) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.startswith(_ACTIVE) else value
