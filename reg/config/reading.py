"""Options for reading a corpus: which column holds each field, and which side each role is on."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self
from unicodedata import normalize

from reg.errors import InputError, unknown

FIELDS = ("conversation", "speaker", "text", "order", "context", "reply", "messages", "emotion")
SAME_ID = ("join", "apart")
_SYNONYMS = {"conversationid": "conversation", "id": "conversation", "role": "speaker", "content": "text"}
_SIDES = ("user", "assistant", "skip")
_USUAL_ROLES = {
    "user": "human customer client seeker helpseeker speaker usr visitor enduser requester patient prompter caller",
    "assistant": "gpt chatgpt agent supporter listener sys ai model bot chatbot support counselor counsellor "
    "therapist helper operator bing bard",
    "system": "",
    "developer": "",
    "tool": "observation functionresponse ipython action",
    "function": "functioncall",
}
USUAL_ROLES = {name: role for role, names in _USUAL_ROLES.items() for name in (role, *names.split())}

Assignments = Mapping[str, str] | Iterable[str] | None


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """Normalise a name, so that `Conversation ID`, `conversationId` and `conversation_id` compare equal."""
    return re.sub(r"[\W_]+", "", normalize("NFKC", name).casefold()) or name.strip()


def names_in(texts: Iterable[str]) -> list[str]:
    """Return the distinct names in texts such as "tenant,user_id". Of two spellings, the later stays."""
    names = (name.strip() for text in texts for name in text.split(","))
    return list({folded(name): name for name in names if name}.values())


def is_field(name: str) -> bool:
    return folded(name) in (*FIELDS, *_SYNONYMS)


def is_side(name: str) -> bool:
    return folded(name) in (*_SIDES, *USUAL_ROLES)


@dataclass(frozen=True)
class Options:
    """The user's `--columns` and `--roles`, validated and normalised."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """Maps each field to its column's name. An empty name means that no column holds the field."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """Maps each normalised role name to its side."""
    same_id: str | None = None
    """Whether rows with one id in several files are one conversation ("join") or not ("apart"). If unset, they tell."""
    keep: tuple[str, ...] = ()
    """Columns that say whose a conversation is. Each pair gets them as text, from whichever row has them."""

    @classmethod
    def parse(cls, columns: Assignments = None, roles: Assignments = None, same_id: str | None = None) -> Self:
        if same_id not in (None, *SAME_ID):
            raise unknown("same_id", same_id, SAME_ID)
        fields = {}
        sides = {}
        for typed, column in assignments(columns, "--columns text=body").items():
            if not is_field(typed):
                raise unknown("--columns field", typed, FIELDS)
            fields[_SYNONYMS.get(folded(typed), folded(typed))] = column
        for role, typed in assignments(roles, "--roles bot=skip").items():
            if not is_side(typed):
                raise unknown(f"side for the role {role}:", typed, _SIDES)
            sides[folded(role)] = USUAL_ROLES.get(folded(typed), "skip")
        return cls(fields, sides, same_id)


def assignments(given: Assignments, example: str) -> dict[str, str]:
    """Return a dict from a mapping, or from texts such as `a=b,c=d`. `example` is shown in the error message."""
    if isinstance(given, Mapping):
        return {str(name): str(value or "") for name, value in given.items()}
    parsed: dict[str, str] = {}
    for text in [given] if isinstance(given, str) else given or ():
        for part in re.split(r",(?=[^,=]*=)", str(text)):
            name, equals, value = (piece.strip() for piece in part.partition("="))
            if not (name and equals):
                raise InputError(f"{part!r}: expected NAME=VALUE, as in {example}")
            if parsed.setdefault(name, value) != value:
                raise InputError(f"{name} is set twice, to {parsed[name]} and to {value}; keep one")
    return parsed
