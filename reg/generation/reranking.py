"""Choosing among a reply's candidates, by a weighted sum of their merits."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from numpy.typing import ArrayLike

from reg.attributes.affect import Scorer
from reg.attributes.emotions import to_points
from reg.attributes.model import Model
from reg.attributes.sentiment import NEUTRAL_BAND, sentiment_score
from reg.attributes.tagger import Judge
from reg.config import Rerank
from reg.corpus.pairs import Dialogue
from reg.generation.engines import Engine, Tokens
from reg.generation.jobs import Draft
from reg.generation.prompt import PromptBuilder
from reg.generation.words import runs_of, words_of
from reg.retrieval.encoder import Encoder
from reg.storage import Location

MESSAGE_TOKENS = 24
"""The reverse model guesses this much of the user's message."""
_CHARACTERS = 1000
"""Of each message and exemplar, so that a long one costs no more."""
_MESSAGES = 16
_AMPLE_WORDS = 16
_REPEATED = 0.7
_CHEERFUL = 0.5
"""VADER puts a kind wish just below this, and a condolence just below neutral."""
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


def tactlessness(text: str, unpleasant: float, pleasant: float) -> float:
    """Cheer, by the chance that the user feels bad, and gloom by the opposite. Squared, or all warmth would lose."""
    scores = list(map(sentiment_score, _SENTENCE_END.split(text)))
    return unpleasant**2 * (max(scores) >= _CHEERFUL) + pleasant**2 * (min(scores) <= -NEUTRAL_BAND)


def without_repeats(text: str, dialogue: Dialogue) -> str:
    """Leaves out sentences that we have all but said already. Once in the dialogue, they are in every candidate."""
    our_own = _recent(dialogue, "assistant")
    return "".join(one for one in _SENTENCE_END.split(text) if copied(one, our_own, 2) < _REPEATED).strip() or text


def _recent(dialogue: Dialogue, *roles: str) -> list[str]:
    return [message["content"][-_CHARACTERS:] for message in dialogue[-_MESSAGES:] if message["role"] in roles]


class Reranker:
    def __init__(self, run: Location, encoder: Encoder, prompts: PromptBuilder, engine: Engine) -> None:
        self._run, self._encoder, self._prompts, self._engine = run, encoder, prompts, engine

    def best(self, weights: Rerank, draft: Draft, source: Tokens, texts: Sequence[str]) -> int:
        """`texts` come in the generator's order of preference. A merit without weight is not worked out."""
        merits = self.merits(draft, source, texts)
        weighed = (
            getattr(weights, name) * np.array(merit()) for name, merit in merits.items() if getattr(weights, name)
        )
        return int(np.argmax(sum(weighed)))

    def merits(self, draft: Draft, source: Tokens, texts: Sequence[str]) -> dict[str, Callable[[], ArrayLike]]:
        """By the name of their weight."""
        said, our_own = _recent(draft.dialogue, "user", "assistant"), _recent(draft.dialogue, "assistant")
        neighbours, prompts = [reply[:_CHARACTERS] for reply in draft.neighbours], self._prompts
        mood = (0, 0) if draft.requested & {"sentiment", "valence"} else draft.mood
        return {
            "order": lambda: -np.log1p(range(len(texts))),
            "context": lambda: self._encoder.embed_texts(texts) @ self._encoder.embed([draft.dialogue])[0],
            "consensus": lambda: [agreement(text, neighbours) for text in texts],
            "length": lambda: [min(len(words_of(text)) / _AMPLE_WORDS, 1) for text in texts],
            "echo": lambda: [-copied(text, said, 3) for text in texts],
            "repetition": lambda: [-copied(text, our_own, 2) for text in texts],
            "untidy": lambda: [-float(bool(_UNTIDY.search(text))) for text in texts],
            "tone": lambda: [-tactlessness(text, *mood) for text in texts],
            "levels": lambda: self._levels_met(draft, texts),
            "emotion": lambda: -self._distances(draft, texts),
            "likelihood": lambda: self._log_chances([source] * len(texts), list(map(prompts.target, texts))),
            "reverse": lambda: self._log_chances(
                list(map(prompts.for_message, texts)), [prompts.target(said[-1], MESSAGE_TOKENS)] * len(texts)
            ),
        }

    def _levels_met(self, draft: Draft, texts: Sequence[str]) -> list[float]:
        if not (wanted := draft.wanted_levels):
            return [0] * len(texts)
        tags = self._judge.tag([draft.dialogue[-1]["content"]] * len(texts), texts)
        return [sum(own[name] == level for name, level in wanted.items()) for own in tags]

    def _distances(self, draft: Draft, texts: Sequence[str]) -> np.ndarray:
        if not (wanted := draft.wanted_emotion):
            return np.zeros(len(texts))
        return np.asarray(np.linalg.norm(np.nan_to_num(self._scorer(texts) - to_points([wanted])), axis=1))

    def _log_chances(self, sources: list[Tokens], targets: list[Tokens]) -> np.ndarray:
        return np.asarray(-np.array(self._engine.score(sources, targets)) / list(map(len, targets)))

    @cached_property
    def _judge(self) -> Judge:
        return Judge(Model.load(self._run / "tagger"), threads=torch.get_num_threads())

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer.load(self._run / "affect", torch.get_num_threads())
