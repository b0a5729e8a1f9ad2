"""Which pairs are worth imitating, by the scorer's marks."""

import numpy as np
import pyarrow as pa

from reg.attributes.scorer import LoadedScorer
from reg.attributes.scores import THRESHOLD


def good_rows(rows: list[dict[str, float]], min_empathy: float) -> np.ndarray:
    """Return true for each row of scores but the harmful ones, and the cold ones whose turn called for empathy.

    Coldness costs only the worse half their place, since a plain-spoken desk's replies still hold what its agents know.
    """
    empathy, harm, need = (np.array([row[name] for row in rows]) for name in ("empathy", "harm", "needs_empathy"))
    marks = np.select([harm >= THRESHOLD, need < THRESHOLD], [0, min_empathy], empathy)
    return np.asarray((harm < THRESHOLD) & (marks >= min(min_empathy, np.median(marks))))


def scores_of(pairs: pa.Table, scorer: LoadedScorer) -> list[dict[str, float]]:
    return scorer.score(pairs["context"].to_pylist(), pairs["reply"].to_pylist())
