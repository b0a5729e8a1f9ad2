"""The reply path's search: a query or none, the provider's passages, and the best of them."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from reg.config import Config
from reg.corpus.pairs import Dialogue
from reg.errors import UpstreamError
from reg.generation.jobs import Draft, Passage
from reg.generation.llm import LlmWriter
from reg.generation.local import LocalWriter
from reg.generation.stock import stock_answer
from reg.progress import say
from reg.retrieval.encoder import Encoder
from reg.safety.redaction import redact
from reg.search.documents import Documents
from reg.search.passages import Provider, Unavailable
from reg.search.places import Place
from reg.search.web import Web
from reg.storage import Location

KEPT = 5
MESSAGES, QUERY_WORDS = 3, 32
_CHARACTERS = 2000
_AT_ONCE = 64
_ORDER_WEIGHT = 0.04
_PLACEHOLDER = re.compile(r"\[(?:link|email|account|address|number)\]")


def as_query(text: str) -> str:
    """Redacted, and words alone: SearXNG would take !bang, :language and <timeout for commands."""
    words = re.findall(r"\w+(?:['’.-]\w+)*", _PLACEHOLDER.sub(" ", redact(text)))
    # Without the marks between them, digits can form a number that was not seen.
    return " ".join(_PLACEHOLDER.sub(" ", redact(" ".join(words))).split()[-QUERY_WORDS:])[:_CHARACTERS]


def seen_for_query(dialogue: Dialogue, crisis_message: str = "") -> Dialogue:
    """Redacted before a model can respell it, and with nothing from before the crisis screen last answered."""
    recent = dialogue[-MESSAGES:]
    start = max(
        (n + 1 for n, message in enumerate(recent[:-1]) if message["content"] == crisis_message.strip()), default=0
    )
    return [
        message | {"content": redact(message["content"][-2 * _CHARACTERS :])[-_CHARACTERS:]}
        for message in recent[start:]
    ]


def settled(draft: Draft) -> Future[Draft]:
    (future := Future[Draft]()).set_result(draft)
    return future


class Grounder:
    def __init__(self, config: Config, encoder: Encoder, asker: LocalWriter | LlmWriter, passages: int) -> None:
        """`asker` writes the queries. `passages` is how many the reply's writer reads."""
        self._config, self._encoder, self._asker, self._passages = config, encoder, asker, passages
        self._pool, self._ranking, self._told = ThreadPoolExecutor(_AT_ONCE), threading.Lock(), set[str]()
        self._providers: dict[Place, Provider] = {}

    def provider(self, place: Place) -> Provider:
        if place not in self._providers:
            seconds = self._config.search.timeout_seconds
            self._providers[place] = Documents(place, seconds) if isinstance(place, Location) else Web(place, seconds)
        return self._providers[place]

    def start(self, drafts: Sequence[Draft], provider: Provider) -> list[Future[Draft]]:
        """A draft that needs no search is done at once, and waits for none that does."""
        seen = [seen_for_query(draft.dialogue, self._config.crisis.message) for draft in drafts]
        return [
            self._pool.submit(self._grounded, draft, own, query, provider)
            if query and not stock_answer(draft.dialogue[-1]["content"], self._config.decoding.courtesies)
            else settled(draft)
            for draft, own, query in zip(drafts, seen, self._queries(seen), strict=True)
        ]

    def _queries(self, dialogues: list[Dialogue]) -> Sequence[str | Callable[[], str]]:
        """An LLM's are still to be asked for, each in its own time."""
        if self._config.search.query == "message":
            return [dialogue[-1]["content"] for dialogue in dialogues]
        if isinstance(self._asker, LocalWriter):
            return self._asker.queries(dialogues)
        return [partial(self._asker.query, dialogue) for dialogue in dialogues]

    def _grounded(self, draft: Draft, seen: Dialogue, asked: str | Callable[[], str], provider: Provider) -> Draft:
        query, found = None, []
        try:
            if not (query := as_query(asked if isinstance(asked, str) else asked())):
                return draft
            found = self._ranked(provider.find(query, as_query(seen[-1]["content"])), query, seen)
        except (Unavailable, UpstreamError, OSError) as error:
            if str(error) not in self._told:
                self._told.add(str(error))
                say(f"Search failed, so the reply goes without: {error}")
        if not found:
            return replace(draft, query=query, degraded=True, notice=self._config.search.notice)
        return replace(draft, query=query, found=tuple(found), sources=tuple(found[: self._passages]))

    def _ranked(self, passages: list[Passage], query: str, seen: Dialogue) -> list[Passage]:
        """By their cosine to the query, the message and the recent talk, and a little by the provider's order."""
        if not (passages := list(dict.fromkeys(passages))):
            return []
        with self._ranking:
            wanted = np.vstack([self._encoder.embed_texts([query, seen[-1]["content"]]), self._encoder.embed([seen])])
            cosines = self._encoder.embed_texts([f"{one.title}. {one.passage}" for one in passages]) @ wanted.T
        order = np.argsort(_ORDER_WEIGHT * np.log1p(range(len(passages))) - cosines.mean(axis=1), kind="stable")
        return [passages[n] for n in order if cosines[n, :2].max() >= self._config.search.min_similarity][:KEPT]
