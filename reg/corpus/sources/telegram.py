"""Telegram Desktop's result.json, of one chat or of a whole account."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from reg.config.reading import folded
from reg.corpus.rows import Fields
from reg.corpus.said import EVENTS, Record, Said
from reg.corpus.sources.long_chats import Sittings

NAME = "Telegram"
_KINDS = ("_chat", "_group", "_supergroup", "_channel", "saved_messages")


def recognises(row: Fields) -> bool:
    is_account = isinstance(row.get("chats"), dict) and "list" in row["chats"]
    return is_account or ("messages" in row and str(row.get("type")).endswith(_KINDS) and _has_senders(row["messages"]))


def records(row: Fields) -> Iterator[Record]:
    for chat in row["chats"]["list"] if "chats" in row else [row]:
        yield from _conversations(chat)


def _conversations(chat: Fields) -> Iterator[Record]:
    sittings = Sittings()
    ids_by_name: dict[str, list[object]] = defaultdict(list)
    messages = (_message(message, ids_by_name) for message in chat["messages"])
    for number, group in groupby(messages, lambda said: sittings.number_of(said, said.fields["date"][:10])):
        name = f"{chat.get('id')}-{number}" if number > 1 else chat.get("id")
        yield Record("conversation", name, list(group), {"chat": chat.get("name")})


def _has_senders(messages: object) -> bool:
    return isinstance(messages, list) and all(isinstance(first, dict) and "date" in first for first in messages[:1])


def _message(message: Fields, ids_by_name: dict[str, list[object]]) -> Said:
    """A text with formatting is a list of its stretches."""
    text = message.get("text") or ""
    text = text if isinstance(text, str) else "".join(p if isinstance(p, str) else p["text"] for p in text)
    sender = message.get("from") or message.get("from_id")
    if message.get("from_id") not in (ids := ids_by_name[folded(str(sender))]):
        ids.append(message.get("from_id"))
    if namesakes := ids.index(message.get("from_id")):
        sender = f"{sender} {namesakes + 1}"
    left_out = "messages that were forwarded" if "forwarded_from" in message else ""
    fields = {"id": message.get("id"), "date": message["date"], "author": sender}
    return Said(sender, text, fields, left_out=EVENTS if message.get("type") == "service" else left_out, is_person=True)
