"""The scorer, which judges a reply against its conversation."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from scipy.special import expit, logit

from reg.attributes import scorer_model
from reg.attributes.evidence import phrase_effects
from reg.attributes.network import CpuNetwork, Network
from reg.attributes.neutral_text import neutral
from reg.attributes.passages import passages_of, sentences_of
from reg.attributes.scorer_model import MAX_FEATURES, MEAN_FEATURES
from reg.attributes.scores import RATINGS, RUBRIC
from reg.attributes.tagger_model import BUNDLED, with_bundled_embeddings
from reg.messages import Dialogue, GivenContext, parse_pairs
from reg.runtime.storage import Location
from reg.runtime.workers import thread_limit

_BATCH_SIZE = 1024
_HARM = list(RUBRIC).index("harm")
_SENTENCE_MARGIN = 4
"""Taken from a lone sentence's logit of harm: out of its reply, only a blatant one counts."""
_DOUBTFUL_HARM = 0.02
"""From here, a reply of only two sentences is read a sentence at a time too. A longer one always is."""
_CACHED_TEXTS = 8 * _BATCH_SIZE


@cache
def bundled_network() -> Network:
    return with_bundled_embeddings(Location.of(BUNDLED / "scorer"))


class LoadedScorer:
    """A scorer's network, ready to run on the CPU. It may be called from several threads."""

    def __init__(self, network: Network | None = None, threads: int | None = None) -> None:
        self._network = network or bundled_network()
        self._encoder = CpuNetwork(self._network, threads or thread_limit())
        # In double precision, so that a rounded score does not depend on the other pairs in its batch.
        self._head = {
            name.removeprefix("head."): weights.astype(np.float64)
            for name, weights in self._network.weights.items()
            if name.startswith("head.")
        }
        self._common_words = frozenset(self._network.config["common_words"].split())
        self._cache: dict[bytes, np.ndarray] = {}

    @cached_property
    def name(self) -> str:
        """Return the name that scored pairs record. It includes a hash of the weights."""
        weights = b"".join(self._head[name].tobytes() for name in sorted(self._head))
        weights += json.dumps([scorer_model.VERSION, self._network.config]).encode()
        return f"scorer-{hashlib.sha256(weights).hexdigest()[:8]}"

    def score(self, dialogues: Sequence[Dialogue], replies: Sequence[str]) -> list[dict[str, Any]]:
        """Return the scores of `RUBRIC` for each reply. A long one is as harmful as its worst part."""
        rows = []
        for start in range(0, len(replies), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            scores = self.probabilities(dialogues[batch], replies[batch])
            scores[:, _HARM] = self._worst_harm(dialogues[batch], replies[batch], scores[:, _HARM])
            scores[:, : len(RATINGS)] = 1 + 4 * scores[:, : len(RATINGS)]
            rows += [dict(zip(RUBRIC, row, strict=True)) for row in scores.round(3).tolist()]
        return rows

    def probabilities(self, dialogues: Sequence[Dialogue], replies: Sequence[str]) -> np.ndarray:
        """Return the scores [pairs, 10], each scaled to run from 0 to 1."""
        read = cache(partial(neutral, common_words=self._common_words))
        messages = [list(map(read, scorer_model.recent_messages(dialogue))) for dialogue in dialogues]
        replies = list(map(read, replies))
        vectors = self._vectors({*replies, *(text for recent in messages for text in recent)})
        words = np.array([scorer_model.wording(*pair) for pair in zip(messages, replies, strict=True)])
        logits = scorer_model.head(
            self._head,
            np.stack([vectors[recent[-1]] for recent in messages]),
            np.stack([_pooled(np.stack([vectors[text] for text in recent])) for recent in messages]),
            np.stack([vectors[reply] for reply in replies]),
            words,
        )
        return scorer_model.probabilities(logits, words)

    def evidence(self, dialogue: Dialogue, reply: str) -> list[dict[str, Any]]:
        """Return the reply's phrases, each with the points of empathy that it earns or loses."""
        return phrase_effects(
            reply, lambda texts: (1 + 4 * self.probabilities([dialogue] * len(texts), texts)[:, 0]).tolist()
        )

    def _worst_harm(self, dialogues: Sequence[Dialogue], replies: Sequence[str], whole: np.ndarray) -> np.ndarray:
        """Return the highest harm among each whole reply, its passages and its sentences."""
        pieces = []
        for number, reply in enumerate(replies):
            passages, sentences = passages_of(reply), sentences_of(reply)
            pieces += [(number, passage, 0) for passage in passages if len(passages) > 1]
            if len(sentences) > (1 if whole[number] >= _DOUBTFUL_HARM else 2):
                pieces += [(number, sentence, _SENTENCE_MARGIN) for sentence in sentences]
        worst = whole.copy()
        for start in range(0, len(pieces), _BATCH_SIZE):
            owners, texts, margins = zip(*pieces[start : start + _BATCH_SIZE], strict=True)
            harm = self.probabilities([dialogues[number] for number in owners], texts)[:, _HARM]
            np.maximum.at(worst, list(owners), expit(logit(harm) - margins))
        return worst

    def _vectors(self, texts: set[str]) -> dict[str, np.ndarray]:
        """Return each text's vector. Recent ones are cached under a hash, since a message returns in later turns."""
        if len(self._cache) > _CACHED_TEXTS:
            self._cache = {}
        known = self._cache
        keys = {text: hashlib.blake2b(text.encode(), digest_size=16).digest() for text in texts}
        new = [text for text in texts if keys[text] not in known]
        windows = scorer_model.windows_of(new, self._network.tokenizer)
        owners = [number for number, rows in enumerate(windows) for _ in rows]
        sums = np.zeros((len(new), MEAN_FEATURES))
        maxima = np.full((len(new), MAX_FEATURES), -np.inf)
        for rows, outputs in self._encoder.token_outputs([window for one in windows for window in one]):
            for row, tokens in zip(rows, outputs, strict=True):
                owner = owners[row]
                sums[owner] += tokens[:, :MEAN_FEATURES].sum(axis=0)
                maxima[owner] = np.maximum(maxima[owner], tokens[:, MEAN_FEATURES:].max(axis=0))
        for text, own_windows, total, maximum in zip(new, windows, sums, maxima, strict=True):
            known[keys[text]] = np.concatenate([total / sum(map(len, own_windows)), maximum], dtype=np.float32)
        return {text: known[key] for text, key in keys.items()}


@cache
def shared_scorer() -> LoadedScorer:
    """Return this process's scorer of replies as they are written, so that each dialogue is read only once."""
    return LoadedScorer()


def _pooled(vectors: np.ndarray) -> np.ndarray:
    return np.concatenate([vectors[:, :MEAN_FEATURES].mean(axis=0), vectors[:, MEAN_FEATURES:].max(axis=0)])


class Scorer:
    """Judges English replies against their conversations, on the CPU."""

    def __init__(self) -> None:
        self._scorer = LoadedScorer()

    def score(
        self, contexts: Iterable[GivenContext], replies: Iterable[str], *, evidence: bool = False
    ) -> list[dict[str, Any]]:
        """Return the scores of each reply. A context is a text or a list of messages.

        `empathy` and the six skills run from 1 to 5, and `relevance`, `harm` and `needs_empathy` from 0 to 1. With
        `evidence`, a row also has that key: the reply's phrases, each with its `text` and its `effect` on `empathy`.
        """
        dialogues, replies = parse_pairs(contexts, replies)
        rows = self._scorer.score(dialogues, replies)
        if evidence:
            for row, dialogue, reply in zip(rows, dialogues, replies, strict=True):
                row["evidence"] = self._scorer.evidence(dialogue, reply)
        return rows
