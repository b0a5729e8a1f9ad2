"""How much the plan may count against the topic, which depends on the corpus.

In small talk, a reply on the same topic is of little more use than another, so the plan can choose freely. At a
support desk it holds the answer, and an exemplar with the right feeling and the wrong policy is worse than none.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

SCALES = (1, 0.3, 0.1, 0.03)
TOLERANCE = 0.015
"""How much of the top exemplar's likeness to the true reply may be given up for the plan."""
_QUERIES = 500


def word_vectors(replies: Sequence[str]) -> Any:
    """Return sparse TF-IDF unit vectors, in which a shared fact counts for more than a shared courtesy."""
    return TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", sublinear_tf=True).fit_transform(replies)


def plan_scale(keys: np.ndarray, preferences: np.ndarray, replies: Sequence[str], ids: Sequence[str]) -> float:
    """Return the largest scale of the plan's terms at which exemplars are about as useful as at any.

    Some pairs are looked up among the other conversations' `keys`, by their own vectors and `preferences`.
    """
    width = keys.shape[1] - preferences.shape[1]
    rows = np.random.default_rng(0).permutation(len(keys))[:_QUERIES]
    conversations = np.unique(ids, return_inverse=True)[1]
    by_topic = keys[rows, :width] @ keys[:, :width].T
    by_topic[conversations[rows, None] == conversations] = -np.inf
    by_plan = preferences[rows] @ keys[:, width:].T
    words = word_vectors(replies)
    likeness = [words[rows].multiply(words[(by_topic + s * by_plan).argmax(axis=1)]).sum() / len(rows) for s in SCALES]
    return next(scale for scale, own in zip(SCALES, likeness, strict=True) if own >= max(likeness) - TOLERANCE)
