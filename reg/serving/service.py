"""The ingress's side of the reply path: the crisis screen, then a generation replica."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from ray import serve

from reg.attributes.model import Model
from reg.attributes.tagger import Judge
from reg.corpus.pairs import Dialogue
from reg.errors import InputError
from reg.generation.jobs import Draft, Written
from reg.retrieval.index import CITED
from reg.safety.screen import Screen
from reg.serving.events import Ask, Drafted, Event, Failed, Finished, Piece
from reg.serving.metrics import Metrics
from reg.serving.refusals import Refusal
from reg.serving.schemas import Health, Steering
from reg.serving.settings import Settings
from reg.serving.shards import POLL_SECONDS, UNREACHABLE, answer_of, give_up

_ATTEMPTS = 3
_LONG_CHARACTERS = 2000
_RECOUNT_SECONDS = 15
"""Asking Serve for its status takes a tenth of a second of CPU, so while all is well it is seldom asked."""


class Service:
    """The screen runs here, so that a person in crisis is answered even when the generators are full or gone."""

    def __init__(self, settings: Settings, generation: Any, shards: Sequence[Any]) -> None:
        self.settings, self.metrics, self.draining = settings, Metrics(), False
        self.in_flight = self.queued = 0
        """Requests to any route of /v1, and those of them that are with the generators."""
        self._whole, self._stream = generation.whole, generation.stream.options(stream=True)
        self._shards, self._screen = shards, Screen()
        self._versions: list[int | None] = [None] * len(shards)
        self._index_version, self._can_generate = settings.run.manifest.index_version, False
        self._recount_at = 0.0
        self._short, self._long, self._tagging = (ThreadPoolExecutor(1) for _ in range(3))
        self.metrics.queued.set_function(lambda: self.queued)
        self.metrics.missing_shards.set_function(lambda: self._versions.count(None))

    async def watch(self) -> None:
        """Keep up with the other deployments, so that a health check waits for none of them."""
        while True:
            self._versions = await asyncio.gather(*(answer_of(shard.version) for shard in self._shards))
            self._index_version = min(filter(None, self._versions), default=self._index_version)
            if not self._can_generate or time.monotonic() > self._recount_at:
                await self._count_generators()
            await asyncio.sleep(POLL_SECONDS)

    def health(self) -> Health:
        missing = [number for number, version in enumerate(self._versions) if version is None]
        up: Literal["degraded", "ok"] = "degraded" if missing else "ok"
        return Health(
            status="draining" if self.draining else up if self._can_generate else "loading",
            degraded=bool(missing),
            run_id=self.settings.run.manifest.run_id,
            index_version=self._index_version,
            missing_shards=missing,
        )

    def fingerprint(self, drafted: Drafted) -> str:
        return f"{drafted.run_id or self.settings.run.manifest.run_id}-index-{self._index_version}"

    def steering(self, drafted: Drafted) -> Steering:
        shown = self.settings.config.serve.exemplar_text
        exemplars = [one if shown else {name: one[name] for name in CITED} for one in drafted.behind["exemplars"]]
        return Steering.model_validate(drafted.behind | {"exemplars": exemplars, "crisis": drafted.crisis})

    async def events(self, ask: Ask, streamed: bool) -> AsyncIterator[list[Event]]:
        """`Drafted` waits for the first words, so that a failure to start can still set the status."""
        if await self._is_crisis(ask.dialogue):
            self.metrics.crises.inc()
            nothing = Drafted(Draft(ask.dialogue, {}, frozenset(), [], False).behind(), crisis=True)
            text, events = self.settings.config.crisis.message, list[Event]([nothing])
            for choice in range(len(ask.wishes)):
                events += [Piece(choice, text), Finished(choice, Written(text, "stop", 0, 0))]
            yield events
            return
        try:
            self.settings.run.check_request(ask.request, self.settings.llm is not None)
        except InputError as error:
            raise Refusal(400, str(error), "emotion") from None
        if self.queued >= self.settings.config.serve.max_queue:
            raise Refusal(429, "the queue is full; try again shortly", code="queue_full")
        self.queued += 1
        try:
            async for events in self._generated(ask, streamed):
                yield events
        finally:
            self.queued -= 1

    async def tag(self, messages: list[str], replies: list[str]) -> list[dict[str, Any]]:
        return await asyncio.get_running_loop().run_in_executor(
            self._tagging, lambda: self._judge.tag(messages, replies)
        )

    @cached_property
    def _judge(self) -> Judge:
        return Judge(Model.load(self.settings.run.folder / "tagger"), threads=1)

    async def _count_generators(self) -> None:
        with suppress(*UNREACHABLE):  # Serve's controller may be restarting, which stops no reply
            replicas = await asyncio.to_thread(_running_generators)
            self._can_generate, self._recount_at = replicas > 0, time.monotonic() + _RECOUNT_SECONDS
            self.metrics.replicas.set(replicas)

    async def _is_crisis(self, dialogue: Dialogue) -> bool:
        """A very long message takes a second to read, so those wait in a line of their own."""
        line = self._long if len(dialogue[-1]["content"]) > _LONG_CHARACTERS else self._short
        return (await asyncio.get_running_loop().run_in_executor(line, self._screen, [dialogue]))[0]

    async def _generated(self, ask: Ask, streamed: bool) -> AsyncIterator[list[Event]]:
        """If a replica dies before the client has seen a word, another takes the request."""
        for _ in range(_ATTEMPTS):
            call, held, started = (self._stream if streamed else self._whole).remote(ask), list[Event](), False
            try:
                async for events in call if streamed else _once(call):
                    if failed := next((event for event in events if isinstance(event, Failed)), None):
                        raise Refusal(failed.status, failed.message, retry_after=failed.retry_after)
                    held += events
                    if started or len(held) > 1 or not ask.wishes:
                        self.metrics.degraded.inc(isinstance(held[0], Drafted) and held[0].behind["degraded"])
                        started, ready, held = True, held, []
                        yield ready
                return
            except UNREACHABLE:
                if started:
                    break
            except BaseException:
                give_up(call)
                raise
        raise Refusal(503, "a generation replica went down during this request; send it again")


async def _once(call: Any) -> AsyncIterator[list[Event]]:
    yield await call


def _running_generators() -> int:
    application = serve.status().applications.get(serve.get_replica_context().app_name)
    generation = application and application.deployments.get("generation")
    return int(generation.replica_states.get("RUNNING", 0)) if generation else 0
