"""Turns a record into an item: its id checked, each message's side found, and each text cleaned."""

import hashlib
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from pydantic_core import to_json

from reg.config.reading import USUAL_ROLES, folded
from reg.corpus.cells import as_text
from reg.corpus.cleaning import cleaned
from reg.corpus.order import Order, Position
from reg.corpus.rows import Ambiguous, BadRow, Fields
from reg.corpus.said import EVENTS, PRIVATE, Record, Said, Shape
from reg.messages import SIDES, join_texts

TRANSCRIPT = "(the whole file)"
"""The placeholder id of messages that have none. A real id is derived once they have all been read."""
PERSON = "person"
"""The side of a message whose author's side is known only once its conversation is whole."""
_BOTS = {"bot", "chatbot"}
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+[12]\d")
_SHEET_ERRORS = set(
    """#NAME? #VALUE! #REF! #DIV/0! #N/A #NUM! #NULL! #SPILL! #CALC! #ERROR! #WERT! #BEZUG! #NV #NOM? #VALEUR!
    #¿NOMBRE? #¡VALOR! #¡REF! #NOME? #VALORE! #VALOR! #NAAM? #WAARDE!""".split()  # noqa: SIM905
)
_ALSO_NAMES = {"ai", "bing", "bard", "action"}
"""Usual roles that are people's names too."""
_MAY_NEED_CLEANING = re.compile("[<#\n]").search
_THINKING_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")


class Message(NamedTuple):
    side: str
    text: str
    fields: Fields
    position: Position | None
    speaker: str
    is_rejected: bool
    thread: tuple[str, str] | None


@dataclass(slots=True)
class Item:
    """The parsed content of one row. Its fields are as in `Record`."""

    shape: Shape
    name: str
    messages: list[Message]
    left_out: list[str]
    """The reason for leaving out each message that is not dialogue."""
    fields: Fields
    emotion: str | None
    turn: int
    tags: Fields | None
    must_be_unique: bool
    is_verbatim: bool


class ItemMaker:
    """Makes the items of one table."""

    def __init__(self, roles: Mapping[str, str], passed_over: Counter[str]) -> None:
        self.order = Order()
        self.sides: dict[str, str] = {}
        """The side of each role that has been met."""
        self.staff: set[str] = set()
        """The people who wrote a private note, which a customer cannot."""
        self._roles = roles
        self._passed_over = passed_over
        self._assistant_roles = set[str]()
        self._side = lru_cache(maxsize=256)(self._find_side)

    def is_role(self, name: str) -> bool:
        return folded(name) in self._roles or folded(name) in USUAL_ROLES

    def item(self, record: Record) -> Item:
        name = id_of(record.conversation, record.is_verbatim)
        item = Item(
            record.shape,
            name or TRANSCRIPT,
            [],
            [],
            record.fields,
            record.emotion,
            record.turn or 0,
            record.tags,
            record.must_be_unique and bool(name),
            record.is_verbatim,
        )
        sides = [self._add(item, said) for said in record.messages]
        if record.shape == "pair" and not record.turn and (record.turn is None or not name):
            item.turn = len(list(groupby(message.side for message in item.messages)))
        if not name and record.shape != "message":
            # The form from which an id is derived must never change.
            contents = zip(sides, (said.content for said in record.messages), strict=True)
            item.name = derived_id([{"role": side, "content": _parts(content)} for side, content in contents])
        return item

    def _add(self, item: Item, said: Said) -> str:
        """Add a message to `item`, or record why it is left out. Return its side, or that reason."""
        typed = as_text(said.speaker, "a role")
        side = said.left_out or self._side(typed, said.is_person)
        if said.is_person:
            id_of(typed)
            side = "user" if side == PERSON and said.is_user else side
        if side == PRIVATE and said.is_person:
            self.staff.add(folded(typed))
        if isinstance(said.content, list):
            parts = _parts(said.content)
            spoken = [part for part in parts if part["type"] not in _THINKING_PARTS]
            text = join_texts(part["text"] for part in spoken)
            self._passed_over["a model's thinking"] += len(parts) - len(spoken)
            if text and side in SIDES:
                self._passed_over["parts that are not text"] += sum(
                    p["type"] != "text" and not p["text"] for p in spoken
                )
        else:
            text = as_text(said.content, "a text")

        if side not in SIDES and side != PERSON:
            item.left_out.append(side if side.startswith("messages") else EVENTS)
        elif text := self._cleaned(text, side) if _MAY_NEED_CLEANING(text) and not item.is_verbatim else text.strip():
            position = said.order and self.order.position(said.order[1], said.order[0], item.name)
            message = Message(side, text, said.fields, position, folded(typed), said.is_rejected, said.thread)
            item.messages.append(message)
        else:
            item.left_out.append("messages without text")
        return side

    def _cleaned(self, text: str, side: str) -> str:
        if text in _SHEET_ERRORS:
            raise BadRow(f"{text} stands where a spreadsheet took a text for a formula; export it again")
        return cleaned(text, side == "assistant", self._passed_over)

    def _find_side(self, typed: str, is_person: bool) -> str:
        """Return the side that a speaker is on or, for a skipped role, the reason for leaving it out."""
        name = folded(typed := typed.strip())
        if not typed:
            raise BadRow("a message's role is empty; each message needs one")
        if is_person and name not in self._roles and (name in _ALSO_NAMES or name not in USUAL_ROLES):
            return PERSON
        if not (side := self._roles.get(name) or USUAL_ROLES.get(name)):
            option = " or ".join(f"--roles {shlex.quote(f'{typed[:40]}={side}')}" for side in (*SIDES, "skip"))
            likely = "assistant" if "user" in (*self.sides.values(), *self._roles.values()) else "user"
            likely = "skip" if re.search("note|internal|private|event|auto", name) else likely
            raise BadRow(f"unknown role {typed[:40]!r}; add {option}", (name, likely))
        if side == "assistant" and name not in self._roles:
            self._assistant_roles.add(name)
            mapped = {role for role, side in self._roles.items() if side == "assistant"}
            if (bots := self._assistant_roles & _BOTS) and (people := (self._assistant_roles | mapped) - _BOTS):
                bot = min(bots)
                advice = f"add --roles {bot}=skip or --roles {bot}=assistant"
                raise Ambiguous(f"has both {bot} and {min(people)}; {advice}", (bot, "skip"))
        self.sides[name] = side
        return f"messages of the skipped role {name}" if side == "skip" else side


def id_of(value: Any, is_verbatim: bool = False) -> str:
    """Return a conversation's id as text, and refuse one that a spreadsheet or a data frame has spoilt."""
    name = as_text(value, "an id").strip()
    if not is_verbatim and (_ROUNDED.fullmatch(name) or (isinstance(value, float) and value > 2**53)):
        raise Ambiguous(
            f"the id {name} was rounded by Excel or a data frame, so different ones would merge; "
            "export again, with that column as text"
        )
    if not is_verbatim and name in _SHEET_ERRORS:
        raise BadRow(f"{name} stands where an id should be; export it again")
    return name


def derived_id(messages: Sequence[Mapping[str, Any]]) -> str:
    """Return an id, hashed from its messages, for a conversation that has none."""
    return hashlib.sha256(to_json({"messages": messages})).hexdigest()[:16]


def _parts(content: Any) -> list[dict[str, str]]:
    return list(map(_part, content if isinstance(content, list) else [content]))


def _part(part: Any) -> dict[str, str]:
    """Return one part of a message's content as its type and text."""
    if isinstance(part, dict):
        return {
            "type": as_text(part.get("type"), "a part's type") or "text",
            "text": as_text(part.get("text"), "a text"),
        }
    return {"type": "text", "text": as_text(part, "a text")}
