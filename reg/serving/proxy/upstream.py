"""Sends a request upstream, in a form that the server takes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from reg.config.replying import Llm
from reg.errors import UpstreamError
from reg.generation.guidance import may_refuse_system_role
from reg.generation.writers.endpoint import CHAT, Client, Endpoint, Json, malformed_answer
from reg.serving import responses
from reg.serving.proxy.wire import ChatWire, Wire

_NO_SUCH_ROUTE = (404, 405, 501)
_REMEMBERED_MODELS = 256


class Upstream:
    def __init__(self, endpoint: Endpoint, config: Llm) -> None:
        self._client = Client(endpoint, config)
        self._without_system_role = set[str]()
        self._has_responses = False
        """Whether the server is known to have the Responses API."""

    async def aclose(self) -> None:
        await self._client.aclose()

    async def pass_on(self, route: str, body: Json) -> Json:
        return await self._client.post(route, body)

    async def send(self, wire: Wire, body: Json, guidance: str) -> AsyncGenerator[Json, None]:
        """Yield the answer, or each event of a stream. Nothing is tried again once something has been yielded."""
        model = str(body["model"])
        as_system = model not in self._without_system_role
        try:
            source = await _begun(self._in_any_api(wire, wire.guided(body, guidance, as_system) if guidance else body))
        except UpstreamError as error:
            if not (guidance and as_system and may_refuse_system_role(error)):
                raise
            source = await _begun(self._in_any_api(wire, wire.guided(body, guidance, as_system=False)))
            if len(self._without_system_role) < _REMEMBERED_MODELS:
                self._without_system_role.add(model)
        async with aclosing(source):
            async for message in source:
                yield message

    async def _in_any_api(self, wire: Wire, body: Json) -> AsyncGenerator[Json, None]:
        """A server with no Responses API gets such a request as a chat completion."""
        try:
            source = await _begun(self._messages(wire.route, body))
            self._has_responses |= wire.route != CHAT
        except UpstreamError as error:
            is_unknown_route = error.status in _NO_SUCH_ROUTE or not (error.status or error.timed_out)
            if (
                isinstance(wire, ChatWire)
                or self._has_responses
                or not is_unknown_route
                or "model_not_found" in str(error)
            ):
                raise
            chat = await _begun(self._messages(CHAT, responses.as_chat_request(body)))
            source = responses.from_chat(chat, body)
        async with aclosing(source):
            async for message in source:
                yield message

    async def _messages(self, route: str, body: Json) -> AsyncGenerator[Json, None]:
        if not body.get("stream"):
            answer = await self._client.post(route, body)
            if route != CHAT and "output" not in answer:
                raise malformed_answer()
            yield answer
            return
        async with aclosing(self._client.events(route, body)) as events:
            async for event in events:
                if route != CHAT and "type" not in event:
                    raise malformed_answer()
                yield event


async def _begun(source: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
    """Wait for the first message, so that a failure to get it is raised here, and return them all."""
    if (first := await anext(source, None)) is None:
        raise malformed_answer()
    return with_first(first, source)


async def with_first(first: Json, rest: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
    async with aclosing(rest):
        yield first
        async for message in rest:
            yield message
