"""The two routes that reply, whoever writes: a fixed text, the run's generator, or an LLM behind the proxy."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError

from reg.errors import InputError
from reg.generation.writers.endpoint import Json
from reg.messages import Dialogue, Messages, dialogue_to_answer, salvaged_dialogue
from reg.reply.canned import canned_reply
from reg.reply.turn import ReplyRequest
from reg.serving import responses, schemas
from reg.serving.completions import completion
from reg.serving.proxy.forwarding import Forwarding
from reg.serving.proxy.purpose import is_prose
from reg.serving.proxy.upstream import Upstream, with_first
from reg.serving.proxy.wire import ChatWire, ResponsesWire
from reg.serving.refusals import Refusal, invalid
from reg.serving.schemas import MODEL
from reg.serving.service import Service

RISK_HEADER = "X-REG-Risk"
READER_HEADER = "X-REG-Reader"
_READERS = {"person": True, "program": False}
Body = TypeVar("Body", bound=BaseModel)


class Replier:
    def __init__(self, service: Service) -> None:
        self._service = service
        settings = service.settings
        self.upstream = settings.llm and Upstream(settings.llm, settings.config.llm)

    async def __call__(self, http: Request, is_responses: bool) -> Response:
        """Screen before anything is validated, so that an invalid field cannot keep the crisis reply from anyone."""
        body = await json_body(http)
        messages = responses.messages_of(body) if is_responses else body.get("messages")
        dialogue = recent_dialogue(messages)
        verdict = await self._service.screen(dialogue)
        request = ReplyRequest(dialogue, verdict=verdict)
        instructions = _instructions(messages)
        stated = http.headers.get(READER_HEADER, "").lower()
        is_for_person = not self.upstream or _READERS.get(stated, is_prose(body, dialogue, instructions))
        if self.upstream and is_responses:
            body = responses.without_fixed_links(body)
        may_answer = is_for_person and self._service.settings.config.serve.mode != "observe"

        if self.upstream and not (may_answer and self._has_fixed_reply(request, body)):
            source = self._forwarded(
                self.upstream, http, body, request, is_responses, is_for_person, bool(instructions)
            )
        else:
            if verdict.risk or self.upstream:
                asked = schemas.ChatRequest.salvaged(
                    body | ({"stream_options": {"include_usage": True}} if is_responses else {})
                )
                request = replace(request, params=asked.sampling_params(()))
            else:
                asked, request = await self._validated(
                    http, responses.as_chat_request(body) if is_responses else body, request
                )
            source = completion(self._service, asked, request)
            if is_responses:
                source = responses.from_chat(source, body | {"stream": asked.stream}, is_fixed=bool(self.upstream))
            body = {"stream": asked.stream}

        first = await anext(source)  # until now, a failure can still set the status
        headers = {RISK_HEADER: verdict.risk} if verdict.risk else {}
        if not body.get("stream"):
            await source.aclose()
            return Response(json.dumps(first), media_type="application/json", headers=headers)
        if self.upstream:
            http.state.deadline.reschedule(None)  # a long answer may go on while the LLM keeps sending
        events = _server_sent(with_first(first, source), is_responses)
        return StreamingResponse(
            events, media_type="text/event-stream", headers=headers | {"Cache-Control": "no-store"}
        )

    def _has_fixed_reply(self, request: ReplyRequest, body: Json) -> bool:
        courtesies = self._service.settings.config.llm.courtesies and not (
            body.get("attributes") or body.get("emotion")
        )
        return bool((request.verdict and request.verdict.risk) or canned_reply(request, courtesies))

    async def _validated(
        self, http: Request, body: Json, screened: ReplyRequest
    ) -> tuple[schemas.ChatRequest, ReplyRequest]:
        asked = validated(schemas.ChatRequest, body)
        if asked.model != MODEL:
            raise unknown_model(asked.model)
        if not self._service.settings.run.has_generator:
            raise Refusal(400, "this run only retrieves; use /v1/retrieve, or serve it with --llm-url and --llm-model")
        dialogue, instructions = dialogue_of(asked.messages)
        where = await self._service.where(asked.where, http.state.where)
        params = asked.sampling_params(instructions)
        return asked, replace(screened, dialogue=dialogue, steering=asked.steering, params=params, where=where)

    async def _forwarded(
        self,
        upstream: Upstream,
        http: Request,
        body: Json,
        screened: ReplyRequest,
        is_responses: bool,
        is_for_person: bool,
        has_instructions: bool,
    ) -> AsyncGenerator[Json, None]:
        own_fields = schemas.Steered.model_fields
        asked = validated(schemas.Steered, {name: body[name] for name in own_fields if name in body})
        where = await self._service.where(asked.where, http.state.where)
        forwarded = {name: value for name, value in body.items() if name not in own_fields}
        if forwarded.get("model") in (None, MODEL):
            assert self._service.settings.llm
            forwarded["model"] = self._service.settings.llm.model
        if screened.verdict and screened.verdict.risk:
            self._service.metrics.risks.labels(screened.verdict.risk).inc()
        # What is malformed goes on untouched, for the LLM's server to refuse in its own words.
        items = forwarded.get("input" if is_responses else "messages")
        has_user = isinstance(items, list) and any(isinstance(m, dict) and m.get("role") == "user" for m in items)
        has_user = (has_user or (is_responses and isinstance(items, str))) and bool(screened.dialogue)
        is_for_person &= isinstance(items, list) or is_responses
        request = replace(screened, dialogue=screened.dialogue * has_user, steering=asked.steering, where=where)
        wire = ResponsesWire if is_responses else ChatWire
        forwarding = Forwarding(self._service, upstream, wire, forwarded, request, is_for_person, has_instructions)
        with self._service.queued():
            async with aclosing(forwarding.messages()) as source:
                async for message in source:
                    yield message


async def json_body(http: Request) -> Json:
    try:
        body = json.loads(await http.body())
    except (ValueError, RecursionError):
        raise Refusal(400, "the body must be a JSON object, sent as Content-Type: application/json") from None
    return body if isinstance(body, dict) else {"messages": body}


def validated(kind: type[Body], body: Json) -> Body:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise invalid(error.errors()[0]) from None


def recent_dialogue(messages: Any) -> Dialogue:
    return salvaged_dialogue(messages[-schemas.MAX_MESSAGES :] if isinstance(messages, list) else messages)


def dialogue_of(messages: Messages) -> tuple[Dialogue, tuple[str, ...]]:
    try:
        return dialogue_to_answer(messages)
    except InputError as error:
        raise Refusal(400, str(error), "messages") from None


def unknown_model(name: str) -> Refusal:
    return Refusal(404, f"there is no model {name[:80]!r}; the one here is {MODEL!r}", "model", "model_not_found")


def _instructions(messages: Any) -> list[str]:
    listed = messages[: schemas.MAX_MESSAGES] if isinstance(messages, list) else []
    systems = [m for m in listed if isinstance(m, dict) and m.get("role") in ("system", "developer")]
    return [text["content"] for message in systems for text in salvaged_dialogue([message | {"role": "user"}])]


async def _server_sent(source: AsyncGenerator[Json, None], is_responses: bool) -> AsyncIterator[str]:
    async with aclosing(source):
        async for message in source:
            name = f"event: {json.dumps(str(message.get('type')))[1:-1]}\n" if is_responses else ""
            yield f"{name}data: {json.dumps(message)}\n\n"
    if not is_responses:
        yield "data: [DONE]\n\n"
