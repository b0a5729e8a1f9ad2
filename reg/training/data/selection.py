"""Selects whole conversations at random, a group of files at a time, without ever listing all conversations.

Each conversation has a draw, a hash of its id and the seed. A selection is then a range of draws.
"""

import hashlib
import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from reg.config.training import Data
from reg.corpus.outline import RESERVED_COLUMNS
from reg.corpus.reader import Corpus
from reg.messages import fingerprint
from reg.retrieval.removed import removed_among
from reg.run.manifest import Manifest
from reg.runtime.parts import Part, store_part
from reg.runtime.storage import Location
from reg.safety.pseudonyms import with_stored_ids
from reg.safety.redaction import redact_pairs

PART_PAIRS = 2048
ALL_DRAWS = range(2**62)
PairKey = tuple[int, str]
"""Identifies a pair by its text: the fingerprint of its context, and its reply."""


def draws_of(pairs: pa.Table, seed: int) -> list[int]:
    """Return the draw of each pair's conversation."""
    names = (f"{seed} {name}".encode() for name in pairs["conversation_id"].to_pylist())
    return [int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) >> 2 for name in names]


def pair_keys(pairs: pa.Table) -> set[PairKey]:
    """Return the context fingerprint and the reply of each pair."""
    return {(fingerprint(row["context"]), row["reply"]) for row in pairs.select(["context", "reply"]).to_pylist()}


@dataclass
class Selection:
    """The pairs selected from a group, as stored parts."""

    parts: list[Part] = field(default_factory=list)
    taggers: set[str | None] = field(default_factory=set)
    """The taggers that produced the pairs' existing tags. None stands for untagged pairs."""
    two_ids: set[str] = field(default_factory=set)
    """At most two conversation ids, which is enough to tell whether there are several conversations."""
    also_in_valid: set[PairKey] = field(default_factory=set)


class FileGroup:
    """A group of files, read and stored. It is sent between processes, so it holds no text."""

    def __init__(self, config: Data, seed: int, earlier: Sequence[Manifest], folder: Location, corpus: Corpus) -> None:
        self._seed = seed
        self._folder = folder
        self._redact = config.redact
        self._files: list[Location] = []
        self.removed = set[str]()
        digest = hashlib.sha256()
        # The user's other columns are dropped unless they are kept: nothing is learnt from them.
        known_columns = [name for name in corpus.schema.names if name in (*RESERVED_COLUMNS, *config.keep)]
        for batch in corpus.batches(PART_PAIRS):
            pairs = batch.select(known_columns)
            digest.update("".join(map(json.dumps, pairs.to_pylist())).encode())
            self.removed.update(*(removed_among(batch, manifest, corpus.terms) for manifest in earlier))
            self._files.append(store_part(pairs, folder / "unredacted").file)
        digest.update("".join(sorted(self.removed)).encode())
        self.digest = digest.hexdigest()
        self.pairs = 0

        self.lowest = Counter[int]()
        """The number of pairs at each of the lowest draws, for as many draws as any selection can need."""
        max_draws = config.valid_pairs + (config.max_pairs or 0)
        for pairs in self._tables(["conversation_id"]):
            self.pairs += len(pairs)
            self.lowest.update(draws_of(pairs, seed))
            if len(self.lowest) > 2 * max_draws:
                self.lowest = Counter(dict(heapq.nsmallest(max_draws, self.lowest.items())))

    def choose(self, draws: range, valid: frozenset[PairKey] = frozenset()) -> Selection:
        """Redact the conversations with these draws, and store them in full parts that are each shuffled."""
        chosen = Selection()
        random = np.random.default_rng(self._seed)
        selected = (
            pairs.filter(pa.array([draw in draws for draw in draws_of(pairs, self._seed)], "bool"))
            for pairs in self._tables()
        )
        if self._redact:
            selected = (with_stored_ids(redact_pairs(pairs)) for pairs in selected)
        for pairs in _in_full_parts(selected):
            chosen.parts.append(store_part(pairs.take(random.permutation(len(pairs))), self._folder))
            chosen.taggers.update(pairs["tagger"].to_pylist() if "tagger" in pairs.column_names else [None])
            chosen.two_ids = set(sorted(chosen.two_ids.union(pairs["conversation_id"].to_pylist()))[:2])
            chosen.also_in_valid |= pair_keys(pairs) & valid if valid else set()
        return chosen

    def delete_unredacted(self) -> None:
        for file in self._files:
            file.delete()

    def _tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield the stored tables, without the removed conversations."""
        for pairs in (file.read_table(columns=columns) for file in self._files):
            yield pairs.filter([name not in self.removed for name in pairs["conversation_id"].to_pylist()])


def lowest_draws(groups: Sequence[FileGroup], wanted: int | None, start: int = 0) -> range:
    """Return the shortest range of draws from `start` that holds `wanted` pairs, or else all draws from `start`."""
    if wanted is not None:
        pairs_by_draw = sum((group.lowest for group in groups), Counter[int]())
        for draw, pairs in sorted(pairs_by_draw.items()):
            wanted -= pairs * (draw >= start)
            if wanted <= 0:
                return range(start, draw + 1)
    return ALL_DRAWS[start:]


def _in_full_parts(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Regroup the tables into tables of `PART_PAIRS` rows. Only the last can be shorter."""
    pending = None
    for table in tables:
        pending = table if pending is None else pa.concat_tables([pending, table])
        while len(pending) >= PART_PAIRS:
            yield pending.slice(0, PART_PAIRS)
            pending = pending.slice(PART_PAIRS)
    if pending:
        yield pending
