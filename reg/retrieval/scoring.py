"""How well an exemplar suits a dialogue, written as one inner product so that FAISS can search by it:

cosine of the two contexts
+ the encoder's learned preference for the exemplar's levels
− level_weight for each level that differs from the plan
+ feeling_weight × the probability that both contexts show the same emotion
− clash_weight × the probability that they show emotions of opposite polarity
− emotion_weight × the squared distance of its reply from a requested emotion, in a run with affect

The planner's scale multiplies the terms of level_weight, feeling_weight and clash_weight.
"""

import zlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from reg.attributes.emotions import to_points
from reg.attributes.levels import ATTRIBUTES, LEVELS, one_hot, to_codes
from reg.config.emotions import DIMENSIONS
from reg.config.training import Retriever
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import SHOWN, to_matrix
from reg.retrieval.planner import Plan, Planner

# Outweighs every other term, so a level that the caller asks for acts as a filter that never comes back empty.
REQUEST_WEIGHT = 10.0


def keys(vectors: np.ndarray, levels: np.ndarray, user_emotions: np.ndarray) -> np.ndarray:
    """Return the exemplars' keys [rows, width + 12 + emotions]: embedding, one-hot levels and user emotions."""
    return np.hstack([vectors, one_hot(levels), user_emotions]).astype(np.float32)


def indexed(pairs: pa.Table, planner: Planner, kept: Sequence[str] = ()) -> tuple[pa.Table, np.ndarray]:
    """Return tagged and embedded pairs as a shard stores them, with the user's `kept` columns, and their keys."""
    vectors = to_matrix(pairs["vector"])
    levels = to_codes(pairs.select(list(ATTRIBUTES)).to_pylist())
    exemplars = pairs.select([name for name in (*SHOWN, "emotion", "topic", *kept) if name in pairs.column_names])
    plan = planner.plan(pairs["context"].to_pylist(), vectors)
    exemplar_keys = keys(vectors, levels, plan.user_emotions)
    if DIMENSIONS[0] in pairs.column_names:
        exemplar_keys = with_emotions(exemplar_keys, pairs)
    return exemplars, exemplar_keys


def with_emotions(keys: np.ndarray, pairs: pa.Table) -> np.ndarray:
    """Append each reply's emotion, its square and a 1 to its key, so that −(wanted − emotion)² is an inner product."""
    points = to_points(pairs.select(list(DIMENSIONS)).to_pylist())
    return np.hstack([keys, points, points**2, np.ones_like(points[:, :1])])


def preferences(plan: Plan, config: Retriever) -> np.ndarray:
    """Return the part of each query that the planned levels and the user's emotion decide."""
    user_emotions = config.feeling_weight * plan.user_emotions - config.clash_weight * plan.clash
    terms = np.hstack([config.level_weight * (one_hot(plan.levels) - 1), user_emotions])
    return (plan.scale * terms).astype(np.float32)


@torch.no_grad()
def queries(encoder: Encoder, vectors: np.ndarray, plan: Plan, config: Retriever, *, strict: bool) -> np.ndarray:
    """Return the index queries for embedded contexts. With `config.random`, noise replaces each embedding.

    With `strict`, requested levels act as a filter. Training turns it off, because its scores must stay comparable.
    """
    if config.random:
        noise = [np.random.default_rng(zlib.crc32(row.tobytes())).normal(size=len(row)) for row in vectors]
        vectors = (noise / np.linalg.norm(noise, axis=1, keepdims=True)).astype(np.float32)
    inputs = (torch.tensor(array, device=encoder.model.device) for array in (vectors, preferences(plan, config)))
    terms = [encoder.query(*inputs).cpu().numpy()]
    if strict:
        demands = REQUEST_WEIGHT * plan.requested.repeat(len(LEVELS), axis=1) * (one_hot(plan.levels) - 1)
        terms[0][:, vectors.shape[1] :][:, : demands.shape[1]] += demands
    if plan.emotion.size:
        weights = config.emotion_weight * plan.emotion_requested
        terms += [2 * weights * plan.emotion, -weights, -(weights * plan.emotion**2).sum(axis=1, keepdims=True)]
    return np.hstack(terms).astype(np.float32)
