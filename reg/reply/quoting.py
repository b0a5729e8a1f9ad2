"""Puts a small generator's facts in its sources' own words, since in retelling them it often bends them."""

import re
from collections.abc import Sequence

from reg.attributes.passages import sentences_of
from reg.generation.words import ngrams_of
from reg.search.passages import Passage

_FEELING = re.compile(
    r"(?:(?:oh|wow|ouch)\W+(?:no\W+)?)?(?:I'm (?:so |really )?(?:sorry|glad|happy|here for you)"
    r"|that(?:'s| sounds| must)|you must|what a|no wonder|congrat|(?:it )?sounds|\D* must feel"
    r"|it's (?:\w+ )?(?:tough|hard|natural|normal|understandable|frustrating|wonderful|heart))\D*",
    re.I,
)
_CLAIM = re.compile(r"n't\b|\b(?:can|cannot|will|not|but|need to|have to)\b", re.I)
"""With one of these, a sentence that opens with a feeling may go on to state a policy."""
_NOT_FOUND = re.compile(r"\bI (?:couldn't|could not|can't|didn't) (?:find|see)\b")
_DOUBT = "I'm not sure that this answers it."
_NOTHING = "I couldn't find an answer to that."
_LEAD = "The closest that I found is"
_RANK_COST = 2
"""A passage is put before a better-ranked one only if the reply shares this many more word pairs with it, per place."""


def only_listens(text: str, message: str) -> bool:
    """Return whether a message asks nothing and its reply states nothing, so that the search was a false alarm."""
    return "?" not in message and all(
        (_FEELING.fullmatch(sentence) or sentence.startswith("I hope") or sentence.endswith("?"))
        and not _CLAIM.search(sentence)
        for sentence in sentences_of(text) or [""]
    )


def quoted(text: str, sources: Sequence[Passage], count: int) -> str:
    """Keep only a reply's word of feeling, and quote the passages that it drew on, or say that there are none."""
    first = next(iter(sentences_of(text)), "")
    opening = [first] if _FEELING.fullmatch(first) and not _CLAIM.search(first) else []
    if not sources:
        return " ".join([*opening, _NOTHING])
    pairs = set(ngrams_of(text, 2))
    merits = [len(pairs & set(ngrams_of(source.passage, 2))) - _RANK_COST * n for n, source in enumerate(sources)]
    # The generator often overlooks an answer, so its "I couldn't find it" is only a doubt.
    has_doubt = bool(_NOT_FOUND.search(text))
    best = sources[0] if has_doubt else sources[merits.index(max(merits))]
    others = [source for source in sources if source != best][: count - 1]
    opening += [*[_DOUBT] * has_doubt, f"{_LEAD} {_cited(best)}"]
    return "\n\n".join([" ".join(opening), *(f"There is also {_cited(source)}" for source in others)])


def before_quotes(text: str) -> str:
    """Return the part of a quoting reply that the generator wrote. The rest is the operator's, and needs no check."""
    return text.partition(_LEAD)[0]


def _cited(source: Passage) -> str:
    return f"this{f', in {source.title}' if source.title else ''}: “{source.passage}”"
