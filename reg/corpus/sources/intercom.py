"""Intercom's conversations, and their parts as a stream of their own. The opening message is a `source`, not a part."""

from collections.abc import Iterator
from typing import Any

from reg.corpus.cells import nested
from reg.corpus.rows import Fields
from reg.corpus.said import EVENTS, PRIVATE, Record, Said, others

NAME = "Intercom"
_ROLES = {"lead": "user", "contact": "user", "admin": "agent", "team": "agent"}


def recognises(row: Fields) -> bool:
    is_conversation = "source" in row and (row.get("type") == "conversation" or "conversation_parts" in row)
    return is_conversation or row.keys() >= {"part_type", "author", "body"}


def records(row: Fields) -> Iterator[Record]:
    if "part_type" in row:
        yield Record("message", row.get("conversation_id"), [_part(row, row.get("created_at"))])
        return
    parts = nested(row.get("conversation_parts")) or []
    parts = parts["conversation_parts"] if isinstance(parts, dict) else parts
    source = nested(row["source"])
    opening = [_part(source, row.get("created_at") or 0)] if source else []
    messages = [*opening, *(_part(part, part.get("created_at")) for part in parts)]
    yield Record("message", row["id"], messages, others(row, "id", "type", "source", "conversation_parts"))


def _part(part: Fields, time: Any) -> Said:
    author = nested(part["author"]) or {}
    is_note = str(part.get("part_type")).startswith("note")
    return Said(
        _ROLES.get(author.get("type", ""), author.get("type")),
        part.get("body"),
        others(part, "body", "conversation_id") | {"author_id": author.get("id"), "author_name": author.get("name")},
        order=("created_at", time),
        left_out=PRIVATE if is_note else "" if part.get("body") else EVENTS,
    )
