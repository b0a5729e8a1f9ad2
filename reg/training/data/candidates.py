"""The exemplars that the teacher scores. Each shard is in a process of its own, so none holds the whole index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from reg.retrieval.index import Hit, Shard, merge
from reg.runtime.executor import Actors
from reg.safety.pseudonyms import PREFIX, stored_id


@dataclass(frozen=True)
class Candidate:
    """An exemplar with its retrieval score and its key vector in the index."""

    score: float
    exemplar: dict[str, Any]
    key: np.ndarray


class Candidates:
    """Retrieves candidates from the actors that hold the index's shards."""

    def __init__(self, actors: Actors, shards: int) -> None:
        self._actors = actors
        self._sizes = np.array(actors(_shard_size, [()] * shards))

    def proposed(self, queries: np.ndarray, count: int, conversation_ids: Sequence[str]) -> list[list[Candidate]]:
        """Return the best `count` candidates for each query, excluding the conversation that it comes from."""
        by_shard = self._actors(_search_shard, [(queries, count, conversation_ids)] * len(self._sizes))
        return merge(by_shard, len(queries), count)

    def augmented(
        self,
        proposed: list[list[Candidate]],
        queries: np.ndarray,
        conversation_ids: Sequence[str],
        count: int,
        swap_probability: float,
        random: np.random.Generator,
    ) -> list[list[Candidate]]:
        """Replace each candidate by a random one with `swap_probability`, and pad to `count` with more random ones.

        Each returned list is sorted best first.
        """
        candidates = [[candidate for candidate in found if random.random() >= swap_probability] for found in proposed]
        while gaps := [n for n, found in enumerate(candidates) for _ in range(count - len(found))]:
            for n, drawn in zip(gaps, self._draw_random(len(gaps), random), strict=True):
                name = drawn.exemplar["conversation_id"]
                if conversation_ids[n] != (stored_id(name) if PREFIX in conversation_ids[n] else name):
                    candidates[n].append(replace(drawn, score=float(drawn.key @ queries[n])))
        return [sorted(found, key=lambda candidate: -candidate.score) for found in candidates]

    def _draw_random(self, count: int, random: np.random.Generator) -> list[Candidate]:
        """Draw `count` candidates uniformly from the whole index."""
        shard_numbers = random.choice(len(self._sizes), count, p=self._sizes / self._sizes.sum())
        rows = random.integers(self._sizes[shard_numbers])
        arguments = [(rows[shard_numbers == n].tolist(),) for n in range(len(self._sizes))]
        by_shard = list(map(iter, self._actors(_candidates_at, arguments)))
        return [next(by_shard[number]) for number in shard_numbers]


def _shard_size(shard: Shard) -> int:
    return len(shard.conversations)


def _search_shard(
    shard: Shard, queries: np.ndarray, count: int, conversation_ids: Sequence[str]
) -> list[list[Candidate]]:
    own = [{name, shard.given_ids.get(name, name) if PREFIX in name else name} for name in conversation_ids]
    return [list(map(_candidate, hits)) for hits in shard.search(queries, count, own)]


def _candidates_at(shard: Shard, rows: list[int]) -> list[Candidate]:
    return [_candidate(Hit(0, shard, row)) for row in rows]


def _candidate(hit: Hit) -> Candidate:
    return Candidate(hit.score, hit.exemplar(), hit.key())
