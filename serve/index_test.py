"""Millions of exemplars in four compressed shards, beside exact search over the same keys.

The keys are grown from a run's real ones. Each is a real key's topic and feeling, moved a random part of the way to
one of its 20 nearest neighbours in topic, plus noise, with the levels of one of the two. Queries are real: a corpus's
contexts through the run's encoder and planner.
"""

import argparse
import time

import faiss
import numpy as np
import pyarrow as pa
from tabulate import tabulate

import reg
from reg.attributes.levels import UNSET
from reg.reply.pipeline import ReplyPipeline
from reg.retrieval import scoring
from reg.retrieval.filters import Where, parse_where
from reg.retrieval.index import Index, Shard
from reg.retrieval.vectors import all_of, to_bytes
from reg.run.run import Run

SHARDS, K, NEIGHBOURS = 4, 10, 20
NOISE = 0.35
"""The length of the noise, beside a topic vector's 1."""


def grown(real: np.ndarray, neighbours: np.ndarray, width: int, count: int, random: np.random.Generator) -> np.ndarray:
    first = random.integers(len(real), size=count)
    second = neighbours[first, random.integers(1, NEIGHBOURS + 1, size=count)]
    share = random.random((count, 1), dtype=np.float32)
    keys = real[first] + share * (real[second] - real[first])
    # Differences of real vectors, so that the noise has their covariance.
    noise = real[random.integers(len(real), size=count), :width] - real[random.integers(len(real), size=count), :width]
    keys[:, :width] += NOISE * noise / np.linalg.norm(noise, axis=1, keepdims=True).clip(1e-6)
    keys[:, :width] /= np.linalg.norm(keys[:, :width], axis=1, keepdims=True)
    keys[:, width : width + 12] = real[np.where(random.random(count) < 0.5, first, second), width : width + 12]
    return keys


def searched(index: Index, queries: np.ndarray, batch: int, where: Where) -> tuple[list[set], list[float]]:
    """Return each query's results, and each batch's seconds."""
    found, seconds = [], []
    for start in range(0, len(queries), batch):
        some, started = queries[start : start + batch], time.perf_counter()
        found += index.search(some, K, [()] * len(some), where)
        seconds.append(time.perf_counter() - started)
    return [{(index.shards.index(hit.shard), hit.row) for hit in hits} for hits in found], seconds


def latency(seconds: list[float]) -> dict[str, float]:
    return {f"ms, p{rank}": 1000 * np.percentile(seconds, rank) for rank in (50, 99)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("corpus", nargs="?", default="empatheticdialogues:test")
    parser.add_argument("--size", type=int, default=3_000_000)
    args = parser.parse_args()
    pipeline, random = ReplyPipeline(Run.open(args.run)), np.random.default_rng(0)
    config, dialogues = pipeline.run.config.retriever, reg.read(args.corpus)["context"].to_pylist()[::10][:512]
    vectors = pipeline.drafter.encoder.embed(dialogues)
    asked = np.full((len(dialogues), 4), UNSET)
    asked[np.arange(len(asked)), random.integers(4, size=len(asked))] = random.integers(3, size=len(asked))
    queries = {
        label: scoring.queries(
            pipeline.drafter.encoder,
            vectors,
            pipeline.drafter.planner.plan(dialogues, vectors, own),
            config,
            strict=True,
        )
        for label, own in (("planned", None), ("one level requested", asked))
    }

    real, width = np.vstack([all_of(s.keys) for s in pipeline.index.shards]), vectors.shape[1]
    topics = np.ascontiguousarray(real[:, :width])
    neighbours = faiss.knn(topics, topics, NEIGHBOURS + 1, faiss.METRIC_INNER_PRODUCT)[1]
    tenants = pa.array(random.integers(100, size=args.size // SHARDS)).cast(pa.string())
    table = pa.table({"conversation_id": ["c"] * len(tenants), "tenant": tenants})
    exact, compressed = Index([]), Index([])
    for _ in range(SHARDS):
        keys = grown(real, neighbours, width, len(table), random)
        exact.shards.append(Shard.build(table, keys))
        compressed.shards.append(Shard.build(table, keys, config))

    cases = {
        "exact": (exact, queries["planned"], ()),
        "compressed": (compressed, queries["planned"], ()),
        "with a level requested": (compressed, queries["one level requested"], ()),
        "filtered to 1%": (compressed, queries["planned"], parse_where({"tenant": 7})),
        "filtered to 10%": (compressed, queries["planned"], parse_where({"tenant": list(range(10))})),
    }
    rows = []
    for name, (index, own, where) in cases.items():
        first = searched(index, own[:1], 1, where)[1]
        found, seconds = searched(index, own, 32, where)
        truths = found if index is exact else searched(exact, own, len(own), where)[0]
        rows.append(
            {"": name, "GB": sum(len(to_bytes(shard.keys)) for shard in index.shards) / 1e9}
            | {f"recall@{K}": np.mean([len(a & b) / K for a, b in zip(found, truths, strict=True)])}
            | latency(searched(index, own[: 20 if index is exact else None], 1, where)[1])
            | {"queries/s, 32 at a time": len(own) / sum(seconds), "first query, s": first[0]}
        )
    seconds = []
    for query in queries["planned"]:
        started = time.perf_counter()
        for shard in compressed.shards:
            shard.keys.search(query[None], K)
        seconds.append(time.perf_counter() - started)
    print(tabulate([*rows, {"": "bare FAISS, compressed"} | latency(seconds)], "keys", floatfmt=".3f"))


if __name__ == "__main__":
    main()
