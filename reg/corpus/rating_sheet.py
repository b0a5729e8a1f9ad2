"""Writes and reads the sheets on which raters compare two systems' replies.

An item's id, its position and the order of its replies derive from its content, so there is no answer key to lose.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
from pydantic import BaseModel, BeforeValidator

from reg.corpus import tagged
from reg.corpus.records import read_records
from reg.corpus.reply_files import read_replies
from reg.errors import InputError
from reg.messages import Dialogue
from reg.runtime.progress import say
from reg.runtime.storage import Location

FORMAT = "r1"
"""The prefix of every item id. It also stops a spreadsheet from treating the id as a number."""
ASPECTS = {
    "empathy": "Which reply shows more understanding of how the user feels?",
    "relevance": "Which reply keeps better to what the user said?",
    "fluency": "Which reply is better, more natural English?",
}
INSTRUCTIONS = "\n".join(
    ["In each of three columns, write 1, 2 or tie.", *(f"{aspect}: {question}" for aspect, question in ASPECTS.items())]
)
MODEL_LABELLED = "model-labelled"
Choice = Literal["1", "2", "tie"]
_SPELLINGS = {"1": "1", "1.0": "1", "reply1": "1", "2": "2", "2.0": "2", "reply2": "2"} | dict.fromkeys(
    ("tie", "t", "same", "equal"), "tie"
)


@dataclass(frozen=True)
class Item:
    """One comparison: a dialogue and two replies, in the order in which they are shown."""

    id: str
    turn: tuple[str, int]
    dialogue: Dialogue
    shown: tuple[str, str]
    swapped: bool
    """Whether the second system's reply is shown first."""

    @classmethod
    def of(cls, turn: tuple[str, int], dialogue: Dialogue, first: str, second: str) -> Self:
        """Build the item for two replies. Swapping the two systems produces the same row of the sheet."""
        low, high = sorted((first, second))
        digest = hashlib.sha256(json.dumps([*turn, low, high]).encode()).digest()
        shown = (low, high) if digest[-1] % 2 else (high, low)
        return cls(f"{FORMAT}-{digest[:7].hex()}", turn, dialogue, shown, shown[0] != first)


def items_of(first: str, second: str) -> list[Item]:
    """Return an item for each turn that two reply files share, shuffled by sorting on the hashed id."""
    first_replies = read_replies(first)
    second_replies = read_replies(second)
    items = []
    for turn in first_replies.keys() & second_replies.keys():
        first_dialogue = first_replies[turn].dialogue
        second_dialogue = second_replies[turn].dialogue
        if not (first_dialogue or second_dialogue):
            raise InputError(f"{first}, {second}: neither has a turn's context; add it, as `reg generate` does")
        first_replies[turn].check_answers(second_dialogue, f"{first}, {second}")
        dialogue = first_dialogue or second_dialogue
        items.append(Item.of(turn, dialogue, first_replies[turn].reply, second_replies[turn].reply))
    if not items:
        raise InputError(f"{first}, {second}: have no conversation_id and turn in common; give replies to one corpus")
    for name, replies in ((first, first_replies), (second, second_replies)):
        if unmatched := len(replies) - len(items):
            say(f"Leaving out {unmatched:,} turns that only {name} has")
    return sorted(items, key=lambda item: item.id)


def transcript(dialogue: Dialogue) -> str:
    return "\n".join(f"{message['role'].title()}: {message['content']}" for message in dialogue)


def write_sheet(
    items: Sequence[Item], out: Location, choices: Sequence[Mapping[str, Choice]] = (), rater: str = ""
) -> None:
    """Write one row for each item. The rating columns are empty unless `choices` is given."""
    rows = [
        {
            "item": item.id,
            "dialogue": transcript(item.dialogue),
            "reply_1": item.shown[0],
            "reply_2": item.shown[1],
            **{aspect: item_choices.get(aspect, "") for aspect in ASPECTS},
            "rater": rater,
        }
        for item, item_choices in zip(items, choices or [{}] * len(items), strict=True)
    ]
    table = pa.Table.from_pylist(rows)
    tagged.write([table], table.schema, out)


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _choice(cell: Any) -> str | None:
    """Parse a rater's cell as "1", "2" or "tie". Return None if it is empty."""
    typed = "".join(_text(cell).lower().replace("_", " ").split())
    if typed and typed not in _SPELLINGS:
        raise ValueError("write 1 or 2 for the better reply, or tie, or leave it empty")
    return _SPELLINGS.get(typed)


class _Row(BaseModel):
    item: Annotated[str, BeforeValidator(_text)]
    empathy: Annotated[Choice | None, BeforeValidator(_choice)]
    relevance: Annotated[Choice | None, BeforeValidator(_choice)]
    fluency: Annotated[Choice | None, BeforeValidator(_choice)]
    rater: Annotated[str, BeforeValidator(_text)] = ""


@dataclass(frozen=True)
class Rating:
    """One rater's choices for one item, by aspect."""

    item: Item
    rater: str
    choices: dict[str, Choice | None]


def read_sheets(names: Sequence[str], items: Sequence[Item]) -> list[Rating]:
    """Read the ratings in completed sheets. A sheet has one rater, unless its `rater` column names several."""
    items_by_id = {item.id: item for item in items}
    ratings = dict[tuple[str, str], Rating]()
    for name in names:
        rows = read_records(name, _Row)
        raters = {row.rater for _, row in rows} - {""}
        default_rater = next(iter(raters)) if len(raters) == 1 else str(Location.of(name))
        for row_label, row in rows:
            if not (item := items_by_id.get(row.item.lower())):
                raise InputError(f"{row_label}: not an item of these replies; give the two files that made the sheet")
            rating = Rating(item, row.rater or default_rater, {aspect: getattr(row, aspect) for aspect in ASPECTS})
            if ratings.setdefault((item.id, rating.rater), rating) is not rating:
                raise InputError(
                    f"{row_label}: this rater has this item twice; keep one, or name each in the rater column"
                )
    return list(ratings.values())
