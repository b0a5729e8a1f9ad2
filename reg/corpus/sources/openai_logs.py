"""Logged calls of OpenAI's Responses or Chat Completions API: a request and its response, together or apart."""

from collections.abc import Iterator

from reg.corpus.rows import Fields
from reg.corpus.said import Record
from reg.corpus.sources.exchanges import exchange

NAME = "OpenAI logs"


def recognises(row: Fields) -> bool:
    is_apart = all(isinstance(row.get(name), dict) for name in ("request", "response"))
    has_items = isinstance(output := row.get("output"), list) and any(isinstance(item, dict) for item in output)
    return is_apart or ("input" in row and has_items) or row.keys() >= {"messages", "choices"}


def records(row: Fields) -> Iterator[Record]:
    request, response = (_body(row, name) for name in ("request", "response"))
    conversation = response.get("conversation") or request.get("conversation") or row.get("conversation_id")
    name = conversation.get("id") if isinstance(conversation, dict) else conversation or response.get("id")
    fields = {"model": response.get("model"), "created_at": response.get("created_at", response.get("created"))}
    answered = {"choices": response["choices"]} if "choices" in response else response.get("output")
    yield exchange(name, request.get("messages", request.get("input")), answered, fields)


def _body(row: Fields, name: str) -> Fields:
    part = row[name] if isinstance(row.get(name), dict) else row
    return dict(part.get("body") or part)
