"""Parses the rows of one table: through the adapter of the tool that wrote it, or else by their columns."""

from collections import Counter
from contextlib import suppress

from reg.config.reading import Options, folded
from reg.corpus.cells import at_path
from reg.corpus.items import TRANSCRIPT, Item, ItemMaker, id_of
from reg.corpus.rows import MAX_COLUMNS, BadRow, Fields
from reg.corpus.said import PRIVATE, Record
from reg.corpus.shapes import Shapes
from reg.corpus.sources import Adapter, adapter_for, unwrapped
from reg.messages import SIDES

_SHAPE_FIELDS = {"context", "reply", "messages"}
_MALFORMED = (KeyError, TypeError, AttributeError, ValueError, RecursionError)


class UnknownLayout(BadRow):
    """The row's columns fit no shape."""


class RowParser:
    def __init__(self, options: Options, passed_over: Counter[str], is_delimited: bool) -> None:
        self.maker = ItemMaker(options.roles, passed_over)
        self.shapes = Shapes(options.columns, self.maker.is_role, is_delimited)
        self.adapter: Adapter | None = None
        self._wanted = {field: column.removeprefix("data.") for field, column in options.columns.items()}
        self._passed_over = passed_over

    @property
    def description(self) -> str:
        """How the rows are read, or nothing until one has been."""
        return self.adapter.NAME if self.adapter else str(self.shapes.first or "")

    @property
    def has_partial_rows(self) -> bool:
        """Whether a conversation may span several rows."""
        return bool(self.adapter or (self.shapes.first and self.shapes.first.shape == "message"))

    def items(self, row: Fields) -> list[Item]:
        if len(row) > MAX_COLUMNS + 16:
            raise UnknownLayout(f"has {len(row):,} columns, and the limit is {MAX_COLUMNS:,}; nest or remove some")
        items = list(map(self.maker.item, self._records(row)))
        layout = self.shapes.first
        is_pair = layout and layout.shape == "pair" and PRIVATE not in items[0].left_out
        if layout and is_pair and tuple(message.side for message in items[0].messages[-2:]) != SIDES:
            context, reply = layout.columns["context"], layout.columns["reply"]
            raise BadRow(f"{context} must end with a message from the user that has text, and {reply} must have text")
        return items

    def conversations_of(self, row: Fields) -> list[str]:
        """Return the ids that can still be read in a bad row, which holds some messages of a conversation."""
        with suppress(BadRow, *_MALFORMED):
            if self.adapter:
                row = unwrapped(row)
                names = ("conversation_id", "ticket_id", "conv_id", "thread_ts", "conversation")
                return [id_of(row[name]) for name in names if row.get(name)][:1]
            assert self.shapes.first
            column = self.shapes.first.columns.get("conversation")
            return list(filter(None, [id_of(at_path(row, column)) if column else TRANSCRIPT]))
        return []

    def _records(self, row: Fields) -> list[Record]:
        if not (self.adapter or self.shapes.first) and not self._wanted.keys() & _SHAPE_FIELDS:
            self.adapter = adapter_for(row)
        if self.adapter:
            return self._adapted(self.adapter, row)
        row = self.shapes.reached(row)
        try:
            layout = self.shapes.layout(row)
        except BadRow as problem:
            if self.description or unwrapped(row) is row:
                raise UnknownLayout(str(problem)) from None
            return self._other_stream()
        return [self.shapes.record(row, layout)]

    def _adapted(self, adapter: Adapter, row: Fields) -> list[Record]:
        inner = unwrapped(row)
        if inner is not row and not adapter.recognises(inner):
            return self._other_stream()
        try:
            records = list(adapter.records(inner))
        except _MALFORMED as error:
            lacks = f" (it lacks {error})" if isinstance(error, KeyError) else ""
            raise BadRow(f"not as {adapter.NAME} writes it{lacks}; mend or remove it") from None
        for record in records if self._wanted else ():
            self._apply_columns(record, inner)
        return records

    def _apply_columns(self, record: Record, row: Fields) -> None:
        """Let the user's --columns take the place of the adapter's choices."""
        for field, column in self._wanted.items():
            value = at_path(row, column) if column else None
            if field == "conversation" and (value is not None or not column):
                record.conversation = value
            elif field == "emotion" and value:
                record.emotion = str(value).lower()
            for message in record.messages:
                own = value if (own := at_path(message.fields, column)) is None else own
                if field == "order" and (own is not None or not column):
                    message.order = (column, own) if column else None
                elif field in ("speaker", "text") and own is not None:
                    setattr(message, "content" if field == "text" else field, own)
            self.shapes.used.update((folded(column), folded(f"data.{column}")))

    def _other_stream(self) -> list[Record]:
        self._passed_over["records of other streams"] += 1
        return []
