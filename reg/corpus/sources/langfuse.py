"""Langfuse's traces or observations, from its API, its tables or its export to a bucket."""

from collections.abc import Iterator

from reg.corpus.rows import Fields
from reg.corpus.said import Record, Said, others
from reg.corpus.sources.exchanges import exchange

NAME = "Langfuse"
_OWN_FIELDS = {"sessionId", "traceId", "projectId", "htmlPath", "trace_id", "project_id"}


def recognises(row: Fields) -> bool:
    return row.keys() >= {"input", "output"} and bool(row.keys() & _OWN_FIELDS)


def records(row: Fields) -> Iterator[Record]:
    name = next(filter(None, map(row.get, ("conversation_id", "sessionId", "session_id", "id"))), None)
    if row.get("type") in ("SPAN", "EVENT", "TOOL", "RETRIEVER", "EMBEDDING", "CHAIN", "AGENT"):
        yield Record("pair", name, [Said("", "", left_out="messages of steps that are not generations")])
    elif row.get("level") == "ERROR":
        yield Record("pair", name, [Said("", "", left_out="messages of calls that failed")])
    else:
        yield exchange(name, row["input"], row["output"], others(row, "input", "output", "sessionId", "session_id"))
