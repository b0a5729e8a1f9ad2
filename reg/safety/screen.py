"""The crisis screen: a small network that looks for signs of suicide or self-harm in the user's last message."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reg.attributes.model import with_bundled_embeddings
from reg.attributes.network import Network, OnCpu
from reg.corpus.pairs import Dialogue
from reg.storage import Location

BUNDLED = Path(__file__).with_name("bundled")
MAX_CHARACTERS = 32_000
"""Of a longer message, half as many are read at each end."""
_WINDOW_WORDS, _STRIDE_WORDS = 48, 32


class Screen:
    def __init__(self, network: Network | None = None, threads: int = 1) -> None:
        network = network or with_bundled_embeddings(Location.of(BUNDLED))
        self._network, self.threshold = OnCpu(network, threads), network.config["threshold"]

    def __call__(self, dialogues: Sequence[Dialogue]) -> list[bool]:
        return list((self.risks([dialogue[-1]["content"] for dialogue in dialogues]) > self.threshold).tolist())

    def risks(self, messages: Sequence[str]) -> np.ndarray:
        """Log-odds. A long message is as risky as its riskiest window."""
        windows = [_windows(message) for message in messages]
        log_chances = self._network([window for own in windows for window in own])[:, 0]
        starts = np.cumsum([0, *map(len, windows)])[:-1]
        return np.asarray(np.maximum.reduceat(log_chances[:, 1] - log_chances[:, 0], starts))


def _windows(message: str) -> list[str]:
    if len(message) > MAX_CHARACTERS:
        message = f"{message[: MAX_CHARACTERS // 2]} {message[-MAX_CHARACTERS // 2 :]}"
    words = message.split()
    starts = range(0, max(len(words) - _WINDOW_WORDS, 0) + _STRIDE_WORDS, _STRIDE_WORDS)
    return [" ".join(words[start : start + _WINDOW_WORDS]) for start in starts]
