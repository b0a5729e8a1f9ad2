"""Middleware that keeps web pages out and, on /v1 routes, enforces the keys, limits and deadline, and counts."""

import asyncio
import json
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reg.errors import UpstreamError
from reg.runtime.hosts import is_loopback
from reg.serving.access import KEY, check_page
from reg.serving.refusals import Refusal, log_without_text
from reg.serving.schemas import MAX_BODY_BYTES, MAX_FORWARDED_BYTES
from reg.serving.service import Service

_ROUTES = ("/v1/chat/completions", "/v1/models", "/v1/responses", "/v1/retrieve", "/v1/score", "/v1/tag")
_HEADROOM = 2
"""Requests beyond a full queue are still screened for a crisis, up to about this many times `max_queue` in all."""


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._settings = service.settings
        self._is_unguarded = not (service.settings.keys.filters or service.settings.no_auth)
        self._max_bytes = MAX_FORWARDED_BYTES if service.settings.llm else MAX_BODY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._is_unguarded and _is_on_loopback(scope):
            try:
                check_page(Headers(scope=scope), self._settings.config.serve.origins)
            except Refusal as refused:
                return await refused.response()(scope, receive, send)
        if scope["type"] != "http" or "/v1" not in scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")):
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        status = 0
        service = self._service

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        service.in_flight += 1
        try:
            self._admit(scope)
            async with asyncio.timeout(self._settings.deadline_seconds) as deadline:
                scope["state"]["deadline"] = deadline
                await self._app(scope, await _buffered(receive, self._max_bytes), send_and_record_status)
        except Exception as error:
            refusal = self._refusal(error)
            if status:  # a stream has begun, and can only end with the error
                event = refusal.body["error"] | {"type": "error"} if scope["path"].endswith("/responses") else {}
                await send(
                    {"type": "http.response.body", "body": f"data: {json.dumps(event | refusal.body)}\n\n".encode()}
                )
            else:
                await refusal.response()(scope, receive, send)
            status = refusal.status
        finally:
            service.in_flight -= 1
            label = next((route for route in _ROUTES if scope["path"].endswith(route)), "other")
            service.metrics.requests.labels(label, status or 499).inc()
            service.metrics.seconds.labels(label).observe(time.perf_counter() - started)

    def _admit(self, scope: Scope) -> None:
        """Raise a Refusal unless the request is authorised and within the limits."""
        headers = Headers(scope=scope)
        keys = self._settings.keys
        scope.setdefault("state", {})["where"] = keys.filter_of(headers, needs_admin="/v1/index" in scope["path"])
        # A deploy file or a running cluster may bind Serve to any address, so look at where this request came in.
        if self._is_unguarded and not _is_on_loopback(scope):
            raise Refusal(403, f"without {KEY} the service answers on loopback alone; its operator must set one")
        if self._service.draining:
            raise Refusal(503, "the service is stopping; send this to another")
        if self._service.in_flight > _HEADROOM * self._settings.config.serve.max_queue + 16:
            raise Refusal(429, "the queue is full; try again shortly", code="queue_full")
        if headers.get("content-length", "").isdecimal():
            _check_size(int(headers["content-length"]), self._max_bytes)

    def _refusal(self, error: BaseException) -> Refusal:
        """Return the Refusal to send for an error."""
        while isinstance(error, BaseExceptionGroup) or isinstance(
            error.__cause__, Refusal | UpstreamError
        ):  # as Starlette wraps it
            error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error
        if isinstance(error, TimeoutError):
            seconds = self._settings.deadline_seconds
            return Refusal(504, f"no reply within the deadline of {seconds:g} s; try again", code="timeout")
        if isinstance(error, UpstreamError):
            return Refusal.of_upstream(error)
        return error if isinstance(error, Refusal) else Refusal(500, log_without_text(error))


def _is_on_loopback(scope: Scope) -> bool:
    return is_loopback((scope.get("server") or [""])[0])


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(413, f"the body is above the limit of {limit // 2**20} MiB; send less of the history")


async def _buffered(receive: Receive, limit: int) -> Receive:
    """Read the whole body, checking its size since a chunked body states none. Return a `receive` that replays it."""
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        _check_size(len(body), limit)
        if not message.get("more_body"):
            break
    pending = [{**message, "body": bytes(body)}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay
