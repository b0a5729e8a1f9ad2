"""Decides, with no language model, whether a message needs a fact, and which earlier ones it follows up on."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from reg.messages import Dialogue

_EXAMPLES = Path(__file__).with_name("needs.tsv")
"""Model-written messages, each labelled fact, follow (it needs a fact, and leans on earlier turns) or none."""
_FOLLOW_UP_SHARE = 0.3
_EARLIER_MESSAGES = 2


class Need(NamedTuple):
    probability: float
    """That the user's last message needs a fact."""
    question: str
    """That message, after the user's earlier ones that it cannot be understood without."""


def need_of(dialogue: Dialogue) -> Need:
    messages = [message["content"] for message in dialogue if message["role"] == "user"][-1 - _EARLIER_MESSAGES :]
    fact, follow, _ = _classifier().predict_proba(list(map(_marked, messages))).T
    start = len(messages) - 1
    while start and follow[start] >= _FOLLOW_UP_SHARE * (fact[start] + follow[start]):
        start -= 1
    return Need(float(fact[-1] + follow[-1]), " ".join(messages[start:]))


@cache
def _classifier() -> Any:
    """Fitting takes a fraction of a second, so the examples are stored instead of weights."""
    labels, texts = zip(*(line.split("\t") for line in _EXAMPLES.read_text("utf-8").splitlines()), strict=True)
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[?!.^$]", sublinear_tf=True)
    return make_pipeline(words, LogisticRegression(C=30, max_iter=300)).fit(list(map(_marked, texts)), labels)


def _marked(message: str) -> str:
    """Mark a message's start, its end and its rough length, which say much about it."""
    return f"^ {message} $ length{min(len(message.split()) // 4, 5)}"
