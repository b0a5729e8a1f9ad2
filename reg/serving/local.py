"""The whole service in one process, with no Ray."""

import asyncio
from collections.abc import Callable, Sequence
from types import FrameType

import numpy as np
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reg.retrieval.filters import Where
from reg.retrieval.index import Excluded, Found
from reg.runtime.progress import say
from reg.runtime.workers import limit_threads
from reg.serving import api
from reg.serving.live_shard import LiveShard
from reg.serving.service import Service
from reg.serving.settings import Settings
from reg.serving.worker import Worker


def serve_locally(settings: Settings, host: str, port: int, on_ready: Callable[[], None]) -> None:
    say("Loading the run")
    if settings.config.serve.threads > 1:
        limit_threads(settings.config.serve.threads)
    _Server(Service(settings, LocalBackend(settings)), host, port, on_ready).run()


class LocalBackend:
    """A backend that holds the reply pipeline and all the shards in this process."""

    def __init__(self, settings: Settings) -> None:
        run = settings.run
        self._live = LiveShard(run.folder, run.manifest.run_id)
        self.events = Worker(settings, shards=self).events

    def find(
        self, queries: np.ndarray, k: int, exclude: Sequence[Excluded], filters: Sequence[Where] = ()
    ) -> tuple[list[list[Found]], bool]:
        return self._live.index.find(queries, k, exclude, filters)

    async def shard_versions(self) -> list[int | None]:
        return [self._live.version]

    async def replicas(self) -> int:
        return 1


class _Server(uvicorn.Server):
    """A server that, on SIGTERM or Ctrl-C, keeps answering health checks until the requests in flight are done."""

    def __init__(self, service: Service, host: str, port: int, on_ready: Callable[[], None]) -> None:
        app = _CancelOnDisconnect(api.create(service))
        super().__init__(uvicorn.Config(app, host, port, log_level="warning", access_log=False, proxy_headers=False))
        self._service = service
        self._on_ready = on_ready

    async def main_loop(self) -> None:
        watching = asyncio.ensure_future(self._service.watch())
        await asyncio.sleep(0)  # let `watch` poll the backend once
        self._on_ready()
        await super().main_loop()
        watching.cancel()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or (self._service.draining and not self._service.in_flight)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._service.draining:
            self.should_exit = self.force_exit = True
        else:
            say("Finishing the requests in hand")
            self._service.draining = True


class _CancelOnDisconnect:
    """Stops work on a request whose client has left, as Ray Serve does by itself."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        messages = asyncio.Queue[Message](maxsize=1)
        handling = asyncio.ensure_future(self._app(scope, messages.get, send))

        async def listen() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await messages.put(message)

        listening = asyncio.ensure_future(listen())
        try:
            await asyncio.wait([handling, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            handling.cancel()
        await asyncio.wait([handling])
        if not handling.cancelled():
            handling.result()
