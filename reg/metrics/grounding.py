"""Metrics of grounded replies, in percent."""

import re
from collections import Counter
from collections.abc import Sequence

from reg.generation.words import copied_share

_SAME_PASSAGE_OVERLAP = 0.6


def f1(text: str, other: str) -> float:
    """Return the F1 score of the word overlap between two texts, ignoring articles."""
    text_words = _word_counts(text)
    other_words = _word_counts(other)
    return 200 * (text_words & other_words).total() / max(text_words.total() + other_words.total(), 1)


def is_among(passage: str, found: Sequence[str]) -> bool:
    """Return whether a passage mostly overlaps any in `found`. They may be cut from a document at different points."""
    overlaps = (max(copied_share(passage, [other], 2), copied_share(other, [passage], 2)) for other in found)
    return any(overlap >= _SAME_PASSAGE_OVERLAP for overlap in overlaps)


def _word_counts(text: str) -> Counter[str]:
    return Counter(word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the"))
