"""`reg index`: adds and removes conversations. New shards are written, then one write of the manifest adopts them."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reg.corpus.options import Options
from reg.corpus.outline import OWN_COLUMNS
from reg.corpus.reader import open_corpus
from reg.lease import Claim, leased
from reg.progress import in_slices, say
from reg.retrieval import vectors
from reg.retrieval.index import Shard, shard_of
from reg.retrieval.removed import digest, digests_of, without_removed
from reg.run import FORMAT, MANIFEST, WORK, Run
from reg.safety.redaction import redact_pairs

_BATCH = 1024
_PATIENCE_SECONDS = 60


def add(run: Run, inputs: Sequence[str], options: Options) -> dict[str, int]:
    """Counts of conversations, and the index's new version."""
    with open_corpus(inputs, options) as corpus:
        own = [name for name in corpus.schema.names if name in OWN_COLUMNS]
        pairs = pa.concat_tables(batch.select(own) for batch in corpus.batches(_BATCH))
    say(f"Read {corpus.tally.line()}")
    exemplars, keys, taggers = _indexed(run, redact_pairs(pairs) if run.manifest.config.data.redact else pairs)

    with _changing(run) as change:
        wanted = without_removed(exemplars.append_column("row", [np.arange(len(keys))]), change.run.manifest)
        names, replaced = wanted["conversation_id"], 0
        homes = np.array([shard_of(name, len(run.shards)) for name in names.to_pylist()])
        for number in np.unique(homes).tolist():
            new = wanted.filter(homes == number)
            gone = change.rewrite(number, new["conversation_id"], new.drop_columns("row"), keys[new["row"].to_numpy()])
            replaced += len(gone["conversation_id"].unique())
        if len(wanted):
            change.stored["terms"] |= corpus.terms
            change.stored["taggers"] = sorted({*change.stored["taggers"], *taggers})
    count = len(names.unique())
    return {
        "added": count - replaced,
        "replaced": replaced,
        "left out": corpus.tally.conversations - count,
        "version": change.stored["index_version"],
    }


def remove(run: Run, names: Collection[str]) -> tuple[set[str], int]:
    """The ids that were found, and the index's new version."""
    found: set[str] = set()
    with _changing(run) as change:
        for number in sorted({shard_of(name, len(run.shards)) for name in names}):
            held = (change.run.shards[number] / "exemplars.parquet").read_table(columns=["conversation_id"])[0]
            if here := set(held.unique().to_pylist()).intersection(names):
                gone = change.rewrite(number, pa.array(here))
                found |= here
                change.record("removed", here)
                change.record("removed_digests", digests_of(gone))
        # An id that is not in the index may be that of a held-out conversation, which retraining must not bring back.
        change.record("removed_digests", {digest(name) for name in names if name not in found})
    return found, change.stored["index_version"]


class _Change:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.stored: dict[str, Any] = (run.folder / MANIFEST).read_json()
        self._folder = f"index/{run.manifest.index_version + 1}-{uuid.uuid4().hex[:8]}"

    def record(self, key: str, values: set[str]) -> None:
        if values:
            self.stored[key] = sorted(values.union(self.stored.get(key, ())))

    def rewrite(
        self, number: int, drop: Any, exemplars: pa.Table | None = None, keys: np.ndarray | None = None
    ) -> pa.Table:
        """Write the shard anew, and give the exemplars that it has lost."""
        old, name = self.stored["shards"][number], f"{self._folder}/shard-{number:04}"
        shard = Shard.load(self.run.folder / old, columns=None)
        dropped = pc.is_in(shard.exemplars["conversation_id"], drop.unique()).to_numpy(zero_copy_only=False)
        table, matrix = shard.exemplars.filter(~dropped), shard.keys.reconstruct_n(0, len(dropped))[~dropped]
        if keys is not None:
            table, matrix = pa.concat_tables([table, exemplars], promote_options="default"), np.vstack([matrix, keys])
        Shard(table, vectors.build(matrix, self.run.manifest.config.retriever, shard.keys)).save(self.run.folder / name)

        files = {file: size for file, size in self.stored["files"].items() if not file.startswith(f"{old}/")}
        self.stored["files"] = files | {f"{name}/{f.name}": f.size() for f in (self.run.folder / name).children()}
        self.stored["shards"][number] = name
        self.stored["index_version"] = self.run.manifest.index_version + 1
        return shard.exemplars.filter(dropped)


@contextmanager
def _changing(run: Run) -> Iterator[_Change]:
    with leased(run.folder, _PATIENCE_SECONDS) as claim:
        try:
            yield (change := _Change(Run.open(run.folder)))
            if change.stored != (run.folder / MANIFEST).read_json():
                claim.check()
                (run.folder / MANIFEST).write_json(change.stored | {"format": FORMAT})
        finally:
            _sweep(run, claim)


def _sweep(run: Run, claim: Claim) -> None:
    """Delete all text that the manifest does not name: the old shards, and whatever a killed command left."""
    claim.check()
    current = Run.open(run.folder).shards
    for version in (run.folder / "index").children():
        shards = version.children(hidden=True)
        stale = [shard for shard in shards if shard not in current]
        for place in [version] if stale == shards else stale:
            place.delete()
    if (run.folder / WORK / "job.json").exists():
        (run.folder / WORK).delete()


def _indexed(run: Run, pairs: pa.Table) -> tuple[pa.Table, np.ndarray, list[str]]:
    """Exemplars as a shard stores them, their keys, and who tagged them."""
    from reg.attributes.affect import Scorer
    from reg.attributes.model import Model
    from reg.attributes.planner import Planner
    from reg.attributes.tagger import Judge
    from reg.attributes.tagging import with_tags
    from reg.pretrained import best_device
    from reg.retrieval import scoring
    from reg.retrieval.encoder import Encoder
    from reg.retrieval.index import to_column

    judge, planner = Judge(Model.load(run.folder / "tagger")), Planner.load(run.folder / "planner")
    folders = {"vector": "retriever", "topic": "topic-encoder"}
    encoders = {column: Encoder.load(run.folder / name).to(best_device()) for column, name in folders.items()}
    scorer = Scorer.load(run.folder / "affect") if run.was_tuned("affect") else None
    parts, taggers = [], set()
    for rows in in_slices(range(len(pairs)), _BATCH, "Indexing"):
        batch = with_tags(pairs.slice(rows[0], len(rows)), judge, keep_others=not run.manifest.config.data.tagger)
        taggers |= set(batch["tagger"].to_pylist())
        for column, encoder in encoders.items():
            embedded = encoder.embed(batch["context"].to_pylist(), run.manifest.config.precision)
            batch = batch.append_column(column, to_column(embedded))
        parts.append(scoring.indexed(scorer.added_to(batch) if scorer else batch, planner))
    return pa.concat_tables(table for table, _ in parts), np.vstack([keys for _, keys in parts]), sorted(taggers)
