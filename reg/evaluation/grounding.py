"""Metrics of a run's search-grounded replies, in percent."""

from collections.abc import Sequence
from statistics import fmean

from reg.corpus.pairs import Pair
from reg.evaluation.answers import Answers
from reg.generation.words import copied_share
from reg.metrics.grounding import f1, is_among

_COPIED_NGRAM_WORDS = 5


def measure(answers: Answers, pairs: Sequence[Pair]) -> dict[str, float | None]:
    """Return the search metrics. Knowledge F1 and recall cover only the pairs that have a `passage`."""
    cases = list(zip(answers.texts, answers.drafts, pairs, strict=True))
    column = next((name for name in pairs[0] if name.lower() == "passage"), "")
    with_passage = [(text, draft, str(pair[column])) for text, draft, pair in cases if pair.get(column)]
    percentages: dict[str, Sequence[float]] = {
        "searched": [100 * (draft.query is not None) for draft in answers.drafts],
        "f1": [f1(text, pair["reply"]) for text, _, pair in cases],
        "knowledge_f1": [f1(text, passage) for text, _, passage in with_passage],
        "recall_5": [
            100 * is_among(passage, [hit.passage for hit in draft.found]) for _, draft, passage in with_passage
        ],
        "copied": [
            100 * copied_share(text, [hit.passage for hit in draft.sources], _COPIED_NGRAM_WORDS)
            for text, draft, _ in cases
            if draft.sources
        ],
    }
    return {name: fmean(values) if values else None for name, values in percentages.items()}
