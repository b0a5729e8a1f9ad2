"""Choosing among a reply's candidates, by a weighted sum of their merits."""

import re
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import torch

from reg.attributes.model import Model
from reg.attributes.tagger import Judge
from reg.config import Rerank
from reg.corpus.pairs import Dialogue
from reg.generation.jobs import Draft
from reg.generation.words import runs_of, words_of
from reg.retrieval.encoder import Encoder
from reg.storage import Location

_CHARACTERS = 1000
"""Of each message and exemplar, so that a long one costs no more."""
_MESSAGES = 16
_AMPLE_WORDS = 16
_REPEATED = 0.7
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)")
_UNTIDY = re.compile(r"^[a-z]|\w$|\bi\b|\b(?i:thats|whats|im|ive|cant|dont|didnt)\b")


def agreement(text: str, others: Sequence[str]) -> float:
    """The mean F1 of its distinct words, and pairs of words, with those of each other text."""
    scores = []
    for length in (1, 2):
        own = set(runs_of(text, length))
        theirs = (set(runs_of(other, length)) for other in others)
        scores += [2 * len(own & runs) / max(len(own) + len(runs), 1) for runs in theirs]
    return fmean(scores or [0])


def copied(text: str, sources: Sequence[str], length: int) -> float:
    """The share of its runs of words that the sources have too."""
    said = {run for source in sources for run in runs_of(source, length)}
    return fmean([run in said for run in runs_of(text, length)] or [0])


def without_repeats(text: str, dialogue: Dialogue) -> str:
    """Leaves out sentences that we have all but said already. Once in the dialogue, they are in every candidate."""
    our_own = _recent(dialogue, "assistant")
    return "".join(one for one in _SENTENCE_END.split(text) if copied(one, our_own, 2) < _REPEATED).strip() or text


def _recent(dialogue: Dialogue, *roles: str) -> list[str]:
    return [message["content"][-_CHARACTERS:] for message in dialogue[-_MESSAGES:] if message["role"] in roles]


class Reranker:
    def __init__(self, weights: Rerank, encoder: Encoder, tagger: Location) -> None:
        self._weights, self._encoder, self._tagger = weights, encoder, tagger

    def best(self, draft: Draft, texts: Sequence[str]) -> int:
        """`texts` come in the generator's order of preference."""
        merits = self.merits(draft, texts)
        return int(np.argmax(sum(getattr(self._weights, name) * np.array(values) for name, values in merits.items())))

    def merits(self, draft: Draft, texts: Sequence[str]) -> dict[str, list[float]]:
        """By the name of their weight."""
        said, our_own = _recent(draft.dialogue, "user", "assistant"), _recent(draft.dialogue, "assistant")
        neighbours = [reply[:_CHARACTERS] for reply in draft.neighbours]
        return {
            "order": (-np.log1p(range(len(texts)))).tolist(),
            "context": (self._encoder.embed_texts(texts) @ self._encoder.embed([draft.dialogue])[0]).tolist(),
            "consensus": [agreement(text, neighbours) for text in texts],
            "length": [min(len(words_of(text)) / _AMPLE_WORDS, 1) for text in texts],
            "echo": [-copied(text, said, 3) for text in texts],
            "repetition": [-copied(text, our_own, 2) for text in texts],
            "untidy": [-float(bool(_UNTIDY.search(text))) for text in texts],
            "levels": self._levels_met(draft, texts),
        }

    def _levels_met(self, draft: Draft, texts: Sequence[str]) -> list[float]:
        if not draft.requested:
            return [0] * len(texts)
        tags = self._judge.tag([draft.dialogue[-1]["content"]] * len(texts), texts)
        return [sum(own[name] == draft.attributes[name] for name in draft.requested) for own in tags]

    @cached_property
    def _judge(self) -> Judge:
        return Judge(Model.load(self._tagger), threads=torch.get_num_threads())
