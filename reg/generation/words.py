"""Splitting a text into lower-case words and punctuation marks, for comparing it with other texts."""

import re
from collections.abc import Sequence
from statistics import fmean


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text.lower())


def ngrams_of(text: str, length: int) -> list[tuple[str, ...]]:
    words = words_of(text)
    return [tuple(words[start : start + length]) for start in range(len(words) - length + 1)]


def copied_share(text: str, sources: Sequence[str], length: int) -> float:
    """Return the share of the text's n-grams of this length that also occur in the sources."""
    source_ngrams = {ngram for source in sources for ngram in ngrams_of(source, length)}
    return fmean([ngram in source_ngrams for ngram in ngrams_of(text, length)] or [0])
