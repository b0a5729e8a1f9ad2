"""Index refresh: embed every pair with the current encoder, fit the planner on the vectors, and build the shards."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from reg.attributes.levels import ATTRIBUTES, to_codes
from reg.config.schema import Config
from reg.config.training import Retriever
from reg.retrieval import scoring
from reg.retrieval.calibration import plan_scale
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Shard, shard_of, to_column, to_matrix
from reg.retrieval.planner import Planner
from reg.run.layout import KEYS, Layout, shard_folder
from reg.runtime.executor import Executor
from reg.runtime.parts import part
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.runtime.workers import WorkerPool
from reg.training.data.stream import STRIP_PAIRS

PLANNER_PAIRS = 100_000


def refresh(
    config: Config,
    source: Location,
    snapshot: Location,
    sizes: list[int],
    executor: Executor,
    allocate: Callable[[], WorkerPool],
) -> None:
    """Add `pairs`, `planner` and `index` to a snapshot folder that holds a `retriever`.

    `sizes` has the number of pairs in each part of `source`. The last part is for validation, and is not indexed.
    """
    pool = allocate()
    train_parts = embed(config, source, snapshot, sizes, executor, pool)[:-1]
    pair_count = sum(sizes[:-1])
    pool = replace(pool, gpus=0)
    if not (Layout(snapshot).planner / "weights.safetensors").exists():
        say("Fitting the planner")
        sample = train_parts[:: math.ceil(pair_count / PLANNER_PAIRS)]
        executor.call(partial(_fit_planner, sample, config, Layout(snapshot).planner), pool)

    shard_count = config.retriever.shards
    shards = [_shard_folder(snapshot, number) / KEYS for number in range(shard_count)]
    shard_sizes = [len(range(number, pair_count, shard_count)) for number in range(shard_count)]
    make_builder = partial(_ShardBuilder, snapshot, train_parts, config.retriever, config.data.keep)
    executor.map_parts("Indexing", make_builder, shards, shard_sizes, pool)


def embed(
    config: Config, source: Location, snapshot: Location, sizes: list[int], executor: Executor, pool: WorkerPool
) -> list[Location]:
    """Copy the parts of `source` into the snapshot with their contexts' vectors, and return the new files."""
    parts = [part(snapshot / "pairs", number) for number in range(len(sizes))]
    executor.map_parts("Embedding", partial(_Embedder, config, source, snapshot, pool.device), parts, sizes, pool)
    return parts


def _fit_planner(parts: list[Location], config: Config, out: Location) -> None:
    sample = pa.concat_tables(file.read_table().drop_columns("topic") for file in parts)
    emotions = sample["emotion"].to_pylist() if "emotion" in sample.column_names else [None] * len(sample)
    levels = to_codes(sample.select(list(ATTRIBUTES)).to_pylist())
    contexts, vectors = sample["context"].to_pylist(), to_matrix(sample["vector"])
    planner = Planner.fit(contexts, vectors, levels, emotions, config.seed)
    plan = planner.plan(contexts, vectors)
    keys, preferences = scoring.keys(vectors, levels, plan.user_emotions), scoring.preferences(plan, config.retriever)
    planner.scale.fill_(
        plan_scale(keys, preferences, sample["reply"].to_pylist(), sample["conversation_id"].to_pylist())
    )
    planner.save(out)


def _shard_folder(snapshot: Location, number: int) -> Location:
    return shard_folder(Layout(snapshot).index, number)


class _Embedder:
    """Embeds the contexts of one part on each call."""

    def __init__(self, config: Config, source: Location, snapshot: Location, device: str) -> None:
        self._source = source
        self._target = snapshot / "pairs"
        self._precision = config.precision
        self._encoder = Encoder.load(Layout(snapshot).retriever).to(device)

    def __call__(self, number: int) -> None:
        pairs = part(self._source, number).read_table()
        vectors = to_column(self._encoder.embed(pairs["context"].to_pylist(), self._precision))
        # The first refresh uses the untrained encoder. Its vectors stay with each pair, as `topic`.
        pairs = pairs.drop_columns("vector") if "topic" in pairs.column_names else pairs.append_column("topic", vectors)
        part(self._target, number).write_table(pairs.append_column("vector", vectors), row_group_size=STRIP_PAIRS)


class _ShardBuilder:
    """Builds and saves one index shard on each call."""

    def __init__(self, snapshot: Location, parts: list[Location], config: Retriever, kept: list[str]) -> None:
        self._kept = kept
        self._snapshot = snapshot
        self._parts = parts
        self._config = config
        self._planner = Planner.load(Layout(snapshot).planner)

    def __call__(self, number: int) -> None:
        indexed_parts = []
        for file in self._parts:
            pairs = file.read_table()
            shard_numbers = [shard_of(name, self._config.shards) for name in pairs["conversation_id"].to_pylist()]
            indexed_parts.append(
                scoring.indexed(pairs.filter(np.equal(shard_numbers, number)), self._planner, self._kept)
            )
        tables, keys = zip(*indexed_parts, strict=True)
        Shard.build(pa.concat_tables(tables), np.vstack(keys), self._config).save(_shard_folder(self._snapshot, number))
