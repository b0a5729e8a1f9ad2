"""ConvoKit's utterances.jsonl, in which each utterance names the one that it answers."""

from collections.abc import Iterator

from reg.corpus.cells import as_text
from reg.corpus.rows import Fields
from reg.corpus.said import Record, Said

NAME = "ConvoKit"


def recognises(row: Fields) -> bool:
    has_parent = "reply-to" in row or row.keys() >= {"reply_to", "meta"}
    return has_parent and row.keys() >= {"id", "text"} and bool(row.keys() & {"conversation_id", "root"})


def records(row: Fields) -> Iterator[Record]:
    speaker = row.get("speaker", row.get("user"))
    thread = (as_text(row["id"], "id"), as_text(row.get("reply-to", row.get("reply_to")), "reply-to"))
    fields = {"id": row["id"], "author": speaker, "timestamp": row.get("timestamp"), "meta": row.get("meta")}
    message = Said(speaker, row["text"], fields, is_person=True, thread=thread)
    message.left_out = "messages that were deleted" * (row["text"] in ("[deleted]", "[removed]"))
    yield Record("message", row.get("conversation_id", row.get("root")), [message])
