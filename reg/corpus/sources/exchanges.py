"""The messages in a logged call to a language model, whichever API's shape its input and its output have."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reg.corpus.cells import nested
from reg.corpus.rows import BadRow, Fields
from reg.corpus.said import EVENTS, Record, Said

_WRAPPERS = (
    "messages choices message input output question query prompt answer response completion content text kwargs args"
)
_ROLE_TYPES = ("human", "ai", "system", "tool")


def exchange(conversation: Any, asked: Any, answered: Any, fields: Fields) -> Record:
    """Return a pair or, if the call has no message from the user or no answer in words, a record that gives none."""
    context = _messages(asked, "user")
    answers = _messages(answered, "assistant")
    # A chain's output can repeat the whole conversation.
    answers = answers[max((n + 1 for n, said in enumerate(answers) if said.speaker in ("user", "human")), default=0) :]
    has_answer = any(said.content and not said.left_out for said in answers)
    has_history = sum(said.speaker not in ("system", "developer") for said in context) > 1
    if not has_answer:  # or the history's last reply would be taken for this call's
        context = [replace(said, left_out="messages that nobody answered") for said in context]
    return Record("pair", conversation, [*context, *answers], fields, turn=None if has_history else 0)


def _messages(value: Any, role: str) -> list[Said]:
    value = nested(value)
    if isinstance(value, list):
        return [message for item in value for message in _messages(item, role)]
    if isinstance(value, str) and value.startswith('"'):  # a table's cell holds a text as JSON too
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, dict):
        return [] if value is None else [Said(role, value)]
    if speaker := value.get("role") or (value.get("type") in _ROLE_TYPES and value["type"]):
        return [Said(speaker, value.get("content", value.get("parts")))]
    if "type" in value and "text" not in value:
        return [
            Said("", "", left_out="messages that are a model's thinking" if value["type"] == "reasoning" else EVENTS)
        ]
    if value.get("args") and set(_WRAPPERS.split()).isdisjoint(value.get("kwargs") or ()):  # its keywords are settings
        return _messages(value["args"], role)
    if not (wrapper := next((name for name in _WRAPPERS.split() if value.get(name)), None)):
        if value.keys() & set(_WRAPPERS.split()) or not value:
            return []
        raise BadRow(f"cannot tell which of {', '.join(list(value)[:8])} holds the {role}'s words; export them as text")
    return _messages(value[wrapper][:1] if wrapper == "choices" else value[wrapper], role)
