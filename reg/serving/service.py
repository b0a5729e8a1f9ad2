"""The service behind the routes: the crisis screen, the queue, and a backend that runs the reply pipeline."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar

from reg.attributes.scorer import LoadedScorer, shared_scorer
from reg.attributes.tagger import LoadedTagger, last_messages
from reg.attributes.tagger_model import TaggerModel
from reg.config.reading import folded
from reg.errors import InputError
from reg.generation.draft import Draft
from reg.messages import Dialogue
from reg.reply.canned import answer_canned
from reg.reply.screening import answer_crisis
from reg.reply.turn import ReplyRequest
from reg.retrieval.filters import Where, check_columns
from reg.retrieval.index import CITED, kept_columns
from reg.run.run import Run
from reg.safety.screen import RECENT_MESSAGES, Screen, Verdict
from reg.serving.events import Drafted, Event, Failed, Finished, observed_turn
from reg.serving.live_shard import POLL_SECONDS
from reg.serving.metrics import Metrics
from reg.serving.refusals import Refusal
from reg.serving.schemas import Explanation, Health
from reg.serving.settings import Settings

T = TypeVar("T")
_ATTEMPTS = 3
_LONG_CHARACTERS = 6000
_JUDGED_AT_ONCE = 128
_RECOUNT_SECONDS = 15
"""How often a healthy service counts its replicas. Asking Ray Serve for its status takes 0.1 s of CPU."""


class ReplicaLost(Exception):
    """The process that was working on a request went down."""


class Backend(Protocol):
    """Runs the reply pipeline, in this process or on Ray Serve."""

    def events(self, request: ReplyRequest, streamed: bool) -> AsyncGenerator[list[Event], None]:
        """Run the pipeline on a request. Closing the generator abandons it."""

    async def shard_versions(self) -> list[int | None]:
        """Return each shard's index version, or None for a shard that does not answer."""

    async def replicas(self) -> int | None:
        """Return how many pipelines are up, or None if that is unknown at the moment."""


class Service:
    """Screens and queues requests. The screen runs here, to answer a crisis even if the backend is full or down."""

    def __init__(self, settings: Settings, backend: Backend, replica: str | None = None) -> None:
        """`replica` tells this service's metrics from those of others behind the same address."""
        self.settings = settings
        self.metrics = Metrics(replica)
        self.draining = False
        self.in_flight = 0
        """The number of requests in progress on any /v1 route."""
        self._queued = 0
        """The number of requests that are running or waiting in the backend."""
        self._backend = backend
        self._screen = Screen()
        self._screen([[{"role": "user", "content": "I want to die"}]])  # loads all layers before a user needs them
        self._versions: list[int | None] = [None] * len(settings.run.shards)
        self._index_version = settings.run.manifest.index_version
        self._can_generate = False
        self._kept: list[str] = []
        if settings.llm:
            self.scorer.score([[{"role": "user", "content": "Hi"}]], ["Hello"])
        self._short_screening_pool = ThreadPoolExecutor(1)
        self._long_screening_pool = ThreadPoolExecutor(1)
        self._judging_pool = ThreadPoolExecutor(1)
        self.metrics.queued.set_function(lambda: self._queued)
        self.metrics.missing_shards.set_function(lambda: self._versions.count(None))

    async def watch(self) -> None:
        """Poll the backend's state forever, so that a health check need not wait for the backend."""
        recount_at = 0.0
        while True:
            self._versions = await self._backend.shard_versions()
            self._index_version = min(filter(None, self._versions), default=self._index_version)
            is_due = not self._can_generate or time.monotonic() > recount_at
            if is_due and (replicas := await self._backend.replicas()) is not None:
                self._can_generate = replicas > 0
                recount_at = time.monotonic() + _RECOUNT_SECONDS
                self.metrics.replicas.set(replicas)
            await asyncio.sleep(POLL_SECONDS)

    async def drain(self) -> None:
        """Refuse new requests, and return once those in flight are answered or past their deadline."""
        self.draining = True
        while self.in_flight:
            await asyncio.sleep(0.05)

    def health(self) -> Health:
        missing = [number for number, version in enumerate(self._versions) if version is None]
        serving_status: Literal["degraded", "ok"] = "degraded" if missing else "ok"
        return Health(
            status="draining" if self.draining else serving_status if self._can_generate else "loading",
            degraded=bool(missing),
            run_id=self.settings.run.manifest.run_id,
            index_version=self._index_version,
            missing_shards=missing,
        )

    def fingerprint(self, drafted: Drafted) -> str:
        return f"{drafted.run_id}-index-{self._index_version}"

    def explanation(self, draft: Draft, where: Where) -> Explanation:
        """Return a response's `reg` field. Exemplars show their text, and kept columns that the filter does not name,
        only if `serve.exemplar_text` is on.
        """
        exemplars = draft.exemplars
        if not self.settings.config.serve.exemplar_text:
            shown = {*map(folded, CITED), *(name for name, _ in where)}
            exemplars = [{name: one[name] for name in one if folded(name) in shown} for one in exemplars]
        return Explanation.model_validate(draft.explanation() | {"exemplars": exemplars})

    async def where(self, asked: Where, bound: Where) -> Where:
        """Return a request's filter together with the one that its key is bound to."""
        if any(name == column and not values <= allowed for name, values in asked for column, allowed in bound):
            raise Refusal(403, "this key is bound to other values than `where` asks for", "where")
        if {name for name, _ in asked} - set(map(folded, self._kept)):  # `reg index add` may have brought the column
            self._kept = await asyncio.to_thread(lambda: kept_columns(Run.open(self.settings.run.folder)))
        try:
            check_columns(asked, self._kept)
        except InputError as error:
            raise Refusal(400, str(error), "where") from None
        return bound + asked

    async def screen(self, dialogue: Dialogue) -> Verdict:
        """Screen a dialogue for a crisis. Very long messages take seconds, so they queue on a separate thread."""
        characters = sum(
            len(message["content"]) for message in dialogue[-RECENT_MESSAGES:] if message["role"] == "user"
        )
        pool = self._long_screening_pool if characters > _LONG_CHARACTERS else self._short_screening_pool
        return (await asyncio.get_running_loop().run_in_executor(pool, self._screen, [dialogue]))[0]

    async def events(self, request: ReplyRequest, streamed: bool) -> AsyncGenerator[list[Event], None]:
        """Yield a screened request's events. `Drafted` waits for the first words, so a failure can set the status."""
        risk = request.verdict and request.verdict.risk
        if risk or (self.settings.llm and request.params):  # in front of an LLM, only fixed replies are written here
            events: list[Event] = []
            turn = observed_turn(request, self.settings.run.manifest.run_id, streamed, events.append)
            if answer_crisis(turn, self.settings.config.crisis):
                self.metrics.crises.inc()
                self.metrics.risks.labels(risk).inc()
            else:
                answer_canned(turn, self.settings.config.llm.courtesies)
            yield events
            return
        try:
            self.settings.run.check_can_steer(request.steering, self.settings.llm is not None)
        except InputError as error:
            raise Refusal(400, str(error), "emotion") from None
        with nullcontext() if request.is_forwarded else self.queued():
            async with aclosing(self._generated(request, streamed)) as source:
                async for events in source:
                    yield events

    async def drafted(self, request: ReplyRequest) -> Drafted:
        """Run the pipeline on a request that asks for no reply."""
        [[drafted]] = [events async for events in self.events(request, streamed=False)]
        assert isinstance(drafted, Drafted)
        return drafted

    @contextmanager
    def queued(self) -> Iterator[None]:
        if self._queued >= self.settings.config.serve.max_queue:
            raise Refusal(429, "the queue is full; try again shortly", code="queue_full")
        self._queued += 1
        try:
            yield
        finally:
            self._queued -= 1

    async def off_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that runs the scorer or the tagger, on their thread."""
        return await asyncio.get_running_loop().run_in_executor(self._judging_pool, function, *arguments)

    async def tag(self, dialogues: list[Dialogue], replies: list[str]) -> list[dict[str, Any]]:
        return await self._in_slices(
            lambda rows: self._tagger.tag(last_messages(dialogues[rows]), replies[rows]), len(replies)
        )

    async def score(self, dialogues: list[Dialogue], replies: list[str]) -> list[dict[str, Any]]:
        return await self._in_slices(lambda rows: self.scorer.score(dialogues[rows], replies[rows]), len(replies))

    async def _in_slices(self, judge: Callable[[slice], list[dict[str, Any]]], count: int) -> list[dict[str, Any]]:
        """Judge a few pairs at a time, so that requests take turns, and the work ends when a client leaves."""
        rows = []
        for start in range(0, count, _JUDGED_AT_ONCE):
            rows += await self.off_loop(judge, slice(start, start + _JUDGED_AT_ONCE))
        return rows

    @property
    def scorer(self) -> LoadedScorer:
        return shared_scorer()

    @cached_property
    def _tagger(self) -> LoadedTagger:
        return LoadedTagger(TaggerModel.load(self.settings.run.layout.tagger), threads=1)

    async def _generated(self, request: ReplyRequest, streamed: bool) -> AsyncGenerator[list[Event], None]:
        """Yield the backend's events, retrying if a replica dies before the client has been sent anything."""
        for _ in range(_ATTEMPTS):
            pending: list[Event] = []
            started = False
            try:
                async with aclosing(self._backend.events(request, streamed)) as source:
                    async for events in source:
                        if failed := next((event for event in events if isinstance(event, Failed)), None):
                            raise Refusal(500, failed.message)
                        self.metrics.withheld.inc(
                            sum(isinstance(e, Finished) and e.completion.withheld for e in events)
                        )
                        pending += events
                        if started or len(pending) > 1 or not request.params:
                            first = pending[0]
                            self.metrics.degraded.inc(isinstance(first, Drafted) and first.draft.degraded)
                            started = True
                            yield pending
                            pending = []
                return
            except ReplicaLost:
                if started:
                    break
        raise Refusal(503, "a generation replica went down during this request; send it again")
