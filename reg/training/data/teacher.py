"""Token-level retrieval: frozen G1 scores each candidate by how near it brings G1 to the true reply."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU

from reg.attributes.levels import ATTRIBUTES, to_codes
from reg.config.replying import MAX_TOKENS, Decoding
from reg.corpus.pairs import Pair
from reg.generation.engines.base import Engine
from reg.generation.prompt import PromptBuilder

Exemplars = Sequence[Sequence[Pair]]
_BLEU = BLEU(lowercase=True, effective_order=True)
_ROUGE = RougeScorer(["rougeL"])


def token_match(reply: str, truth: str) -> float:
    """Return BLEU + word F1 + ROUGE-L, each from 0 to 1."""
    reply_words, true_words = (Counter(re.findall(r"\w+", text.lower())) for text in (reply, truth))
    f1 = 2 * (reply_words & true_words).total() / max(reply_words.total() + true_words.total(), 1)
    bleu = _BLEU.sentence_score(reply, [truth]).score / 100
    rouge = _ROUGE.score(truth, reply)["rougeL"].fmeasure
    return float(bleu + f1 + rouge)


def standardise(scores: np.ndarray) -> np.ndarray:
    """Standardise each example's scores. Raw scores differ by only tenths, so their softmax would be flat."""
    return (scores - scores.mean(axis=1, keepdims=True)) / (scores.std(axis=1, keepdims=True) + 1e-3)


def text_match_scores(pairs: Sequence[Pair], candidates: Exemplars) -> np.ndarray:
    """Score candidates by how well their text matches the true reply. This teacher needs no G1 and no attributes."""
    scores = [
        [token_match(exemplar["reply"], pair["reply"]) for exemplar in exemplars]
        for pair, exemplars in zip(pairs, candidates, strict=True)
    ]
    return standardise(np.array(scores))


class Teacher:
    """Shows G1 a candidate's text and levels, and scores it by the true reply's likelihood or by what G1 writes."""

    def __init__(self, engine: Engine, prompts: PromptBuilder, kind: str) -> None:
        self._engine = engine
        self._prompts = prompts
        self._kind = kind

    def __call__(self, pairs: Sequence[Pair], candidates: Exemplars) -> np.ndarray:
        """Return the scores, [pairs, candidates]."""
        requested = [True] * len(ATTRIBUTES)
        shown = min(self._prompts.limits.exemplars, 1)
        sources = [
            self._prompts.source(pair["context"], levels, requested, [exemplar] * shown)
            for pair, exemplars in zip(pairs, candidates, strict=True)
            for exemplar, levels in zip(exemplars, to_codes(exemplars), strict=True)
        ]
        targets = [self._prompts.target(pair["reply"]) for pair in pairs for _ in candidates[0]]
        if self._kind == "likelihood":
            return -np.reshape(self._engine.score(sources, targets), (len(pairs), -1))
        limit = self._prompts.limits.reply_tokens
        generated = self._engine.generate(sources, Decoding(min_tokens=1, max_tokens=min(limit, MAX_TOKENS)))
        text = self._prompts.text
        scores = [token_match(text(reply), text(truth)) for reply, truth in zip(generated, targets, strict=True)]
        return standardise(np.reshape(scores, (len(pairs), -1)))
