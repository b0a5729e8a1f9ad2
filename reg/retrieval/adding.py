"""Readies new pairs for a finished run's index. The models are imported late, since removing needs none."""

import numpy as np
import pyarrow as pa

from reg.config.training import Retriever
from reg.run.run import Run
from reg.runtime.progress import in_slices, say

BATCH_SIZE = 1024


def worth_adding(pairs: pa.Table, min_empathy: float | None) -> np.ndarray:
    """Return true for each pair that training would have kept, and say how many it would not."""
    if min_empathy is None:
        return np.ones(len(pairs), dtype=bool)
    from reg.attributes.good_pairs import good_rows, scores_of
    from reg.attributes.scorer import LoadedScorer

    scorer = LoadedScorer()
    batches = (pairs.slice(rows[0], len(rows)) for rows in in_slices(range(len(pairs)), BATCH_SIZE, "Scoring"))
    is_good = good_rows([row for batch in batches for row in scores_of(batch, scorer)], min_empathy)
    if poor := int((~is_good).sum()):
        say(f"Leaving out {poor:,} of {len(pairs):,} pairs, which the scorer rates poorly; --all keeps them")
    return is_good


def by_topic() -> dict[str, float]:
    """Return the plan's weights for a copy of the ready-made run that has been given exemplars.

    Its own are small talk, chosen by feeling. By the same weights, they would bury one that holds the answer.
    """
    from reg.retrieval.calibration import SCALES

    weights = Retriever().model_dump(include={"level_weight", "feeling_weight", "clash_weight"})
    return {name: weight * min(SCALES) for name, weight in weights.items()}


def prepare_exemplars(run: Run, pairs: pa.Table, kept: list[str]) -> tuple[pa.Table, np.ndarray, list[str]]:
    """Tag and embed the pairs. Return the exemplars as a shard stores them, their keys, and the taggers' names."""
    from reg.attributes.affect import AffectModel
    from reg.attributes.tagger import LoadedTagger, with_tags
    from reg.attributes.tagger_model import TaggerModel
    from reg.retrieval import scoring
    from reg.retrieval.encoder import Encoder
    from reg.retrieval.index import to_column
    from reg.retrieval.planner import Planner
    from reg.runtime.gpus import best_device

    tagger = LoadedTagger(TaggerModel.load(run.layout.tagger))
    planner = Planner.load(run.layout.planner)
    folders = {"vector": run.layout.retriever, "topic": run.layout.topic_encoder}
    encoders = {column: Encoder.load(folder).to(best_device()) for column, folder in folders.items()}
    affect_model = AffectModel.load(run.layout.affect) if run.was_tuned("affect") else None
    parts = []
    taggers = set()
    for rows in in_slices(range(len(pairs)), BATCH_SIZE, "Indexing"):
        batch = with_tags(pairs.slice(rows[0], len(rows)), tagger, keep_others=not run.config.data.tagger)
        taggers |= set(batch["tagger"].to_pylist())
        for column, encoder in encoders.items():
            embedded = encoder.embed(batch["context"].to_pylist(), run.config.precision)
            batch = batch.append_column(column, to_column(embedded))
        if affect_model:
            batch = affect_model.add_columns(batch)
        parts.append(scoring.indexed(batch, planner, kept))
    exemplars = pa.concat_tables(table for table, _ in parts)
    all_keys = np.vstack([keys for _, keys in parts])
    return exemplars, all_keys, sorted(taggers)
