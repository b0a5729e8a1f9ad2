"""Grounding a reply in a search: write a query if one is needed, fetch passages, and keep the best."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from reg.config.replying import ReplyConfig
from reg.errors import InputError, UpstreamError
from reg.generation.draft import Draft
from reg.generation.writers.llm import LlmWriter
from reg.generation.writers.local import LocalWriter
from reg.messages import Dialogue, asks
from reg.retrieval.encoder import Encoder
from reg.runtime.hub import HubModel
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.search.documents import Documents
from reg.search.needs import need_of
from reg.search.passages import Passage, Provider, Unavailable
from reg.search.places import SearchSource
from reg.search.queries import as_query, recent_context, redacted_context
from reg.search.store import Embed
from reg.search.web import Web

MAX_PASSAGES = 5
"""The most passages that are kept from one search."""
_MAX_CONCURRENT_SEARCHES = 64
_ORDER_WEIGHT = 0.04
_PASSAGE_TOKENS = 192
_SURE_NEED = 0.8


class Grounder:
    """Runs the searches for drafts on background threads, and adds the best passages to each draft."""

    def __init__(
        self, config: ReplyConfig, encoder: Encoder, query_writer: LocalWriter | LlmWriter | None, passages: int
    ) -> None:
        """With no `query_writer`, the query is the user's own words. The reply's writer reads that many `passages`."""
        self._config = config
        self._encoder = encoder
        self._query_writer = query_writer
        self._passages = passages
        self._pool = ThreadPoolExecutor(_MAX_CONCURRENT_SEARCHES)
        self._model_lock = threading.Lock()
        self._reported_errors = set[str]()
        self._providers: dict[SearchSource, Provider] = {}

    @cached_property
    def encoders(self) -> list[Embed]:
        """Those that search documents. Two miss different passages, so together they find more than either."""
        encoders = [self._encoder]
        try:
            if name := self._config.search.encoder:
                folder = HubModel(name).download()
                encoders.append(Encoder.pretrained(folder, _PASSAGE_TOKENS, "search.encoder").in_int8(Path(folder)))
        except InputError as error:
            say(f"Documents are searched less well, with the run's own encoder alone: {error}")
        return [partial(self._embed, encoder) for encoder in encoders]

    def provider(self, source: SearchSource) -> Provider:
        """Return the provider that searches `source`, creating it on first use."""
        if source not in self._providers:
            seconds = self._config.search.timeout_seconds
            self._providers[source] = (
                Documents(source, seconds, *self.encoders) if isinstance(source, Location) else Web(source, seconds)
            )
        return self._providers[source]

    def start(self, drafts: Sequence[Draft], sources: Sequence[SearchSource | None]) -> list[Future[Draft] | None]:
        """Start each draft's search in the background. A draft that has no source or needs no search gets None."""
        source_by_row = {row: source for row, source in enumerate(sources) if source}
        dialogues = [recent_context(drafts[row].dialogue, self._config.crisis) for row in source_by_row]
        searches = {}
        for (row, source), dialogue, query in zip(
            source_by_row.items(), dialogues, self._queries(dialogues), strict=True
        ):
            need = need_of(dialogue)
            is_bare = self._config.search.query == "message"
            question = dialogue[-1]["content"] if is_bare else need.question
            context = [] if is_bare else [message["content"] for message in dialogue]
            # A tuned generator has learnt when to search the web, and misses many questions about a user's documents.
            may_ask = self._query_writer is None or isinstance(source, Location)
            is_doubtful = not query and need.probability < _SURE_NEED and not asks(dialogue)
            if query := query or (question if may_ask and need.probability >= self._config.search.min_need else ""):
                searches[row] = self._pool.submit(
                    self._grounded, drafts[row], question, context, query, self.provider(source), is_doubtful
                )
        return [searches.get(row) for row in range(len(drafts))]

    def _queries(self, dialogues: list[Dialogue]) -> Sequence[str | Callable[[], str]]:
        """Return each dialogue's query. For an LLM, return functions that ask for it, so the requests can overlap."""
        if self._config.search.query == "message":
            return [dialogue[-1]["content"] for dialogue in dialogues]
        if isinstance(self._query_writer, LocalWriter):
            return self._query_writer.queries(list(map(redacted_context, dialogues)))
        if self._query_writer:
            return [partial(self._query_writer.query, redacted_context(dialogue)) for dialogue in dialogues]
        return [""] * len(dialogues)

    def _grounded(
        self,
        draft: Draft,
        question: str,
        context: list[str],
        pending_query: str | Callable[[], str],
        provider: Provider,
        is_doubtful: bool,
    ) -> Draft:
        """Return the draft with its search results, or marked as degraded if the search fails or finds nothing."""
        query = None
        found = []
        has_failed = False
        try:
            if not (query := as_query(pending_query if isinstance(pending_query, str) else pending_query())):
                return draft
            if passages := list(dict.fromkeys(provider.find(query, question, context))):
                found = self._ranked(passages, query, question, keep_order=isinstance(provider, Documents))
        except (Unavailable, UpstreamError, OSError) as error:
            has_failed = True
            if str(error) not in self._reported_errors:
                self._reported_errors.add(str(error))
                say(f"Search failed, so the reply goes without: {error}")
        if not found and is_doubtful:  # someone who may have asked nothing is not told that no answer was found
            return replace(draft, query=query, degraded=has_failed)
        draft = replace(draft, exemplars_read=False) if found else draft  # passages take their place
        if not found:
            return replace(draft, query=query, degraded=True, notice=self._config.search.notice, found_nothing=True)
        return replace(draft, query=query, found=tuple(found), sources=tuple(found[: self._passages]))

    def _ranked(self, passages: list[Passage], query: str, question: str, keep_order: bool) -> list[Passage]:
        """Return the passages, best first, or none if they are all far from the query and from the question."""
        asked = self._embed(self._encoder, list(dict.fromkeys([query, question]))).T
        if keep_order:
            passages = passages[:MAX_PASSAGES]
            nearness = ((self._embed(self._encoder, [passage.titled]) @ asked).max() for passage in passages)
            return passages if any(cosine >= self._config.search.min_similarity for cosine in nearness) else []
        cosines = self._embed(self._encoder, [passage.titled for passage in passages]) @ asked
        is_near = cosines.max(axis=1) >= self._config.search.min_similarity
        order = np.argsort(_ORDER_WEIGHT * np.log1p(range(len(passages))) - cosines.mean(axis=1), kind="stable")
        return [passages[n] for n in order if is_near[n]][:MAX_PASSAGES]

    def _embed(self, encoder: Encoder, texts: Sequence[str], as_documents: bool = False) -> np.ndarray:
        with self._model_lock:
            return encoder.embed_texts(texts, as_documents)
