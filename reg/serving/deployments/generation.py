"""The generation deployment: each replica runs the reply pipeline, and asks the shards for exemplars."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from reg.reply.turn import ReplyRequest
from reg.serving.deployments.shards import RemoteIndex
from reg.serving.events import Event
from reg.serving.settings import Settings
from reg.serving.worker import Worker


class Generation:
    def __init__(self, settings: Settings, shards: Sequence[Any]) -> None:
        self._worker = Worker(settings, RemoteIndex(shards, settings.run))

    async def whole(self, request: ReplyRequest) -> list[Event]:
        return [event async for events in self._worker.events(request, streamed=False) for event in events]

    async def stream(self, request: ReplyRequest) -> AsyncIterator[list[Event]]:
        async with aclosing(self._worker.events(request, streamed=True)) as source:
            async for events in source:
                yield events
