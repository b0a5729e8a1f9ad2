"""The facts about all input files that must be known before any file's pairs can be written."""

from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa

from reg.config.emotions import DIMENSIONS
from reg.config.reading import Options, folded
from reg.corpus import tagged
from reg.corpus.carried import ExtraColumns
from reg.corpus.pairs import PAIR
from reg.errors import InputError

RESERVED_COLUMNS = (*PAIR.names, "emotion", *tagged.TAGS.names)
"""The column names that REG reserves for its output."""
_INDEX_COLUMNS = ("topic", "vector", "score", *DIMENSIONS)


@dataclass
class Outline:
    """The columns and id scopes found in a set of files, which determine the output's schema and id prefixes."""

    carried: ExtraColumns = field(default_factory=lambda: ExtraColumns(RESERVED_COLUMNS))
    scopes: set[str] = field(default_factory=set)
    used_columns: set[str] = field(default_factory=set)
    has_rows: bool = False
    has_emotion: bool = False
    has_tags: bool = False

    def merge(self, later: Self) -> None:
        """Add the outline of files that come later in the input."""
        self.carried.merge(later.carried)
        self.scopes |= later.scopes
        self.used_columns |= later.used_columns
        self.has_rows |= later.has_rows
        self.has_emotion |= later.has_emotion
        self.has_tags |= later.has_tags

    def schema(self, options: Options) -> pa.Schema:
        """Return the schema of the pairs. Raise `InputError` if --columns names a column that no input uses."""
        for name, column in options.columns.items():
            if column and self.has_rows and folded(column) not in self.used_columns:
                raise InputError(f"--columns {name}={column}: no input has this column, in a shape that uses it")
        emotion = [pa.field("emotion", pa.string())] * self.has_emotion
        tags = tagged.TAGS if self.has_tags else ()
        if taken := [
            name for name in options.keep if folded(name) in map(folded, (*RESERVED_COLUMNS, *_INDEX_COLUMNS))
        ]:
            raise InputError(f"keep: an index has a column {taken[0]} of its own; rename yours")
        kept = [pa.field(name, pa.string()) for name in options.keep]
        carried = [field for field in self.carried.settle() if field.name not in options.keep]
        return pa.schema([*PAIR, *emotion, *kept, *carried, *tags])
