"""Keeps removed conversations out of a run: by their id and, since an id can change, by digests of their text."""

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise, product
from typing import Self

import pyarrow as pa

from reg.config.reading import folded
from reg.corpus.inputs import unprefixed
from reg.corpus.kept import each_value
from reg.corpus.pairs import PAIR, Pair
from reg.errors import InputError
from reg.retrieval.comparable import comparable
from reg.retrieval.filters import Where
from reg.run.manifest import Manifest
from reg.safety.pseudonyms import pseudonym, stored_id
from reg.safety.redaction import redact_pairs

_DISTINCTIVE_START_CHARACTERS = 200
"""A length in characters. A conversation that starts with a shorter removed one may be anybody's."""
_DISTINCTIVE_WORDS = 3
"""An exchange is distinctive if the user's message has this many words: few people type the same three."""
_UNIQUE_WORDS = 15
"""An exchange is unique if the user's message has this many words: only its author types the same fifteen."""
_MAX_COMBINATIONS = 100_000
_MAX_COPIES = 2
"""An exchange that more conversations than this share is a stock phrase or a button."""


@dataclass
class Exchanges:
    """Digests of a conversation's exchanges, each of which is a user's message and the reply to it."""

    distinctive: set[str] = field(default_factory=set)
    unique: set[str] = field(default_factory=set)
    owner: dict[str, str | None] = field(default_factory=dict)
    """The conversation's value in each kept column."""

    def may_share_owner(self, other: Self) -> bool:
        return all(value is None or other.owner.get(name) in (None, value) for name, value in self.owner.items())


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def aliases(conversation_id: str, file_names: Collection[str]) -> set[str]:
    """Return every form in which a user may give this id, or a run may store it."""
    names = unprefixed(conversation_id, file_names)
    return names | set(map(pseudonym, names))


def conversation_digests(pairs: pa.Table) -> set[str]:
    """Return a digest of each whole conversation, taken from its last pair, which contains all of it."""
    last_pairs = {pair["conversation_id"]: pair for pair in _rows(pairs.sort_by("turn"))}
    return {digest(_comparable_text(pair)) for pair in last_pairs.values()}


def exchanges_by_conversation(pairs: pa.Table) -> dict[str, Exchanges]:
    """Return the digests of each conversation's distinctive and unique exchanges, by conversation id."""
    by_conversation: dict[str, Exchanges] = defaultdict(Exchanges)
    for pair in _rows(pairs):
        messages = [*pair["context"], {"role": "assistant", "content": pair["reply"]}]
        for message, reply in pairwise(messages):
            if message["role"] == "user":
                key, words = _exchange_digest(message["content"], reply["content"])
                if words >= _DISTINCTIVE_WORDS:
                    by_conversation[pair["conversation_id"]].distinctive.add(key)
                if words >= _UNIQUE_WORDS:
                    by_conversation[pair["conversation_id"]].unique.add(key)
    return by_conversation


def copies_among(removed: Iterable[Exchanges], others: dict[str, Exchanges]) -> set[str]:
    """Return the ids in `others` that contain all of a removed conversation, or one of its unique exchanges."""
    holders = defaultdict(set)
    for name, exchanges in others.items():
        for key in exchanges.distinctive:
            holders[key].add(name)
    copies: set[str] = set()
    for exchanges in removed:
        groups = [holders[key] for key in exchanges.unique]
        if exchanges.distinctive:
            groups.append(set.intersection(*(holders[key] for key in exchanges.distinctive)))
        few = (name for group in groups if len(group) <= _MAX_COPIES for name in group)
        copies.update(name for name in few if exchanges.may_share_owner(others[name]))
    return copies


def filter_marks(where: Where) -> set[str]:
    """Return what a manifest keeps of a filter: its columns' names, and a digest of each combination of values."""
    columns, values = zip(*sorted(where, key=lambda condition: condition[0]), strict=True)
    if math.prod(map(len, values)) > _MAX_COMBINATIONS:
        raise InputError(f"where: more than {_MAX_COMBINATIONS:,} combinations of values; remove fewer at a time")
    return {_mark(columns, combination) for combination in product(*values)}


def filtered_columns(manifest: Manifest) -> set[tuple[str, ...]]:
    """Return the columns of each filter that conversations were removed by."""
    return {tuple(mark.rpartition(":")[0].split(",")) for mark in manifest.removed_digests if ":" in mark}


def meeting(pairs: pa.Table, marks: set[str], columns: Sequence[str]) -> set[str]:
    """Return the conversations that a filter on these columns removes. One with several values may meet it by any."""
    names = {folded(name): name for name in pairs.column_names}
    if not names.keys() >= set(columns):
        return set()
    wanted = ["conversation_id", *(names[column] for column in columns)]
    rows = pairs.select(wanted).group_by(wanted).aggregate([]).to_pylist()
    return {
        row["conversation_id"]
        for row in rows
        for combination in product(*(each_value(row[name]) for name in wanted[1:]))
        if _mark(columns, combination) in marks
    }


def removed_among(pairs: pa.Table, manifest: Manifest, file_names: Collection[str]) -> set[str]:
    """Return the ids of the conversations among these unredacted pairs that were removed and must stay out."""
    if not (digests := set(manifest.removed_digests)):
        return set()
    ends = pairs.group_by("conversation_id").aggregate([("turn", "max")]).to_pydict()
    last_turns = dict(zip(ends["conversation_id"], ends["turn_max"], strict=True))
    removed_ids = digests.union(map(digest, manifest.removed))
    names = {
        name
        for name in last_turns
        if not removed_ids.isdisjoint(map(digest, aliases(name, file_names) | {stored_id(name)}))
    }
    names.update(*(meeting(pairs, digests, columns) for columns in filtered_columns(manifest)))
    # The digests are of stored text, which may or may not have been redacted.
    for form in (pairs, redact_pairs(pairs)):
        names.update(
            name for name, exchanges in exchanges_by_conversation(form).items() if exchanges.distinctive & digests
        )
        for pair in _rows(form):
            text = _comparable_text(pair)
            name = pair["conversation_id"]
            is_identifying = pair["turn"] == last_turns[name] or len(text) > _DISTINCTIVE_START_CHARACTERS
            if is_identifying and digest(text) in digests:
                names.add(name)
    return names


def _mark(columns: Sequence[str], values: Sequence[str]) -> str:
    return f"{','.join(columns)}:{digest(json.dumps(values))}"


def _rows(pairs: pa.Table) -> Iterator[Pair]:
    for batch in pairs.select(PAIR.names).to_batches(4096):
        yield from batch.to_pylist()


def _comparable_text(pair: Pair) -> str:
    return "\0".join(map(comparable, [*(message["content"] for message in pair["context"]), pair["reply"]]))


@lru_cache(maxsize=4096)
def _exchange_digest(message: str, reply: str) -> tuple[str, int]:
    """Return an exchange's digest, which ignores case and punctuation, and the number of words in its message."""
    message_words, reply_words = (re.findall(r"\w+", comparable(text).casefold()) for text in (message, reply))
    is_unspaced = not message.isascii() and " " not in message  # as Chinese and Japanese are written
    word_count = len(message) // 2 if is_unspaced else len(message_words)
    return digest(" ".join(["exchange", *message_words, "\0", *reply_words])), word_count
