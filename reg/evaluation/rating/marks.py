"""Blind rating: any number of systems' replies to the same turns get a mark from 1 to 5, shuffled and unnamed.

A row's id and position derive from its content, so there is no answer key to lose.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, BeforeValidator, Field
from tabulate import tabulate

from reg.attributes.scores import RATINGS
from reg.corpus import tagged
from reg.corpus.rating_sheet import MODEL_LABELLED, transcript
from reg.corpus.records import read_records
from reg.corpus.reply_files import Turn, read_replies
from reg.corpus.rows import is_blank
from reg.errors import InputError
from reg.messages import Dialogue
from reg.metrics.clustered import Sums, resampling_signs
from reg.runtime.storage import Location

FORMAT = "m1"
"""The prefix of every item id."""
INSTRUCTIONS = f"Under overall, write a mark from 1 to 5. {RATINGS['empathy']}"
REFERENCE = "the corpus's own"


@dataclass(frozen=True)
class Item:
    """One reply to one turn."""

    turn: Turn
    dialogue: Dialogue
    reply: str
    systems: tuple[str, ...]
    """Those that gave this reply. It is rated once for them all."""

    @property
    def id(self) -> str:
        return f"{FORMAT}-{_hashed(self.turn)[:8]}-{_hashed([self.turn, self.reply])[:8]}"


def items_of(files: Sequence[str], limit: int | None = None) -> list[Item]:
    """Return the items of the first file's turns, or of a random `limit` of them. Other files may lack some turns."""
    if len(set(files)) < len(files):
        raise InputError("a file of replies is given twice; name each once")
    systems = {name: read_replies(name) for name in files}
    first = systems[files[0]]
    if other := next((name for name, replies in systems.items() if not replies.keys() & first.keys()), None):
        raise InputError(f"{other}: has no conversation_id and turn in common with {files[0]}")
    items = []
    for turn in sorted(first, key=_hashed)[:limit]:
        if not (dialogue := first[turn].dialogue):
            raise InputError(f"{files[0]}: a turn has no context; add it, as `reg generate` does")
        authors = defaultdict(list)
        for name, replies in systems.items():
            if turn in replies:
                replies[turn].check_answers(dialogue, f"{files[0]}, {name}")
                authors[replies[turn].reply].append(name)
        if first[turn].reference:
            authors[first[turn].reference].append(REFERENCE)
        items += [Item(turn, dialogue, reply, tuple(names)) for reply, names in authors.items()]
    return sorted(items, key=lambda item: item.id)


def write_sheet(items: Sequence[Item], out: Location, marks: Sequence[float | None] = (), rater: str = "") -> None:
    rows = [
        {"item": item.id, "dialogue": transcript(item.dialogue), "reply": item.reply, "overall": mark, "rater": rater}
        for item, mark in zip(items, marks or [None] * len(items), strict=True)
    ]
    table = pa.Table.from_pylist(rows)
    tagged.write([table], table.schema, out)


class _Row(BaseModel):
    item: str
    overall: Annotated[
        Annotated[float, Field(ge=1, le=5)] | None,
        BeforeValidator(lambda cell: None if is_blank(cell) else str(cell).replace(",", ".")),
    ]
    rater: Annotated[str, BeforeValidator(lambda cell: str(cell or ""))] = ""


def summary(sheets: Sequence[str], items: Sequence[Item], files: Sequence[str]) -> str:
    """Return the results of filled sheets as text. People and models get separate tables, and are never pooled."""
    known = {item.id for item in items}
    marks: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sheet in sheets:
        for row_label, row in read_records(sheet, _Row):
            if (item_id := row.item.strip().lower()) not in known:
                raise InputError(f"{row_label}: not an item of these replies; give the files that made the sheet")
            if row.overall is not None:
                kind = "Model-labelled" if row.rater.lower().startswith(MODEL_LABELLED) else "By people"
                marks[kind][item_id].append(row.overall)
    if not marks:
        raise InputError(f"{sheets[0]}: has no marks. {INSTRUCTIONS}")
    return "\n\n".join(f"{kind}\n{_table(items, marks[kind], [*files, REFERENCE])}" for kind in sorted(marks))


def _table(items: Sequence[Item], marks: Mapping[str, list[float]], systems: Sequence[str]) -> str:
    rated = {name: [item for item in items if name in item.systems and item.id in marks] for name in systems}
    by_turn = {name: {item.turn: fmean(marks[item.id]) for item in rated[name]} for name in systems}
    first = by_turn[systems[0]]
    rows = [
        {
            "system": name,
            "turns": len(rated[name]),
            "overall (95%)": _with_interval(by_turn[name]),
            "the first's lead": _with_interval({t: first[t] - mark for t, mark in by_turn[name].items() if t in first})
            if name != systems[0]
            else "",
            "rated 1": f"{fmean(marks[item.id].count(1) / len(marks[item.id]) for item in rated[name]):.1%}",
            "words": round(fmean(len(item.reply.split()) for item in rated[name])),
        }
        for name in systems
        if rated[name]
    ]
    return tabulate(rows, "keys", disable_numparse=True)


def _with_interval(values: Mapping[Turn, float]) -> str:
    if not values:
        return ""
    conversations = [name for name, _ in values]
    column = np.array(list(values.values()))[:, None]
    mean, low, high = Sums.of(column, resampling_signs(conversations), len(set(conversations))).estimate()
    return f"{mean:.2f}" if low is None else f"{mean:.2f} ({low:.2f} to {high:.2f})"


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
