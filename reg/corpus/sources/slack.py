"""Slack's export: a folder for each channel, and a file for each day. A thread is a conversation."""

import html
import re
from collections.abc import Iterator

from reg.corpus.rows import Fields
from reg.corpus.said import EVENTS, Record, Said

NAME = "Slack"
_SPOKEN = (None, "thread_broadcast", "bot_message", "file_share", "me_message")
_MARKUP = re.compile(r"<([^<>|]*)(?:\|([^<>]*))?>")


def recognises(row: Fields) -> bool:
    return row.get("type") == "message" and "ts" in row


def records(row: Fields) -> Iterator[Record]:
    author = row.get("user") or row.get("bot_id") or row.get("username")
    text = html.unescape(_MARKUP.sub(lambda link: link[2] or link[1], row.get("text") or ""))
    name = (row.get("user_profile") or {}).get("real_name")
    fields = {"author_id": author, "author_name": name, "ts": row["ts"], "message_id": row["ts"]}
    left_out = "" if row.get("subtype") in _SPOKEN else EVENTS
    message = Said(author, text, fields, ("ts", row["ts"]), left_out, is_person=True)
    message.is_user = author == row.get("parent_user_id", "")
    yield Record("message", row.get("thread_ts") or row["ts"], [message])
