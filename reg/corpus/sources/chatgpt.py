"""ChatGPT's conversations.json. Each conversation is a tree, of which the branch last shown to the user is read."""

import re
from collections.abc import Iterator

from reg.corpus.rows import Fields
from reg.corpus.said import EVENTS, Record, Said

NAME = "ChatGPT"
_MARKUP = re.compile(
    '\ue200(?:entity\ue202\\["[^"]{0,40}", ?"([^"]{0,200})")?[^\ue200\ue201]*\ue201'
    "|[\ue203\ue204]|【\\d[\\d:]*†[^】]{0,80}】"
)
"""Citations, and a named thing's card, of which the name is shown."""


def recognises(row: Fields) -> bool:
    return isinstance(row.get("mapping"), dict) and bool(row.keys() & {"current_node", "title"})


def records(row: Fields) -> Iterator[Record]:
    nodes = dict(row["mapping"])
    branch = []
    name = row.get("current_node") or next(reversed(nodes), None)
    while node := nodes.pop(name, None):
        branch.append(node)
        name = node.get("parent")
    messages = [_message(node["message"]) for node in reversed(branch) if node.get("message")]
    abandoned = Said("", "", left_out="messages that were edited or regenerated")
    messages += [abandoned for node in nodes.values() if node.get("message")]
    yield Record("conversation", row.get("conversation_id") or row.get("id"), messages, {"title": row.get("title")})


def _message(message: Fields) -> Said:
    content = message.get("content") or {}
    metadata = message.get("metadata") or {}
    kind = content.get("content_type", "text")
    is_thinking = kind in ("thoughts", "reasoning_recap") or metadata.get("is_thinking_preamble_message")
    is_shown = (
        kind in ("text", "multimodal_text")
        and message.get("recipient") in (None, "all")
        and not metadata.get("is_visually_hidden_from_conversation")
    )
    parts = [
        _MARKUP.sub(r"\1", part)
        if isinstance(part, str)
        else {"type": part.get("content_type"), "text": part.get("text")}
        for part in content.get("parts") or ()
    ]
    fields = {"id": message.get("id"), "created_at": message.get("create_time"), "model": metadata.get("model_slug")}
    left_out = "messages that are a model's thinking" if is_thinking else "" if is_shown else EVENTS
    return Said(message["author"]["role"], parts, fields, left_out=left_out)
