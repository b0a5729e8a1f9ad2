"""What a row says, in the one form that every shape of corpus and every tool's export is brought to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from reg.corpus.rows import Fields

Shape = Literal["conversation", "message", "pair"]
"""What a row holds: a whole conversation, some of its messages, or a context and its reply."""
PRIVATE = "messages marked private or internal"
EVENTS = "system or tool messages"


@dataclass(slots=True)
class Said:
    """One message, as its file has it."""

    speaker: Any
    """A role, such as customer, or else the name or id of a person."""
    content: Any
    """A text, or a list of parts."""
    fields: Fields = field(default_factory=dict)
    """Its other fields, such as its author and time, which are copied to the output."""
    order: tuple[str, Any] | None = None
    """The name and value of the field that orders it. Without one, it stays where it is."""
    left_out: str = ""
    """Why it is not part of the dialogue, if it is not."""
    is_person: bool = False
    """Whether `speaker` may name a person, whose side follows from who opens the conversation."""
    is_user: bool = False
    """Whether the file says that this person is the conversation's user."""
    is_rejected: bool = False
    """Whether the file marks it as a bad reply. It is then only context."""
    thread: tuple[str, str] | None = None
    """In a conversation that branches, its own id and that of the message which it answers."""


@dataclass(slots=True)
class Record:
    """The messages of one row, and the id of their conversation."""

    shape: Shape
    conversation: Any
    messages: list[Said]
    fields: Fields = field(default_factory=dict)
    emotion: str | None = None
    turn: int | None = None
    """The number of a pair's reply, or of a message. None has it counted, and 0 has it follow the order of the rows."""
    tags: Fields | None = None
    must_be_unique: bool = False
    """Whether a repeated id and turn is an error. If it is not, the id gets a number added."""
    is_verbatim: bool = False
    """Whether REG wrote the row, so that its texts need no cleaning."""


def others(row: Fields, *used: str) -> Fields:
    """Return a row's fields, but for those that have been used."""
    return {name: value for name, value in row.items() if name not in used}
