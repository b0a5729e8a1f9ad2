"""A run's answers to pairs, by the reply path, with what is needed to score them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from reg.bot import Replier, Reply
from reg.generation.jobs import Draft, Wishes
from reg.generation.local import LocalWriter

PERPLEXITY_TOKENS = 256


class Answers:
    def __init__(self, replier: Replier, wishes: Wishes) -> None:
        self._replier, self._wishes = replier, wishes
        self.replies: list[Reply] = []
        self.drafts: list[Draft] = []
        self.losses: list[tuple[float, int]] = []

    def add(self, drafts: list[Draft], references: list[str]) -> None:
        replier, drafts = self._replier, list(drafts)

        def reply_to(rows: list[int]) -> list[Reply]:
            for row, grounded in zip(rows, replier.ground([drafts[row] for row in rows]), strict=True):
                drafts[row] = grounded.result()
            return replier.write([drafts[row] for row in rows], [self._wishes] * len(rows))

        if replier.writer:
            self.replies += replier.screened([draft.dialogue for draft in drafts], reply_to)
        self.drafts += drafts
        if isinstance(replier.writer, LocalWriter):
            self.losses += losses(replier.writer, drafts, references)

    @property
    def top_exemplars(self) -> list[dict[str, Any]]:
        return [draft.exemplars[0] for draft in self.drafts]

    @property
    def texts(self) -> list[str]:
        return [reply.text for reply in self.replies]

    @property
    def perplexity(self) -> float | None:
        return perplexity(np.sum(self.losses, axis=0)) if self.losses else None


def losses(writer: LocalWriter, drafts: Sequence[Draft], references: Sequence[str]) -> list[tuple[float, int]]:
    """Each reference's negative log-likelihood, and its number of tokens."""
    targets = [writer.prompts.target(reference, PERPLEXITY_TOKENS) for reference in references]
    scores = writer.engine.score([writer.source(draft) for draft in drafts], targets)
    return list(zip(scores, map(len, targets), strict=True))


def perplexity(loss_and_tokens: np.ndarray) -> float:
    return math.exp(loss_and_tokens[0] / loss_and_tokens[1])
