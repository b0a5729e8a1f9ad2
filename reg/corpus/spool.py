"""Holds a corpus on disk between reading and pairing, so that rows can come in any order and memory stays flat."""

import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from itertools import groupby
from operator import attrgetter, itemgetter

from reg.corpus.items import Item, Message

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE names (name, scope, turn, count, first, PRIMARY KEY (name, scope, turn)) WITHOUT ROWID;
CREATE TABLE writers (name, scope, person, PRIMARY KEY (name, scope, person)) WITHOUT ROWID;
CREATE TABLE items (position, payload);
"""
_SHARED = "turn = 0 AND name IN (SELECT name FROM names WHERE turn = 0 GROUP BY name HAVING count(*) > 1)"
_RUN_ITEMS = 64
_VALUES = attrgetter(*(field.name for field in fields(Item) if field.name != "messages"))

Spooled = tuple[int, int, bool, Item]
"""The number of an item's table, that of its row, whether it is its conversation's first, and the item."""


class Spool:
    """A temporary SQLite database of parsed rows, and of how often each conversation id has been used."""

    def __init__(self) -> None:
        # SQLite makes a file in TMPDIR and unlinks it at once: no other process can open it, and a kill leaves nothing.
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self._pending: list[tuple] = []
        self._pending_position = 0

    def close(self) -> None:
        self._db.close()

    def count(self, name: str, scope: int, turn: int, row: int) -> tuple[int, int]:
        """Record one more use of an id and turn. Return the number of uses so far, and the `row` of the first."""
        return self._db.execute(
            "INSERT INTO names VALUES (?, ?, ?, 1, ?) "
            "ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count, first",
            (name, scope, turn, row),
        ).fetchone()

    def has(self, name: str, scope: int, turn: int) -> bool:
        query = "SELECT 1 FROM names WHERE name = ? AND scope = ? AND turn = ?"
        return bool(self._db.execute(query, (name, scope, turn)).fetchone())

    def is_new_writer(self, name: str, scope: int, person: str) -> bool:
        """Record that a person writes in a conversation, and return whether that was unknown."""
        return bool(self._db.execute("INSERT OR IGNORE INTO writers VALUES (?, ?, ?)", (name, scope, person)).rowcount)

    def is_shared(self, name: str, scope: int) -> bool:
        """Return whether another scope uses the same conversation id."""
        return bool(self._db.execute("SELECT 1 FROM names WHERE name = ? AND scope <> ?", (name, scope)).fetchone())

    def names(self) -> Iterator[tuple[str, int]]:
        """Return each distinct conversation id with its scope."""
        return self._db.execute("SELECT DISTINCT name, scope FROM names")

    def id_counts(self) -> tuple[Counter[int], Counter[int]]:
        """Return how many ids each scope has, and how many of them another scope has too."""
        query = "SELECT scope, count(*) FROM names WHERE {} GROUP BY scope"
        every, shared = (Counter(dict(self._db.execute(query.format(rows)))) for rows in ("turn = 0", _SHARED))
        return every, shared

    def shared_names(self) -> Iterator[tuple[str, list[tuple[int, int]]]]:
        """Yield each id that several scopes use, with each one's number and the position of its items."""
        self._index_items()
        self._db.execute(f"CREATE TABLE shared AS SELECT name, scope, first FROM names WHERE {_SHARED}")
        for name, rows in groupby(self._db.execute("SELECT * FROM shared ORDER BY name, scope"), itemgetter(0)):
            yield name, [row[1:] for row in rows]

    def items_at(self, name: str, position: int) -> list[Item]:
        """Return the items that hold some messages each of a conversation."""
        payloads = self._db.execute("SELECT payload FROM items WHERE position = ? ORDER BY rowid", (position,))
        items = (spooled[-1] for [payload] in payloads for spooled in _unpacked(payload))
        return [item for item in items if item.shape == "message" and item.name == name]

    def join(self, name: str, scope: int, position: int, earlier_scope: int, earlier_position: int) -> None:
        """Make a scope's items of a conversation part of an earlier scope's."""
        self._db.execute("UPDATE items SET position = ? WHERE position = ?", (earlier_position, position))
        self._db.execute(
            "UPDATE OR IGNORE names SET scope = ? WHERE name = ? AND scope = ?", (earlier_scope, name, scope)
        )
        self._db.execute("DELETE FROM names WHERE name = ? AND scope = ?", (name, scope))

    def add(self, position: int, table: int, row: int, is_first: bool, item: Item) -> None:
        """Store an item. A run of them at one position is written at once, as plain tuples, which pickle fastest."""
        if position != self._pending_position or len(self._pending) == _RUN_ITEMS:
            self._flush()
        self._pending_position = position
        self._pending.append((table, row, is_first, list(map(tuple, item.messages)), _VALUES(item)))

    def groups(self) -> Iterator[list[Spooled]]:
        """Yield a list of the items at each position, in the order in which they were added."""
        self._index_items()
        rows = self._db.execute("SELECT position, payload FROM items ORDER BY position, rowid")
        for _, group in groupby(rows, itemgetter(0)):
            yield [spooled for _, payload in group for spooled in _unpacked(payload)]

    def _flush(self) -> None:
        if self._pending:
            self._db.execute("INSERT INTO items VALUES (?, ?)", (self._pending_position, pickle.dumps(self._pending)))
            self._pending = []

    def _index_items(self) -> None:
        self._flush()
        self._db.execute("CREATE INDEX IF NOT EXISTS in_order ON items (position)")


def _unpacked(payload: bytes) -> list[Spooled]:
    return [
        (table, row, is_first, Item(values[0], values[1], list(map(Message._make, messages)), *values[2:]))
        for table, row, is_first, messages, values in pickle.loads(payload)
    ]
