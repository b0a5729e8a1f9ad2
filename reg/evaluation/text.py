"""Measures of the words of replies, in percent."""

import re
from collections.abc import Sequence
from statistics import fmean

from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU


def distinct(replies: Sequence[str], n: int) -> float:
    """Distinct runs of n words among all such runs. It falls as the set grows."""
    words = [re.findall(r"\w+|[^\w\s]", reply.lower()) for reply in replies]
    runs = [tuple(row[start : start + n]) for row in words for start in range(len(row) - n + 1)]
    return 100 * len(set(runs)) / max(len(runs), 1)


def diversity(replies: Sequence[str]) -> dict[str, float]:
    return {"dist_1": distinct(replies, 1), "dist_2": distinct(replies, 2)}


def overlap(replies: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    rouge = RougeScorer(["rougeL"])
    return {
        "bleu": BLEU(force=True).corpus_score(replies, [references]).score,
        "bleu_2": BLEU(force=True, max_ngram_order=2).corpus_score(replies, [references]).score,
        "rouge_l": 100 * fmean(rouge.score(t, r)["rougeL"].fmeasure for r, t in zip(replies, references, strict=True)),
    }
