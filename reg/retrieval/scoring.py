"""How well an exemplar suits a dialogue, written as one inner product so that FAISS can search by it:

cosine of the two contexts
+ the encoder's learned preference for the exemplar's levels
− level_weight for each level that differs from the plan
+ feeling_weight × the chance that both contexts show the same emotion
"""

import numpy as np
import torch

from reg.attributes.levels import LEVELS, one_hot
from reg.attributes.planner import Plan
from reg.config import Retriever
from reg.retrieval.encoder import Encoder

# Outweighs every other term, so a level that the caller asks for acts as a filter that never comes back empty.
REQUEST_WEIGHT = 10.0


def keys(vectors: np.ndarray, levels: np.ndarray, feeling: np.ndarray) -> np.ndarray:
    return np.hstack([vectors, one_hot(levels), feeling]).astype(np.float32)


def steering(plan: Plan, config: Retriever, *, strict: bool) -> np.ndarray:
    """The part of a query that the plan decides. Training is not `strict`: its scores must stay comparable."""
    weights = np.where(plan.requested & strict, REQUEST_WEIGHT, config.level_weight).repeat(len(LEVELS), axis=1)
    return np.hstack([weights * (one_hot(plan.levels) - 1), config.feeling_weight * plan.feeling]).astype(np.float32)


@torch.no_grad()
def queries(encoder: Encoder, vectors: np.ndarray, steer: np.ndarray) -> np.ndarray:
    device = encoder.model.device
    return encoder.query(torch.tensor(vectors, device=device), torch.tensor(steer, device=device)).cpu().numpy()
