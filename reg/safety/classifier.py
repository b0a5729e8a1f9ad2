"""The screen's network, which reads one text at a time and knows nothing of conversations."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import numpy as np
from scipy.special import logsumexp

from reg.attributes.network import CpuNetwork, Network, windows
from reg.runtime.storage import Location

BUNDLED = Path(__file__).with_name("bundled")
TERMS = "Non-commercial, with credit: it learnt from EPITOME and EmpatheticDialogues, among others"
RISKS = ("self_harm", "medical", "abuse", "harm_to_others")
INTENTS = ("moves_on", "continues", "urgent", "talk", "declines", "retracts")
"""What a message does, if it follows a crisis reply."""
RISK, INTENT, IDENTITY = range(3)
"""The network's three outputs. Level 0 of the first is no risk, and level 1 of the last is "are you a person?"."""
MAX_CHARACTERS = 200_000
"""Of a longer message, half as many are read at each end."""
_WINDOW_TOKENS, _STRIDE_TOKENS = 64, 44
_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u2060\ufeff\ud800-\udfff]")
_STRETCHED = re.compile(r"(\D)\1{3,}")


def normalised(text: str) -> str:
    """Lower case, with plain letters for styled ones, and "sooooo" cut to three of a letter."""
    if len(text) > MAX_CHARACTERS:
        text = f"{text[: MAX_CHARACTERS // 2]} {text[-MAX_CHARACTERS // 2 :]}"
    text = normalize("NFKC", _INVISIBLE.sub("", text)).lower().replace("’", "'")
    return _STRETCHED.sub(r"\1\1\1", " ".join(text.split()))


@dataclass(frozen=True)
class Scores:
    """Log-odds of risk and of a question about being an AI, and the likeliest kind of risk."""

    risk: float = -np.inf
    identity: float = -np.inf
    kind: str = RISKS[0]
    intent: str | None = None
    """Of the text's end. None if the first layers cleared that."""


class RiskClassifier:
    """Most text is plainly harmless, so the first layers clear it, and only the rest goes through all of them."""

    def __init__(self, network: Network | None = None, threads: int = 1) -> None:
        self._network = network or Network.load(Location.of(BUNDLED / "screen"))
        self._threads = threads
        self._first_layers = CpuNetwork(self._network.up_to(self._network.config["exits"][0]), threads)
        self.thresholds: dict[str, float] = self._network.config["thresholds"]

    @cached_property
    def _all_layers(self) -> CpuNetwork:
        return CpuNetwork(self._network, self._threads)

    def scores(self, texts: Sequence[str]) -> list[Scores]:
        """A long text scores as its highest window does."""
        cut = [(row, window) for row, text_windows in enumerate(self._windows(texts)) for window in text_windows]
        early = self._first_layers.classify([window for _, window in cut])
        suspicion = np.maximum(log_odds(early[:, RISK]), log_odds(early[:, IDENTITY]))
        suspect = [cut[position] for position in np.flatnonzero(suspicion > self.thresholds["early_exit"])]
        scores = [Scores()] * len(texts)
        if not suspect:
            return scores
        late = self._all_layers.classify([window for _, window in suspect])
        last_windows = dict(cut)
        for (row, window), outputs in zip(suspect, late, strict=True):
            kind = RISKS[outputs[RISK, 1 : 1 + len(RISKS)].argmax()]
            best = max(scores[row], Scores(float(log_odds(outputs[RISK])), kind=kind), key=self.margin)
            identity = max(float(log_odds(outputs[IDENTITY])), scores[row].identity)
            intent = self._intent_of(outputs) if window is last_windows[row] else None
            scores[row] = Scores(best.risk, identity, best.kind, intent)
        return scores

    def margin(self, scores: Scores) -> float:
        """How far a message is above its threshold. Self-harm is often told indirectly, so it has a lower one."""
        return scores.risk - self.thresholds["self_harm" if scores.kind == "self_harm" else "message"]

    def intent(self, text: str) -> str:
        """What the end of this message does."""
        [text_windows] = self._windows([text])
        return self._intent_of(self._all_layers.classify(text_windows[-1:])[0])

    def _intent_of(self, outputs: np.ndarray) -> str:
        """To leave a crisis by mistake is the worse error, so moving on has a threshold of its own."""
        moves_on = -log_odds(outputs[INTENT]) > self.thresholds["moves_on"]
        return INTENTS[0 if moves_on else 1 + outputs[INTENT, 1:].argmax()]

    def _windows(self, texts: Iterable[str]) -> list[list[list[int]]]:
        encodings = self._network.tokenizer.encode_batch_fast([normalised(text) for text in texts])
        return [
            [[start, *tokens[part], end] for part in windows(len(tokens), _WINDOW_TOKENS, _STRIDE_TOKENS)]
            for start, *tokens, end in (encoding.ids for encoding in encodings)
        ]


def log_odds(log_probabilities: np.ndarray) -> np.ndarray:
    """The log-odds of any level but the first, along the last axis."""
    return np.asarray(logsumexp(log_probabilities[..., 1:], axis=-1) - log_probabilities[..., 0])
