"""Choosing among a reply's candidates, by a weighted sum of their features."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from numpy.typing import ArrayLike

from reg.attributes.affect import AffectModel
from reg.attributes.emotions import to_points
from reg.attributes.scorer import LoadedScorer
from reg.attributes.sentiment import NEUTRAL_BAND, sentiment_score
from reg.attributes.tagger import LoadedTagger
from reg.attributes.tagger_model import TaggerModel
from reg.config.replying import Rerank
from reg.generation.draft import Draft
from reg.generation.engines.base import Tokens
from reg.generation.tasks import Completion, SamplingParams
from reg.generation.words import copied_share, ngrams_of, words_of
from reg.generation.writers.local import LocalWriter
from reg.reply.trimming import MAX_CHARACTERS, recent_texts, trimmed
from reg.reply.turn import before_stop
from reg.retrieval.encoder import Encoder
from reg.run.run import Run

MESSAGE_TOKENS = 24
"""The reverse model predicts this many tokens of the user's message."""
_AMPLE_WORDS = 16
_CHEERFUL = 0.5
"""The lowest cheerful sentiment score. VADER puts a kind wish just below it, a condolence just below neutral."""
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)")
_UNTIDY = re.compile(r"^[a-z]|\w$|\bi\b|\b(?i:thats|whats|im|ive|cant|dont|didnt)\b")


def agreement(text: str, others: Sequence[str]) -> float:
    """Return the mean F1 overlap of the text's distinct words, and word pairs, with those of each other text."""
    scores = []
    for length in (1, 2):
        ngrams = set(ngrams_of(text, length))
        ngrams_of_others = (set(ngrams_of(other, length)) for other in others)
        scores += [
            2 * len(ngrams & other_ngrams) / max(len(ngrams) + len(other_ngrams), 1)
            for other_ngrams in ngrams_of_others
        ]
    return fmean(scores or [0])


def tone_mismatch(text: str, unpleasant: float, pleasant: float) -> float:
    """Return a penalty for cheer when the user probably feels bad, and for gloom when they probably feel good.

    The two probabilities are squared, or every warm reply would lose.
    """
    scores = list(map(sentiment_score, _SENTENCE_END.split(text)))
    return unpleasant**2 * (max(scores) >= _CHEERFUL) + pleasant**2 * (min(scores) <= -NEUTRAL_BAND)


class Chooser:
    """Reranks the candidates of any writer. The two features that need the run's generator are left out for an LLM."""

    def __init__(
        self, run: Run, weights: Rerank, encoder: Encoder, generator: LocalWriter | None, scorer: LoadedScorer
    ) -> None:
        self._run = run
        self._weights = weights
        self._encoder = encoder
        self._generator = generator
        self._scorer = scorer

    def choose(self, draft: Draft, params: SamplingParams, candidates: list[Completion]) -> Completion:
        """Return the best of `candidates`, which come in the writer's order of preference.

        With `params.rival`, return a different candidate if there is one, for comparison with the best.
        """
        if len(candidates) == 1:
            return candidates[0]
        # A candidate that reached the length limit stops in mid-sentence, so it is chosen only if all did.
        complete = [candidate for candidate in candidates if candidate.finish_reason == "stop"] or candidates
        cleaned = [replace(candidate, text=trimmed(candidate.text, draft)) for candidate in complete]
        best = cleaned[self.best(draft, [before_stop(candidate.text, params.stop)[0] for candidate in cleaned])]
        if params.rival and (others := [candidate for candidate in cleaned if candidate.text != best.text]):
            return others[zlib.crc32(best.text.encode()) % len(others)]
        return best

    def best(self, draft: Draft, texts: Sequence[str]) -> int:
        """Return the index of the text with the highest weighted sum. Features with zero weight are not computed."""
        weights = self._weights.model_dump()
        features = self.features(draft, texts)
        scores = sum(weights[name] * np.array(feature()) for name, feature in features.items() if weights[name])
        return int(np.argmax(scores))

    def features(self, draft: Draft, texts: Sequence[str]) -> dict[str, Callable[[], ArrayLike]]:
        """Return a function for each feature that computes it for all texts, keyed by the name of its weight."""
        recent_messages = recent_texts(draft.dialogue, "user", "assistant")
        earlier_replies = recent_texts(draft.dialogue, "assistant")
        neighbours = [reply[:MAX_CHARACTERS] for reply in draft.neighbours]
        user_polarity = (0, 0) if draft.requested & {"sentiment", "valence"} else draft.user_polarity
        features: dict[str, Callable[[], ArrayLike]] = {
            "order": lambda: -np.log1p(range(len(texts))),
            "empathy": lambda: [row["empathy"] for row in self._scorer.score([draft.dialogue] * len(texts), texts)],
            "context": lambda: self._encoder.embed_texts(texts) @ self._encoder.embed([draft.dialogue])[0],
            "consensus": lambda: [agreement(text, neighbours) for text in texts],
            "length": lambda: [min(len(words_of(text)) / _AMPLE_WORDS, 1) for text in texts],
            "echo": lambda: [-copied_share(text, recent_messages, 3) for text in texts],
            "repetition": lambda: [-copied_share(text, earlier_replies, 2) for text in texts],
            "untidy": lambda: [-float(bool(_UNTIDY.search(text))) for text in texts],
            "tone": lambda: [-tone_mismatch(text, *user_polarity) for text in texts],
            "levels": lambda: self._levels_met(draft, texts),
            "emotion": lambda: -self._emotion_distances(draft, texts),
        }
        if generator := self._generator:
            prompts = generator.prompts
            features["likelihood"] = lambda: _log_probabilities(
                generator, [generator.source(draft)] * len(texts), list(map(prompts.target, texts))
            )
            features["reverse"] = lambda: _log_probabilities(
                generator,
                list(map(prompts.for_reverse_model, texts)),
                [prompts.target(recent_messages[-1], MESSAGE_TOKENS)] * len(texts),
            )
        return features

    def _levels_met(self, draft: Draft, texts: Sequence[str]) -> list[float]:
        """Count how many of the requested levels the tagger finds in each text."""
        if not (wanted := draft.requested_levels):
            return [0] * len(texts)
        tags = self._tagger.tag([draft.dialogue[-1]["content"]] * len(texts), texts)
        return [sum(levels[name] == level for name, level in wanted.items()) for levels in tags]

    def _emotion_distances(self, draft: Draft, texts: Sequence[str]) -> np.ndarray:
        if not (wanted := draft.requested_emotion):
            return np.zeros(len(texts))
        differences = np.nan_to_num(self._affect_model(texts) - to_points([wanted]))
        return np.asarray(np.linalg.norm(differences, axis=1))

    @cached_property
    def _tagger(self) -> LoadedTagger:
        return LoadedTagger(TaggerModel.load(self._run.layout.tagger), threads=torch.get_num_threads())

    @cached_property
    def _affect_model(self) -> AffectModel:
        return AffectModel.load(self._run.layout.affect, torch.get_num_threads())


def _log_probabilities(generator: LocalWriter, sources: list[Tokens], targets: list[Tokens]) -> np.ndarray:
    """Return each target's mean log-probability per token, given its source."""
    return np.asarray(-np.array(generator.engine.score(sources, targets)) / list(map(len, targets)))
