"""Puts a small generator's facts in its sources' own words, since in retelling them it often bends them."""

import re
from collections.abc import Sequence
from itertools import pairwise

from reg.attributes.passages import sentence_ends
from reg.generation.words import ngrams_of
from reg.search.passages import Passage

_FEELING = re.compile(
    r"(?:oh\W+(?:no\W+)?)?(?:I'm (?:so |really )?(?:sorry|glad)"
    r"|that(?:'s| sounds| must)|you must|what a|no wonder|congrat)\D*",
    re.I,
)
_NOT_FOUND = re.compile(r"I (?:couldn't|could not|can't|didn't) (?:find|see)\b\D*")
_LEAD = "The closest that I found is"
_RANK_COST = 2
"""A passage is put before a better-ranked one only if the reply shares this many more word pairs with it, per place."""


def quoted(text: str, sources: Sequence[Passage], count: int) -> str:
    """Keep a reply's word of feeling or its admission that it found nothing, and quote the passages that it drew on."""
    ends = [0, *sentence_ends(f"{text} "), len(text)]
    sentences = [text[start:end].strip() for start, end in pairwise(ends)]
    feeling = [sentence for sentence in sentences[:1] if _FEELING.fullmatch(sentence)]
    admission = [sentence for sentence in sentences if _NOT_FOUND.fullmatch(sentence)][:1]
    pairs = set(ngrams_of(text, 2))
    merits = [len(pairs & set(ngrams_of(source.passage, 2))) - _RANK_COST * n for n, source in enumerate(sources)]
    best = sources[0] if admission else sources[merits.index(max(merits))]
    others = [source for source in sources if source != best][: 0 if admission else count - 1]
    opening = " ".join([*feeling, *admission, f"{_LEAD} {_cited(best)}"])
    return "\n\n".join([opening, *(f"There is also {_cited(source)}" for source in others)])


def _cited(source: Passage) -> str:
    return f"this{f', in {source.title}' if source.title else ''}: “{source.passage}”"
