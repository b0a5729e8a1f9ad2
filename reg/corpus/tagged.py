"""The stored form of tagged pairs: Parquet, JSON Lines or CSV, with the same columns in each."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json

from reg.corpus.carried import as_text
from reg.corpus.rows import MAX_ROW_CHARACTERS, BadRow, Fields
from reg.errors import first_problem
from reg.messages import Folded
from reg.runtime.storage import Location

FORMAT = 1
SUFFIXES = (".parquet", ".jsonl", ".csv")
# A spreadsheet runs a cell that starts with one of these as a formula, so CSV output puts a ' in front of it.
# The ' itself is included so that the escaping can be undone.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")

Level = Annotated[Literal["low", "mid", "high"], Folded]


class _Tags(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    sentiment: Level
    sentiment_score: float
    emotional_presence: Level
    emotional_presence_score: float
    interpretation: Level
    interpretation_score: float
    exploration: Level
    exploration_score: float
    tagger: str = "unknown"
    reg_format: int = FORMAT


_NUMBERS: dict[Any, pa.DataType] = {float: pa.float64(), int: pa.int64()}
TAGS = pa.schema((name, _NUMBERS.get(field.annotation, pa.string())) for name, field in _Tags.model_fields.items())
LEVELS_AND_SCORES = TAGS.names[:-2]


def tags_of(stored: Fields) -> Fields:
    """Validate and return the tags stored in a row."""
    try:
        tags = _Tags.model_validate(stored)
    except ValidationError as error:
        raise BadRow(f"{first_problem(error)}; expected a pair as `reg tag` writes it") from None
    if tags.reg_format > FORMAT:
        raise BadRow(f"written by a newer REG (format {tags.reg_format}); upgrade reg-dialogue")
    return tags.model_dump()


def unescape_formulas(row: Fields) -> Fields:
    """Return a CSV row without the ' that `write` puts before text that looks like a formula."""
    return {
        name: value[1:] if isinstance(value, str) and value[:1] == "'" and _needs_escape(value[1:]) else value
        for name, value in row.items()
    }


def is_tagged_file(file: Location) -> bool:
    """Return whether `write` made this file, judging by its columns. Only such a file may be replaced."""
    if file.size() == 0:  # JSON Lines with no pairs
        return True
    with file.open() as stream:
        try:
            if file.name.lower().endswith(".parquet"):
                names = set(pq.read_schema(stream).names)
            elif file.name.lower().endswith(".jsonl"):
                names = first_json_keys(file)
            else:
                names = set(re.findall(r"\w+", stream.read(2**20).decode(errors="replace").partition("\n")[0]))
        except pa.ArrowException:
            return False
    return names >= set(TAGS.names)


def first_json_keys(file: Location) -> set[str]:
    """Return the keys of a JSON Lines file's first row, or an empty set if it has no such row."""
    with io.BufferedReader(file.open()) as lines:
        try:
            return set(json.loads(lines.readline(4 * MAX_ROW_CHARACTERS)).keys())
        except (ValueError, AttributeError, RecursionError):
            return set()


def json_line(row: Fields) -> bytes:
    return to_json(row, bytes_mode="base64", inf_nan_mode="null", fallback=str) + b"\n"


def write(tables: Iterable[pa.Table], schema: pa.Schema, out: Location) -> None:
    """Write one file, in the format that its suffix names."""
    with out.create() as stream:
        if out.name.lower().endswith(".parquet"):
            with pq.ParquetWriter(stream, schema) as writer:
                for table in tables:
                    writer.write_table(table.cast(schema))
        elif out.name.lower().endswith(".jsonl"):
            for table in tables:
                stream.write(b"".join(map(json_line, table.to_pylist())))
        else:
            with io.TextIOWrapper(stream, encoding="utf-8-sig", newline="") as text:
                sheet = csv.writer(text)
                sheet.writerow(map(cell, schema.names))
                sheet.writerows(map(cell, row.values()) for table in tables for row in table.to_pylist())


def cell(value: Any) -> Any:
    """Return a value as a CSV cell, escaped so that a spreadsheet does not run it as a formula."""
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = as_text(value)
    return f"'{text}" if _needs_escape(text) else text


def _needs_escape(text: str) -> bool:
    return text.lstrip(" \n").startswith(_FORMULA_STARTS)
