"""A large shard's keys, in a clustered, 8-bit FAISS index."""

import math
import sys
from typing import Any

import faiss
import numpy as np

_TRAINING_KEYS_PER_LIST = 40
_COPIED_ROWS = 10_000
_COPIED_SHARE = 0.03
_LANES = 16
"""FAISS compares 8-bit keys with vector instructions, several times faster, only if this divides their width."""

if sys.platform == "darwin":
    faiss.omp_set_num_threads(1)  # so that its own OpenMP runtime starts no threads beside torch's


def build(keys: np.ndarray, probes: int, earlier: faiss.Index | None) -> faiss.Index:
    """Build an index of the keys.

    The clusters of `earlier` are reused where possible, so that editing a large shard trains nothing and quantises
    no key twice.
    """
    if earlier is not None and _clusters(earlier).nlist * 2 > _list_count(len(keys)):
        index = faiss.clone_index(earlier)
        index.reset()
    else:
        index = _train_index(keys, probes)
    index.add(keys)
    return index


def to_bytes(index: faiss.Index) -> bytes:
    return faiss.serialize_index(index).tobytes()


def from_bytes(data: bytes) -> faiss.Index:
    return faiss.deserialize_index(np.frombuffer(data, dtype=np.uint8))


def for_search(index: faiss.Index) -> faiss.Index:
    """Return a GPU copy of the index if FAISS has a GPU, and otherwise the index itself."""
    return faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), 0, index) if faiss.get_num_gpus() else index


class Subset:
    """Searches only some rows of an index.

    A few rows are scattered over all its clusters, so they are copied out and all compared.
    Many are searched in place, in more clusters than usual.
    """

    def __init__(self, index: Any, rows: np.ndarray) -> None:
        self._owner = index  # the clusters live only as long as it does
        self._index = index = _clusters(index)
        self._rows = rows
        self._copy: Any = None
        if len(rows) <= max(_COPIED_ROWS, _COPIED_SHARE * index.ntotal):
            self._copy = faiss.IndexScalarQuantizer(index.d, index.sq.qtype, faiss.METRIC_INNER_PRODUCT)
            self._copy.sq, self._copy.is_trained = index.sq, True
            self._copy.add(index.reconstruct_batch(rows))
            return
        is_wanted = np.zeros(index.ntotal, dtype=bool)
        is_wanted[rows] = True
        self._bits = np.packbits(is_wanted, bitorder="little")  # the selector holds only a pointer to it
        self._selector = faiss.IDSelectorBitmap(len(self._bits), faiss.swig_ptr(self._bits))
        self._probes = min(math.ceil(index.nprobe * index.ntotal / len(rows)), index.nlist)

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return scores and rows as FAISS does, with the row -1 where there are fewer than `k`."""
        queries = _padded(queries, self._index.d)
        if self._copy is not None:
            scores, found = self._copy.search(queries, k)
            return scores, np.append(self._rows, -1)[found]
        scores, found = self._search_in_place(queries, k, self._probes)
        if (found < 0).any():  # the rows lie in other clusters
            return self._search_in_place(queries, k, self._index.nlist)
        return scores, found

    def _search_in_place(self, queries: np.ndarray, k: int, probes: int) -> Any:
        parameters: Any = faiss.SearchParametersIVF()
        parameters.sel, parameters.nprobe = self._selector, probes
        return self._index.search(queries, k, params=parameters)


def _clusters(index: faiss.Index) -> Any:
    """Return the clustered index that this one is or wraps."""
    return faiss.downcast_index(faiss.extract_index_ivf(index))


def _padded(matrix: np.ndarray, width: int) -> np.ndarray:
    return np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])))


def _list_count(key_count: int) -> int:
    """Return the number of inverted lists (clusters) to use for this many keys."""
    return max(min(4 * math.isqrt(key_count), key_count // _TRAINING_KEYS_PER_LIST), 1)


def _train_index(keys: np.ndarray, probes: int) -> faiss.Index:
    """Return an empty clustered, 8-bit index that is trained on the keys."""
    width = math.ceil(keys.shape[1] / _LANES) * _LANES
    lists = _list_count(len(keys))
    # Quantising the keys themselves, not their residuals, gives equal levels equal scores.
    # That matters because a requested level has a weight of ten, which would magnify any rounding error.
    index = faiss.IndexIVFScalarQuantizer(
        faiss.IndexFlatIP(width), width, lists, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT, False
    )
    index.cp.max_points_per_centroid = _TRAINING_KEYS_PER_LIST
    index.nprobe = min(probes, lists)
    index.make_direct_map()
    remap = faiss.RemapDimensionsTransform(keys.shape[1], width, False)  # type: ignore[arg-type]
    padding = faiss.IndexPreTransform(remap, index)
    padding.train(keys)
    return padding
