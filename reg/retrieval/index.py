"""The index of exemplars: shards, split by conversation, and the merge of their results."""

import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from reg.attributes.levels import ATTRIBUTES
from reg.config.emotions import DIMENSIONS
from reg.config.training import Retriever
from reg.corpus.pairs import Pair
from reg.messages import Dialogue
from reg.retrieval import vectors
from reg.retrieval.comparable import comparable
from reg.retrieval.filters import Where, matching_rows
from reg.run.layout import EXEMPLARS, KEYS
from reg.run.run import Run
from reg.runtime.storage import Location
from reg.safety.pseudonyms import shown_id, stored_id
from reg.safety.redaction import redact_all, redact_dialogue, redact_pair

SHOWN = ("conversation_id", "turn", "context", "reply", *ATTRIBUTES)
CITED = ("conversation_id", "turn", "score", *ATTRIBUTES)
"""The fields that cite an exemplar without showing its text."""
_UNSHOWN = ("emotion", "topic", *DIMENSIONS)
_CACHED_FILTERS = 256
Excluded = Collection[str]
"""Ids of conversations that a search must leave out."""


def kept_among(columns: Iterable[str]) -> list[str]:
    """Return those of a shard's columns that are the user's own."""
    return [name for name in columns if name not in (*SHOWN, *_UNSHOWN)]


def kept_columns(run: Run) -> list[str]:
    return kept_among(dict.fromkeys(name for file in run.exemplar_files for name in file.read_schema().names))


def shard_of(conversation_id: str, shards: int) -> int:
    """Return the number of the shard that holds a conversation."""
    return zlib.crc32(conversation_id.encode()) % shards


def to_column(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def to_matrix(column: pa.ChunkedArray) -> np.ndarray:
    values = column.combine_chunks().flatten().to_numpy()
    return np.array(values, dtype=np.float32).reshape(-1, column.type.list_size)


@dataclass(frozen=True)
class Hit:
    """A search result that refers to a row of a shard in this process."""

    score: float
    shard: "Shard"
    row: int

    def exemplar(self) -> dict[str, Any]:
        return dict(self.shard.exemplars.slice(self.row, 1).to_pylist()[0], score=round(self.score, 4))

    def key(self) -> np.ndarray:
        return np.asarray(self.shard.keys.reconstruct_batch([self.row])[0])


class Found(NamedTuple):
    """A search result that carries its exemplar, so that it can be sent to another process."""

    score: float
    exemplar: dict[str, Any]


class Finder(Protocol):
    """An index that can be searched, whether its shards are local or remote."""

    def find(
        self, queries: np.ndarray, k: int, exclude: Sequence[Excluded], filters: Sequence[Where] = ()
    ) -> tuple[list[list[Found]], bool]:
        """Return each query's best `k` exemplars that meet its filter, and whether a part of the index was missing."""


class Shard:
    """A part of the index: a table of exemplars, and one key for each row."""

    def __init__(self, exemplars: pa.Table, keys: vectors.Keys) -> None:
        self.exemplars = exemplars
        self.keys = keys
        self.conversations: list[str] = exemplars["conversation_id"].to_pylist()
        self.sizes = Counter(self.conversations)

    @cached_property
    def given_ids(self) -> dict[str, str]:
        """Maps the pseudonym of each personal id that an older run stored as it was given, to that id."""
        return {stored: name for name in self.sizes if (stored := stored_id(name)) != name}

    @classmethod
    def build(cls, exemplars: pa.Table, keys: np.ndarray, config: Retriever | None = None) -> Self:
        """Build a shard. Its search is exact, unless the number of keys exceeds `config.exact_up_to`."""
        return cls(exemplars, vectors.build(keys, config))

    def save(self, folder: Location) -> None:
        (folder / EXEMPLARS).write_table(self.exemplars)
        (folder / KEYS).write_bytes(vectors.to_bytes(self.keys))

    @classmethod
    def load(cls, folder: Location, whole: bool = False) -> Self:
        """Load the columns that a search shows or, if `whole`, all of them."""
        columns = [name for name in (folder / EXEMPLARS).read_schema().names if whole or name not in _UNSHOWN]
        keys = vectors.from_bytes((folder / KEYS).read_bytes())
        return cls((folder / EXEMPLARS).read_table(columns=columns), keys)

    @cached_property
    def _search_all(self) -> vectors.Search:
        return vectors.searcher(self.keys)

    @cached_property
    def _search_some(self) -> Callable[[Where], vectors.Search]:
        return lru_cache(_CACHED_FILTERS)(partial(_filtered_search, self.exemplars, self.keys))

    def search(self, queries: np.ndarray, k: int, exclude: Sequence[Excluded], where: Where = ()) -> list[list[Hit]]:
        """Return each query's best `k` exemplars that meet the filter, outside the conversations that it excludes."""
        most_excluded = max(sum(self.sizes[name] for name in excluded) for excluded in exclude)
        depth = min(k + most_excluded, len(self.conversations))
        if not depth:
            return [[] for _ in queries]
        all_scores, all_rows = (self._search_some(where) if where else self._search_all)(queries, depth)
        results = []
        for scores, rows, excluded in zip(all_scores, all_rows, exclude, strict=True):
            hits = [
                Hit(float(score), self, int(row))
                for score, row in zip(scores, rows, strict=True)
                if row >= 0 and self.conversations[row] not in excluded
            ]
            results.append(hits[:k])
        return results


def _filtered_search(exemplars: pa.Table, keys: vectors.Keys, where: Where) -> vectors.Search:
    return vectors.searcher(keys, matching_rows(exemplars, where))


class _HasScore(Protocol):
    @property
    def score(self) -> float: ...


Scored = TypeVar("Scored", bound=_HasScore)


def merge(by_shard: Sequence[list[list[Scored]]], queries: int, k: int) -> list[list[Scored]]:
    """Merge the shards' results, and return the best `k` for each query."""
    return [
        heapq.nlargest(k, (hit for found in by_shard for hit in found[query]), key=lambda hit: hit.score)
        for query in range(queries)
    ]


class Index:
    """All the shards of a run's index, in this process."""

    def __init__(self, shards: Iterable[Shard]) -> None:
        self.shards = list(shards)

    @classmethod
    def load(cls, run: Run) -> tuple[Run, Self]:
        """Return the up-to-date run and its index. Retry if `reg index` replaces a shard while it is being read."""
        while True:
            try:
                return run, cls(map(Shard.load, run.shards))
            except FileNotFoundError:
                if (newer := Run.open(run.folder)).shards == run.shards:
                    raise
                run = newer

    @property
    def kept_columns(self) -> list[str]:
        return kept_among(dict.fromkeys(name for shard in self.shards for name in shard.exemplars.column_names))

    def search(self, queries: np.ndarray, k: int, exclude: Sequence[Excluded], where: Where = ()) -> list[list[Hit]]:
        return merge([shard.search(queries, k, exclude, where) for shard in self.shards], len(queries), k)

    def find(
        self, queries: np.ndarray, k: int, exclude: Sequence[Excluded], filters: Sequence[Where] = ()
    ) -> tuple[list[list[Found]], bool]:
        rows_by_filter = defaultdict(list)
        for row, where in enumerate(filters or [()] * len(queries)):
            rows_by_filter[where].append(row)
        hits: dict[int, list[Hit]] = {}
        for where, rows in rows_by_filter.items():
            hits |= zip(rows, self.search(queries[rows], k, [exclude[row] for row in rows], where), strict=True)
        return [[Found(hit.score, hit.exemplar()) for hit in hits[row]] for row in range(len(queries))], False

    def conversations_to_exclude(self, pair: Pair) -> Excluded:
        """Return the ids to exclude when searching for this pair.

        That is its conversation or, since an id can change with its file, the conversations with the same context.
        """
        for name in (pair["conversation_id"], stored_id(pair["conversation_id"])):
            if any(name in shard.sizes for shard in self.shards):
                return {name}
        forms = (pair["context"], redact_dialogue(pair["context"]))
        same_context = {name for context in forms for name in self._by_context.get(_context_key(context), ())}
        # A context that every conversation shares, such as a fixed greeting, identifies none of them.
        return same_context if len(same_context) < sum(len(shard.sizes) for shard in self.shards) else ()

    @cached_property
    def _by_context(self) -> dict[int, set[str]]:
        """Return the conversation ids for each context hash."""
        ids_by_context = defaultdict(set)
        for shard in self.shards:
            for context, name in zip(shard.exemplars["context"].to_pylist(), shard.conversations, strict=True):
                ids_by_context[_context_key(context)].add(name)
        return ids_by_context

    def draw(self, random: np.random.Generator, exclude: Excluded) -> tuple[Shard, int]:
        """Return the shard and row of a uniformly random exemplar outside `exclude`. At least one must exist."""
        sizes = np.array([len(shard.conversations) for shard in self.shards])
        while True:
            shard = self.shards[random.choice(len(sizes), p=sizes / sizes.sum())]
            row = int(random.integers(len(shard.conversations)))
            if shard.conversations[row] not in exclude:
                return shard, row


def _context_key(context: Dialogue) -> int:
    return hash(tuple(comparable(message["content"]) for message in context))


def shown_exemplars(run: Run, exemplars: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the exemplars as a writer or a caller may see them. An older run's text is redacted here, on use."""
    shown: list[dict[str, Any]] = [
        exemplar | {"conversation_id": shown_id(run, exemplar["conversation_id"])} for exemplar in exemplars
    ]
    if not run.needs_redaction:
        return shown
    contexts = (message["content"] for exemplar in shown for message in exemplar["context"])
    redacted = redact_all([*contexts, *(exemplar["reply"] for exemplar in shown)])
    return [exemplar | redact_pair(exemplar["context"], exemplar["reply"], redacted) for exemplar in shown]
