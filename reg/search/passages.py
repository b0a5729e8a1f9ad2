"""Splitting a document into passages short enough for a small generator, and the interface of a search provider."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

MAX_WORDS = 70
MAX_CHARACTERS = 1000
_TITLE_CHARACTERS = 200
_URL_CHARACTERS = 2000
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<![A-Z]\.)(?<!\b[DMS][rst]\.)\s+(?![a-z])")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


class Passage(NamedTuple):
    title: str
    url: str | None
    passage: str

    @property
    def titled(self) -> str:
        return f"{self.title}: {self.passage}" if self.title else self.passage


class Unavailable(Exception):
    """A search failed. The message is for the operator, and never includes the query."""


class Provider(Protocol):
    def find(self, query: str, question: str = "", context: Sequence[str] = ()) -> list[Passage]:
        """Return matching passages, best first.

        Several threads call this at once. The user's `question`, and the messages of the `context` that ends with it,
        must not leave the process.
        """


def passages_of(title: str, url: str | None, text: str) -> Iterator[Passage]:
    """Split a text into passages, each with as many whole sentences as fit.

    A passage ends with a paragraph if it is two thirds full by then.
    """
    title = " ".join(_cleaned(title[:_TITLE_CHARACTERS]).split())
    url = _cleaned(url or "")[:_URL_CHARACTERS] or None
    words: list[str] = []
    for paragraph in re.split(r"\n[^\S\n]*\n", _cleaned(text)):
        for sentence in map(str.split, _SENTENCE_END.split(paragraph)):
            for piece in (sentence[start : start + MAX_WORDS] for start in range(0, len(sentence), MAX_WORDS)):
                if len(words) + len(piece) > MAX_WORDS:
                    yield _passage(title, url, words)
                    words = []
                words += piece
        if len(words) > MAX_WORDS * 2 // 3:
            yield _passage(title, url, words)
            words = []
    if words:
        yield _passage(title, url, words)


def _passage(title: str, url: str | None, words: list[str]) -> Passage:
    return Passage(title, url, " ".join(words)[:MAX_CHARACTERS])


def _cleaned(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)
