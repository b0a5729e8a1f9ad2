"""The ingress deployment: the HTTP service, with the other deployments as its backend."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from ray import serve

from reg.reply.turn import ReplyRequest
from reg.serving import api
from reg.serving.deployments.shards import UNREACHABLE, cancel_call, result_or_none
from reg.serving.events import Event
from reg.serving.service import ReplicaLost, Service
from reg.serving.settings import Settings


class Ingress:
    def __init__(self, settings: Settings, generation: Any, shards: Sequence[Any]) -> None:
        replica = (
            serve.get_replica_context().replica_id.unique_id if settings.config.serve.ingress_replicas > 1 else None
        )
        self._service = Service(settings, _RemoteBackend(generation, shards), replica)
        self._watching = asyncio.ensure_future(self._service.watch())

    def __serve_build_asgi_app__(self) -> Any:
        return api.create(self._service)

    async def can_reply(self) -> bool:
        return self._service.health().status == "ok"

    async def drain(self) -> None:
        await self._service.drain()


class _RemoteBackend:
    """The service's backend on Ray Serve, which calls the generation and shard deployments."""

    def __init__(self, generation: Any, shards: Sequence[Any]) -> None:
        self._whole = generation.whole
        self._stream = generation.stream.options(stream=True)
        self._shards = shards

    async def events(self, request: ReplyRequest, streamed: bool) -> AsyncGenerator[list[Event], None]:
        call = (self._stream if streamed else self._whole).remote(request)
        try:
            if streamed:
                async for events in call:
                    yield events
            else:
                yield await call
        except UNREACHABLE:
            raise ReplicaLost from None
        except BaseException:
            cancel_call(call)
            raise

    async def shard_versions(self) -> list[int | None]:
        return await asyncio.gather(*(result_or_none(shard.version) for shard in self._shards))

    async def replicas(self) -> int | None:
        try:
            status = await asyncio.to_thread(serve.status)
        except UNREACHABLE:  # Serve's controller may be restarting, which stops no reply
            return None
        application = status.applications.get(serve.get_replica_context().app_name)
        generation = application and application.deployments.get("generation")
        return int(generation.replica_states.get("RUNNING", 0)) if generation else 0
