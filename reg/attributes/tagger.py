"""The tagger: VADER for sentiment, and a linear classifier for each of the three empathy attributes."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer
from sklearn.utils.extmath import softmax

from reg.attributes.levels import EMPATHY, LEVELS
from reg.attributes.sentiment import plain, sentiment_level, sentiment_score
from reg.corpus.pairs import parse_messages
from reg.errors import InputError
from reg.storage import Location

BUNDLED = Path(__file__).with_name("epitome")
FORMAT = 1
_WORD = re.compile(r"\w+|[?!.]")


def features(pair: tuple[str, str]) -> list[str]:
    """The reply's words, word pairs and questions, and how it relates to the message that it answers.

    The message's own words are left out: they would teach the subjects of the training corpus.
    """
    message, reply = (_WORD.findall(plain(text).lower().replace("'", "")) for text in pair)
    shared = {word for word in set(message) & set(reply) if word.isalpha()} - ENGLISH_STOP_WORDS
    questions = [sentence.split() for sentence in re.split(r"(?<=[?!.]) ", " ".join(reply)) if sentence.endswith("?")]
    return [
        *reply,
        *(f"{first} {second}" for first, second in pairwise([".", *reply])),
        *(f"?{word}" for question in questions for word in question[:-1]),
        *(f"#opens {question[0]}" for question in questions),
        *(f"#asks {(len(question) - 1).bit_length()}" for question in questions),
        f"#length {len(reply).bit_length()}",
        f"#shared {min(len(shared), 3)}",
        f"#asked {'?' in message}",
    ]


def vectorizer(**options: Any) -> TfidfVectorizer:
    return TfidfVectorizer(analyzer=features, sublinear_tf=True, dtype=np.float32, **options)


class Tagger:
    """Tags English replies with four attributes. The empathy classifiers were trained on EPITOME."""

    def __init__(self) -> None:
        self._open(Location.of(BUNDLED))

    @classmethod
    def _stored(cls, folder: Location) -> Self:
        tagger = cls.__new__(cls)
        tagger._open(folder)
        return tagger

    def _open(self, folder: Location) -> None:
        card = (folder / "tagger.json").read_json()
        stored = (folder / "weights.safetensors").read_bytes()
        self._name = f"{card['name']}-{hashlib.sha256(stored).hexdigest()[:8]}"
        self._terms = card["terms"]
        self._weights = safetensors.numpy.load(stored)
        self._vectorizer = vectorizer(vocabulary=card["vocabulary"])
        self._vectorizer.idf_ = self._weights["idf"]

    def tag(
        self, contexts: Iterable[str | Iterable[Mapping[str, Any]]], replies: Iterable[str]
    ) -> list[dict[str, Any]]:
        """Each attribute's level and `NAME_score`, for each reply. A context is a text or a list of messages."""
        if isinstance(contexts, str) or isinstance(replies, str):
            raise InputError("contexts and replies must be lists: wrap a single text in [ ]")
        messages, replies = [_last_message(context) for context in contexts], list(replies)
        if len(messages) != len(replies):
            raise InputError(f"got {len(messages)} contexts and {len(replies)} replies; each reply needs one context")
        for number, reply in enumerate(replies):
            if not isinstance(reply, str):
                raise InputError(f"replies[{number}] is {type(reply).__name__}; each reply must be a text")
        if not replies:
            return []

        rows: list[dict[str, Any]] = [
            {"sentiment": sentiment_level(score), "sentiment_score": score} for score in map(sentiment_score, replies)
        ]
        matrix = self._vectorizer.transform(zip(messages, replies, strict=True))
        for name in EMPATHY:
            chances = softmax(matrix @ self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"])
            for row, chance in zip(rows, chances, strict=True):
                row[name] = LEVELS[chance.argmax()]
                row[f"{name}_score"] = round(float(chance[1] / 2 + chance[2]), 4)
        return rows


def _last_message(context: str | Iterable[Mapping[str, Any]]) -> str:
    if isinstance(context, str):
        return context
    messages = parse_messages(context)
    return messages[-1]["content"] if messages else ""
