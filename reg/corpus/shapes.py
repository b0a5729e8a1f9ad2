"""Reads a row by its columns, where it is no known tool's: it holds a conversation, a message or a pair."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from reg.config.reading import folded
from reg.corpus import tagged
from reg.corpus.cells import as_text, at_path, is_list, is_rejected, parse_list
from reg.corpus.layout import UNIQUE_ID_COLUMNS, Columns, Layout, is_turn_id
from reg.corpus.privacy import is_private
from reg.corpus.rows import BadRow, Fields
from reg.corpus.said import EVENTS, PRIVATE, Record, Said
from reg.corpus.sources import transcript
from reg.messages import SIDES


class Shapes:
    """Converts the rows of one table into records."""

    def __init__(self, wanted: Mapping[str, str], is_role: Callable[[str], bool], is_delimited: bool) -> None:
        self.first: Layout | None = None
        """The first layout found. Later rows must have the same shape."""
        self.used: set[str] = set()
        """The folded names of the columns that held a field."""
        self._wanted = wanted
        self._opaque: list[str] = []
        self._is_role = is_role
        self._is_delimited = is_delimited
        self._paths = [column for column in wanted.values() if "." in column]
        self._layout = lru_cache(maxsize=256)(self._find_layout)

    def reached(self, row: Fields) -> Fields:
        """Return the row with an added field for each nested value that --columns names, such as author.type."""
        for path in self._paths:
            if path not in row and path.partition(".")[0] in row:
                row = row | {path: at_path(row, path)}
        return row

    def layout(self, row: Fields) -> Layout:
        """Return a row's layout. Raise `BadRow` if it conflicts with the first row's."""
        if not self.first:  # utterance_id may number the turns, or be an opaque id
            self._opaque = [name for name in row if is_turn_id(name) and not str(row[name]).strip().isdecimal()]
        layout = self._layout(tuple(row), tuple(name for name, value in row.items() if is_list(value)))
        first = self.first = self.first or layout
        if layout is not first:
            if layout.shape != first.shape:
                raise BadRow(f"holds a {layout.shape}, and earlier rows a {first.shape} each; keep to one shape")
            if layout.shape == "message" and ("conversation" in layout.columns) != ("conversation" in first.columns):
                raise BadRow("some messages name their conversation and some do not; give each its id")
        return layout

    def record(self, row: Fields, layout: Layout) -> Record:
        columns = layout.columns
        # Tagged output escapes formulas with a leading ' only in CSV.
        if "sentiment" in columns and self._is_delimited:
            row = tagged.unescape_formulas(row)
        name = row[columns["conversation"]] if "conversation" in columns else None
        record = Record(layout.shape, name, [], {name: row[name] for name in layout.carried})
        record.emotion = _text(row, columns.get("emotion")).lower() or None
        if layout.shape == "message":
            if "conversation" in columns and not _text(row, columns["conversation"]):
                raise BadRow(f"{columns['conversation']} is empty; every row needs one")
            record.messages = [_message(row, columns, {})]
        elif layout.shape == "pair":
            self._read_pair(record, row, columns)
        else:
            record.messages = self._message_list(row[columns["messages"]], columns["messages"])
            record.must_be_unique = columns.get("conversation", "").lower() in UNIQUE_ID_COLUMNS
            if is_rejected(row):
                for message in record.messages:
                    message.is_rejected = True
        return record

    def _read_pair(self, record: Record, row: Fields, columns: Mapping[str, str]) -> None:
        context, reply = row[columns["context"]], row[columns["reply"]]
        if is_list(context):
            context = parse_list(context, columns["context"]) if isinstance(context, str) else context
            if all(isinstance(text, str) for text in context):  # the turns alternate, and the user's is last
                context = [{"role": SIDES[(len(context) - n) % 2 - 1], "content": t} for n, t in enumerate(context)]
            record.messages = self._message_list(context, columns["context"])
        else:
            record.messages = [Said("user", _text(row, columns["context"]))]
            record.turn = 0
        if isinstance(reply, list) and reply and isinstance(reply[-1], dict):  # as preference data holds it
            reply = reply[-1].get("content")
        if not (reply := as_text(reply, columns["reply"]).strip()):
            raise BadRow(f"{columns['reply']} has no text; each pair needs a reply")
        record.is_verbatim = "turn" in columns
        record.messages.append(Said("assistant", reply, is_rejected=not record.is_verbatim and is_rejected(row)))
        if not record.is_verbatim and is_private(row):
            record.messages[-1].left_out = PRIVATE
        if "turn" in columns:
            turn = _text(row, columns["turn"])
            if not re.fullmatch(r"[1-9][0-9]{0,8}", turn):
                raise BadRow(f"{columns['turn']} must be a whole number from 1")
            record.turn = int(turn)
            record.must_be_unique = True
        if "sentiment" in columns:
            record.tags = tagged.tags_of({name: row[columns[name]] for name in tagged.TAGS.names if name in columns})

    def _message_list(self, value: Any, column: str) -> list[Said]:
        if isinstance(value, str):
            if not is_list(value) and (messages := transcript.messages_in(value, self._is_role)):
                return messages
            value = parse_list(value, column) if value.lstrip().startswith("[") else None
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            return [Said(speaker, text) for speaker, text in value]
        if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
            example = '[{"role": "user", "content": "Hi"}, …], or lines such as "Agent: Hi"'
            raise BadRow(f"{column} must be a list such as {example}")
        return [self._listed_message(self.reached(message) if self._paths else message) for message in value]

    def _listed_message(self, message: Fields) -> Said:
        if "type" in message and not message.get("role") and message.keys() & {"call_id", "summary", "status"}:
            return Said("", "", left_out=EVENTS)  # an item of the Responses API
        layout = self._layout(tuple(message), None)
        return _message(message, layout.columns, {name: message[name] for name in layout.carried})

    def _find_layout(self, names: tuple[str, ...], lists: tuple[str, ...] | None) -> Layout:
        """Return the layout for these column names. `lists` is None for a message within a list."""
        columns = Columns([str(name) for name in names], self._wanted)
        layout = columns.message_layout() if lists is None else columns.layout(lists, self._opaque)
        self.used |= {folded(column) for column in layout.columns.values()}
        return layout


def _message(row: Fields, columns: Mapping[str, str], fields: Fields) -> Said:
    said = Said(row[columns["speaker"]], row[columns["text"]] if "text" in columns else None, fields)
    if is_private(row):
        said.left_out = PRIVATE
    if "order" in columns:
        said.order = (columns["order"], row[columns["order"]])
    said.is_rejected = is_rejected(row)
    return said


def _text(row: Fields, column: str | None) -> str:
    return as_text(row[column], column).strip() if column else ""
