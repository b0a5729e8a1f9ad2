"""A conversation's value in a column that an index keeps, such as its tenant or its user's id."""

from collections.abc import Iterable, Sequence

from reg.config.reading import folded
from reg.corpus.cells import as_key, at_path, nested
from reg.corpus.items import Item, Message
from reg.corpus.rows import Fields


def kept_value(name: str, items: Sequence[Item], entries: Sequence[tuple[Message, Item]] | None = None) -> str | None:
    """Return the value in the user's rows, or a JSON list if they differ. An agent's row may hold the agent's own id.

    `entries` are the items' messages, once named people have been given their sides.
    """
    entries = entries or [(message, item) for item in items for message in item.messages]
    values = _values(name, (item.fields | message.fields for message, item in entries if message.side == "user"))
    if len(values) > 1:
        return as_key(values)
    others = (*(item.fields | message.fields for message, item in entries), *(item.fields for item in items))
    return next(iter(values or _values(name, others)), None)


def each_value(kept: str | None) -> list[str]:
    """Return the values that a stored one stands for."""
    values = nested(kept)
    return list(filter(None, map(as_key, values if isinstance(values, list) else [kept])))


def _values(name: str, rows: Iterable[Fields]) -> list[str]:
    cells = (at_path(row, next((column for column in row if folded(column) == folded(name)), name)) for row in rows)
    return list(dict.fromkeys(filter(None, map(as_key, cells))))
