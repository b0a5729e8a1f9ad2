"""Index refresh: embed every pair with the encoder as it stands, fit the planner on that, and build the shards."""

from functools import partial

import numpy as np
import pyarrow as pa

from reg.attributes.levels import ATTRIBUTES, to_codes
from reg.attributes.planner import Planner
from reg.cluster import Crew
from reg.config import Config
from reg.parts import PART_PAIRS, part, run_pass
from reg.progress import say
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import SHOWN, Shard, shard_of, to_column, to_matrix
from reg.storage import Location

PLANNER_PAIRS = 100_000


def refresh(config: Config, source: Location, snapshot: Location, sizes: list[int], crew: Crew) -> None:
    """Add `pairs`, `planner` and `index` to a snapshot that holds a `retriever`. The last part is for validation."""
    parts = [part(snapshot / "pairs", number) for number in range(len(sizes))]
    run_pass("Embedding", partial(_Embedder, config, source, snapshot), parts, sizes, crew)

    train = parts[:-1]
    if not (snapshot / "planner" / "weights.safetensors").exists():
        say("Fitting the planner")
        sample = pa.concat_tables(file.read_table() for file in train[: PLANNER_PAIRS // PART_PAIRS])
        emotions = sample["emotion"].to_pylist() if "emotion" in sample.column_names else [None] * len(sample)
        contexts, vectors = sample["context"].to_pylist(), to_matrix(sample["vector"])
        Planner.fit(contexts, vectors, _levels(sample), emotions, config.seed).save(snapshot / "planner")

    count = config.retriever.shards
    shards = [_shard_folder(snapshot, number) / "keys.faiss" for number in range(count)]
    shares = [len(rows) for rows in np.array_split(np.empty(sum(sizes[:-1])), count)]
    run_pass("Indexing", partial(_ShardBuilder, snapshot, train, count), shards, shares, crew)


def _shard_folder(snapshot: Location, number: int) -> Location:
    return snapshot / "index" / f"shard-{number:04}"


def _levels(pairs: pa.Table) -> np.ndarray:
    return to_codes(pairs.select(list(ATTRIBUTES)).to_pylist())


class _Embedder:
    def __init__(self, config: Config, source: Location, snapshot: Location) -> None:
        self._source, self._target, self._precision = source, snapshot / "pairs", config.precision
        self._encoder = Encoder.load(snapshot / "retriever").to(config.torch_device)

    def __call__(self, number: int) -> None:
        pairs = part(self._source, number).read_table()
        vectors = to_column(self._encoder.embed(pairs["context"].to_pylist(), self._precision))
        # The first refresh uses the untrained encoder. Its vectors stay with each pair, as `topic`.
        pairs = pairs.drop_columns("vector") if "topic" in pairs.column_names else pairs.append_column("topic", vectors)
        part(self._target, number).write_table(pairs.append_column("vector", vectors))


class _ShardBuilder:
    def __init__(self, snapshot: Location, parts: list[Location], shards: int) -> None:
        self._snapshot, self._parts, self._shards = snapshot, parts, shards
        self._planner = Planner.load(snapshot / "planner")

    def __call__(self, number: int) -> None:
        tables, keys = [], []
        for file in self._parts:
            pairs = file.read_table()
            pairs = pairs.filter(
                [shard_of(name, self._shards) == number for name in pairs["conversation_id"].to_pylist()]
            )
            vectors = to_matrix(pairs["vector"])
            keys.append(
                scoring.keys(vectors, _levels(pairs), self._planner.plan(pairs["context"].to_pylist(), vectors).feeling)
            )
            tables.append(pairs.select([name for name in (*SHOWN, "emotion", "topic") if name in pairs.column_names]))
        Shard.build(pa.concat_tables(tables), np.vstack(keys)).save(_shard_folder(self._snapshot, number))
