"""A shard's keys: a plain matrix while they are few, and compressed by FAISS beyond that.

FAISS is imported only for a compressed shard. On macOS it brings a second OpenMP runtime, which can crash torch's, so
no shard is compressed there.
"""

import struct
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from reg.config.training import Retriever
from reg.errors import InputError

Search = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
"""Gives the best scores [queries, k] and their rows. Where there are fewer than `k`, it gives fewer or the row -1."""

# An exact shard is stored as FAISS stores an IndexFlatIP: this tag, the width, the rows, two unused numbers, that it is
# trained, its metric and the count of floats, and then the floats.
_FLAT = b"IxFI"
_FLAT_HEADER = struct.Struct("<4siqqq?iQ")
_UNUSED = 2**20
_SCORES_AT_ONCE = 2**22


class Keys(Protocol):
    """The part of a FAISS index that both kinds have."""

    @property
    def d(self) -> int: ...

    @property
    def ntotal(self) -> int: ...

    def reconstruct_batch(self, rows: Any, /) -> np.ndarray: ...


class ExactKeys:
    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = np.ascontiguousarray(matrix, dtype=np.float32)
        self.ntotal, self.d = matrix.shape

    def reconstruct_batch(self, rows: Any) -> np.ndarray:
        return np.asarray(self.matrix[rows])

    def search(self, queries: np.ndarray, k: int, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Compare the queries with every key, or with those of `rows`. Of equal scores, the earlier row is first."""
        rows = np.arange(self.ntotal) if rows is None else rows
        k = min(k, len(rows))
        scores, found = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
        step = max(_SCORES_AT_ONCE // max(self.ntotal, 1), 1)
        for start in range(0, len(queries) if k else 0, step):
            for number, row_scores in enumerate(queries[start : start + step] @ self.matrix.T, start):
                wanted = row_scores[rows]
                near = np.flatnonzero(wanted >= np.partition(wanted, -k)[-k])
                best = near[np.argsort(-wanted[near], kind="stable")[:k]]
                scores[number], found[number] = wanted[best], rows[best]
        return scores, found


def build(keys: np.ndarray, config: Retriever | None = None, earlier: Keys | None = None) -> Keys:
    """Index the keys. `earlier` is the index that this one replaces."""
    if config is None or len(keys) <= config.exact_up_to or sys.platform == "darwin":
        return ExactKeys(keys)
    index: Keys = _compressed().build(keys, config.probes, None if isinstance(earlier, ExactKeys) else earlier)
    return index


def all_of(keys: Keys) -> np.ndarray:
    return keys.reconstruct_batch(np.arange(keys.ntotal))


def searcher(keys: Keys, rows: np.ndarray | None = None) -> Search:
    """Return a function that searches all the keys, or only those of `rows`."""
    if isinstance(keys, ExactKeys):
        return partial(keys.search, rows=rows)
    search: Search = (_compressed().for_search(keys) if rows is None else _compressed().Subset(keys, rows)).search
    return search


def to_bytes(keys: Keys) -> bytes:
    if not isinstance(keys, ExactKeys):
        return bytes(_compressed().to_bytes(keys))
    header = _FLAT_HEADER.pack(_FLAT, keys.d, keys.ntotal, _UNUSED, _UNUSED, True, 0, keys.matrix.size)
    return header + keys.matrix.tobytes()


def from_bytes(data: bytes) -> Keys:
    if not data.startswith(_FLAT):
        index: Keys = _compressed().from_bytes(data)
        return index
    _, width, rows, *_ = _FLAT_HEADER.unpack_from(data)
    # The copy aligns the floats, without which numpy multiplies them slowly.
    return ExactKeys(np.frombuffer(data, "<f4", offset=_FLAT_HEADER.size).reshape(rows, width).copy())


def _compressed() -> ModuleType:
    try:
        from reg.retrieval import compressed
    except ModuleNotFoundError:
        raise InputError("a compressed index needs FAISS; run: pip install faiss-cpu") from None
    return compressed
