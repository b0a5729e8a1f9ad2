"""Works out from a row's column names what shape of corpus it is from, and which column holds what."""

import shlex
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reg.config.reading import folded
from reg.corpus import tagged
from reg.corpus.pairs import PAIR
from reg.corpus.privacy import marking_columns
from reg.corpus.rows import BadRow
from reg.corpus.said import Shape

# For each field, tiers of usual names. The first tier that has a column decides, and two in one tier are ambiguous.
_USUAL = {
    "conversation": (
        "conversationid",
        "conversation convid dialogueid dialogid chatid threadid ticketid sessionid caseid ticketnumber convoid"
        " transcriptid",
        "conv dialogue dialog chat thread ticket session case",
        "id",
    ),
    "speaker": (
        "role",
        "authorrole senderrole speakerrole authortype sendertype speakertype usertype",
        "speaker from sender author who participant side interlocutor",
    ),
    "text": (
        "text content message utterance body msg messagetext messagebody messagecontent utterancetext",
        "value comment",
    ),
    "order": (
        "turn turnid turnindex turnidx turnnumber turnno turnnum messageindex messagenumber messageno msgindex"
        " utteranceidx utteranceindex utterancenumber utteranceid sequence sequencenumber seq",
        "sentat senttime messagetime",
        "createdat",
        "timestamp ts",
        "created createdon createdtime datecreated datetime",
        "date time",
    ),
    "context": (
        "context prompt input question query post seekerpost instruction history usermessage customermessage request",
        "user customer human seeker message text",
    ),
    "reply": (
        "reply response answer output completion responsepost agentreply agentresponse assistantresponse botresponse"
        " chosen",
        "assistant agent supporter bot",
    ),
    "messages": (
        "messages",
        "conversations conversation dialog dialogue turns chat transcript utterances comments original",
    ),
    "emotion": ("emotion", "emotiontype"),
}
USUAL = {name: [set(tier.split()) for tier in tiers] for name, tiers in _USUAL.items()}
# A record that holds a whole conversation has an id of its own, and a session or thread id may span several.
_RECORD_IDS = [{"conversationid"}, {"id"}, {"convid"}, {"dialogueid"}, {"dialogid"}, {"ticketid"}]
UNIQUE_ID_COLUMNS = ("conversation_id", "id")
_MESSAGE_METADATA = ("order",)
"""Fields whose columns are copied to the output as well as read."""
_KNOWN_MESSAGES = (("role", "content"), ("from", "value"))
_REQUIRED_FIELDS: dict[Shape, tuple[str, ...]] = {
    "conversation": ("messages",),
    "message": ("speaker", "text"),
    "pair": ("context", "reply"),
}
_ADVICE = "--columns conversation=…,speaker=…,text=… for a row per message, or --columns context=…,reply=… for pairs"


@dataclass(frozen=True)
class Layout:
    """What one row holds (a conversation, a message or a pair), and in which columns."""

    shape: Shape
    columns: Mapping[str, str]
    """The name of the column that holds each field."""
    carried: tuple[str, ...]
    """The user's extra columns, which are copied to the output."""

    def __str__(self) -> str:
        shown = (f"{name}={column}" for name, column in self.columns.items() if name not in tagged.TAGS.names)
        return f"a row per {self.shape}: {', '.join(shown)}"


def is_turn_id(column: str) -> bool:
    return folded(column) in ("turnid", "utteranceid")


class Columns:
    """Matches column names to fields. `wanted` has the user's --columns choices, which override the usual names."""

    def __init__(self, names: Sequence[str], wanted: Mapping[str, str]) -> None:
        self._names = names
        self._wanted = wanted
        by_spelling = {folded(name): name for name in reversed(names)} | {name: name for name in names}
        self._chosen = {
            field: found
            for field, column in wanted.items()
            if column and (found := by_spelling.get(column) or by_spelling.get(folded(column)))
        }

    def is_header(self) -> bool:
        """Return whether the names fit any known shape."""
        return bool(self._fitting_shapes(self._names))

    def layout(self, lists: Collection[str], opaque: Collection[str] = ()) -> Layout:
        """Return the layout of a row. `lists` are the columns that hold lists of messages, and `opaque` no numbers."""
        if (reg_columns := self._reg_pair_columns(lists)) and not self._chosen.keys() & {
            "messages",
            "context",
            "reply",
        }:
            return Layout("pair", reg_columns, self._unused_columns(reg_columns.values()))
        names = {folded(name): name for name in self._names}
        if {"context", "query", "passage"} <= names.keys():  # a grounded pair, whose query is for a search
            self._chosen.setdefault("context", names["context"])
        shape = self._shape(lists)
        if shape == "conversation":
            found = {"messages": self._only_candidate("messages", self._candidates("messages", lists or self._names))}
        else:
            found = {field: self._only_candidate(field, self._candidates(field)) for field in _REQUIRED_FIELDS[shape]}

        for field in ("conversation", "emotion", *(_MESSAGE_METADATA if shape == "message" else ())):
            free = [name for name in self._names if name not in found.values() and name not in opaque]
            tiers = _RECORD_IDS if (shape, field) == ("conversation", "conversation") else None
            if tiers and (id_columns := [name for name in UNIQUE_ID_COLUMNS if name in free]):
                free = id_columns
            if candidates := self._candidates(field, free, tiers):
                found[field] = self._only_candidate(field, candidates)
        is_transcript = {*found.values(), *marking_columns(tuple(self._names))} >= set(self._names) or self._wanted.get(
            "conversation"
        ) == ""
        if shape == "message" and "conversation" not in found and not is_transcript:
            self._refuse("nothing says which conversation a message is from", "--columns conversation=…")
        return Layout(shape, found, self._carried(found))

    def message_layout(self) -> Layout:
        """Return the layout of one message in a conversation's list.

        Messages in OpenAI's or ShareGPT's format are already in order, so an order is read only if the user names it.
        """
        matches = (self._named(*names) for names in _KNOWN_MESSAGES)
        known = next((columns for columns in matches if len(columns) == 2), {})
        found = dict(zip(("speaker", "text"), known.values(), strict=False))
        for field in ("speaker", "text", *_MESSAGE_METADATA):
            if (field in self._chosen or not known) and (candidates := self._candidates(field)):
                found[field] = self._only_candidate(field, candidates)
        calls_tool = {"tool_calls", "function_call"} & set(self._names)
        if "speaker" not in found or not ("text" in found or calls_tool):
            self._refuse("a message has no role or no content", "--columns speaker=…,text=…")
        return Layout("message", found, self._carried(found))

    def is_one_conversation(self, items: list[Any]) -> bool:
        """Return whether a JSON document with these fields and this list is a conversation, not a wrapper of rows."""
        inner = Columns(list(items[0]), self._wanted)
        ids = inner._candidates("conversation", tiers=USUAL["conversation"][:-1])
        has_several_ids = any(
            len({str(item.get(name)) for item in items if isinstance(item, dict)}) > 1 for name in ids
        )
        holds_messages = bool(inner._candidates("speaker")) or not inner.is_header()
        return self.is_header() and holds_messages and not has_several_ids

    def _shape(self, lists: Collection[str]) -> Shape:
        """Return the shape that the columns fit. Raise `BadRow` if none fits or the choice is ambiguous."""
        fitting = self._fitting_shapes(lists) or self._fitting_shapes(self._names)
        if not fitting:
            self._refuse("unknown format", _ADVICE)
        if fitting[0] == "conversation" and len(fitting) > 1 and not lists and "messages" not in self._chosen:
            fitting = fitting[1:]  # a column named chat, beside those of a message, holds an id
        if fitting[0] == "conversation" and not {"context", "reply"} & self._chosen.keys():
            return "conversation"
        fitting = [shape for shape in fitting if self._chosen.keys() & _REQUIRED_FIELDS[shape]] or fitting
        # `customer` and `agent` may well hold names, and a `message` beside a `speaker` is not a context.
        pair_is_doubtful = (
            "pair" in fitting
            and "reply" not in self._chosen
            and not self._candidates("reply", tiers=USUAL["reply"][:1])
        )
        if pair_is_doubtful and "message" in fitting:
            return "message"
        if pair_is_doubtful and set(self._candidates("text")) - set(self._candidates("context")[:1]):
            self._refuse("unknown format", _ADVICE)
        if fitting[-2:] == ["message", "pair"] and len(self._named("context", "reply")) < 2:
            choices = (
                ",".join(f"{field}={self._candidates(field)[0]}" for field in _REQUIRED_FIELDS[shape])
                for shape in fitting[-2:]
            )
            options = " or ".join(f"--columns {shlex.quote(choice)}" for choice in choices)
            self._refuse("a row could be a message or a pair", options)
        return fitting[-1]

    def _fitting_shapes(self, lists: Collection[str]) -> list[Shape]:
        """Return the shapes that have a candidate column for every required field."""
        return [
            shape
            for shape, fields in _REQUIRED_FIELDS.items()
            if all(self._candidates(field, lists if shape == "conversation" else None) for field in fields)
        ]

    def _candidates(
        self, field: str, among: Collection[str] | None = None, tiers: list[set[str]] | None = None
    ) -> list[str]:
        """Return the columns that could hold a field: the user's choice, or the first tier of usual names found."""
        if field in self._chosen:
            return [self._chosen[field]]
        if self._wanted.get(field) == "":
            return []
        free = [name for name in self._names if name not in self._chosen.values() and (among is None or name in among)]
        by_tier = ([name for name in free if folded(name) in tier] for tier in tiers or USUAL[field])
        return next(filter(None, by_tier), [])

    def _only_candidate(self, field: str, candidates: list[str]) -> str:
        """Return the single candidate column. Raise `BadRow` if there are several."""
        if len(candidates) > 1:
            options = " or ".join(f"--columns {shlex.quote(f'{field}={name}')}" for name in candidates)
            raise BadRow(f"{' and '.join(candidates)} could each hold the {field}; add {options}")
        return candidates[0]

    def _named(self, *fields: str) -> dict[str, str]:
        """Return the column for each field that has one of the same name, ignoring case and punctuation."""
        found = {field: [name for name in self._names if folded(name) == folded(field)] for field in fields}
        return {field: self._only_candidate(field, names) for field, names in found.items() if names}

    def _reg_pair_columns(self, lists: Collection[str]) -> dict[str, str]:
        """Return the columns by field if the row is a pair that REG wrote, whatever its extra columns, else {}."""
        if not set(map(folded, PAIR.names)) <= set(map(folded, self._names)):
            return {}
        found, tags = self._named(*PAIR.names, "emotion"), self._named(*tagged.TAGS.names)
        if found["context"] not in lists:
            return {}
        found["conversation"] = found.pop("conversation_id")
        return found | (tags if tags.keys() >= set(tagged.LEVELS_AND_SCORES) else {})

    def _carried(self, found: Mapping[str, str]) -> tuple[str, ...]:
        return self._unused_columns(column for field, column in found.items() if field not in _MESSAGE_METADATA)

    def _unused_columns(self, used: Iterable[str]) -> tuple[str, ...]:
        taken = set(used)
        return tuple(name for name in self._names if name not in taken)

    def _refuse(self, problem: str, option: str) -> None:
        """Raise `BadRow` with the problem, the columns that were found, and the option to add."""
        absent = [column for field, column in self._wanted.items() if column and field not in self._chosen]
        shown = textwrap.shorten(", ".join(repr(name[:30]) for name in self._names[:40]), 400, placeholder=" …")
        lacks = f" and not {', '.join(map(repr, absent))}" if absent else ""
        raise BadRow(f"{problem}: it has {shown or 'no fields'}{lacks}; add {option}")
