"""An adapter for each tool's export. It recognises a row by its shape, and says which messages the row holds."""

from collections.abc import Iterable
from typing import Protocol

from reg.corpus.cells import nested
from reg.corpus.rows import Fields
from reg.corpus.said import Record
from reg.corpus.sources import (
    alpaca,
    chatgpt,
    convokit,
    empathetic,
    intercom,
    langfuse,
    openai_logs,
    slack,
    telegram,
    whatsapp,
    zendesk,
)


class Adapter(Protocol):
    NAME: str

    def recognises(self, row: Fields) -> bool:
        """Return whether a row is from this tool. For a table's header, the values are None."""

    def records(self, row: Fields) -> Iterable[Record]: ...


ADAPTERS: tuple[Adapter, ...] = (
    empathetic,
    zendesk,
    intercom,
    chatgpt,
    slack,
    telegram,
    whatsapp,
    convokit,
    langfuse,
    openai_logs,
    alpaca,
)
WITH_GLOBAL_IDS = (zendesk, intercom, slack)
"""In these tools' exports an id means one conversation, in whichever file of a folder it is."""


def unwrapped(row: Fields) -> Fields:
    """Return the record inside one of Airbyte's envelopes, or else the row."""
    if isinstance(row.get("record"), dict) and row.get("type") == "RECORD":
        row = row["record"]
    inner = nested(row.get("_airbyte_data")) or ("stream" in row and row.get("data"))
    return inner if isinstance(inner, dict) else row


def adapter_for(row: Fields) -> Adapter | None:
    row = unwrapped(row)
    return next((adapter for adapter in ADAPTERS if adapter.recognises(row)), None)
