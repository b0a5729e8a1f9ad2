"""The routes."""

import base64
import hashlib
import re
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, StreamingResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from reg.attributes.emotions import NAMED
from reg.corpus.pairs import Dialogue, Messages, awaiting_reply, spoken
from reg.errors import InputError
from reg.serving import schemas
from reg.serving.events import Ask, Drafted, Event, Finished, Piece
from reg.serving.guard import Guard
from reg.serving.refusals import Refusal
from reg.serving.schemas import MODEL
from reg.serving.service import Service
from reg.serving.settings import Settings


def create(service: Service) -> FastAPI:
    # FastAPI's own telemetry would export the messages of exceptions, which can quote a user.
    app = FastAPI(
        title="REG",
        summary="Empathetic replies, behind OpenAI's API.",
        version=version("reg-dialogue"),
        telemetry={"logs": False, "tracing": False, "metrics": False},
    )
    app.add_middleware(Guard, service=service)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _not_served)
    # The guard checks the key. This only tells the OpenAPI docs about it.
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))])
    model = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "reg"}
    model["intention"] = service.settings.run.manifest.intention
    page, policy = _page(service.settings)

    @v1.post("/chat/completions", response_model=schemas.Completion)
    async def chat(body: schemas.ChatRequest) -> Any:
        """Reply to a dialogue. With `stream`, the answer is server-sent events, and the first chunk holds `reg`."""
        _check_model(body.model)
        dialogue, instructions = _dialogue(body.messages)
        source = service.events(Ask(dialogue, body.request, body.wishes(instructions)), bool(body.stream))
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": MODEL}
        first = await anext(source)
        drafted = first[0]
        assert isinstance(drafted, Drafted)
        head["system_fingerprint"] = service.fingerprint(drafted)
        if body.stream:
            chunks = _chunks(service, body, head, first, source)
            return StreamingResponse(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-store"})
        rest = first + [event async for events in source for event in events]
        finished = sorted((event for event in rest if isinstance(event, Finished)), key=lambda event: event.choice)
        choices = [
            {"index": one.choice, "message": {"content": one.written.text}, "finish_reason": one.written.finish_reason}
            for one in finished
        ]
        return head | {"choices": choices, "usage": _usage(finished), "reg": service.steering(drafted)}

    @v1.post("/retrieve")
    async def retrieve(body: schemas.RetrieveRequest) -> schemas.Steering:
        """The planned levels and the best `k` exemplars for a dialogue. If `crisis` is set there are none."""
        ask = Ask(_dialogue(body.messages)[0], body.request, k=body.k)
        [[drafted]] = [events async for events in service.events(ask, streamed=False)]
        assert isinstance(drafted, Drafted)
        return service.steering(drafted)

    @v1.post("/tag")
    async def tag(body: schemas.TagRequest) -> schemas.Tags:
        """The four attributes of each reply, by the run's tagger."""
        dialogues = [[{"content": one}] if isinstance(one, str) else spoken(one) for one in body.contexts]
        messages = [dialogue[-1]["content"] if dialogue else "" for dialogue in dialogues]
        return schemas.Tags(data=await service.tag(messages, body.replies))

    @v1.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @v1.get("/models/{name}")
    async def one_model(name: str) -> dict[str, Any]:
        _check_model(name)
        return model

    @app.get("/healthz", responses={503: {"model": schemas.Health}})
    async def health(response: Response) -> schemas.Health:
        """200 while the service can reply, even degraded; 503 while it is loading or draining."""
        state = service.health()
        response.status_code = 200 if state.status in ("ok", "degraded") else 503
        return state

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/", include_in_schema=False)
    async def chat_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    app.include_router(v1)
    return app


async def _chunks(
    service: Service, body: schemas.ChatRequest, head: dict[str, Any], events: list[Event], source: Any
) -> AsyncIterator[bytes]:
    with_usage, finished = body.stream_options and body.stream_options.include_usage, []

    def chunk(choices: list[dict[str, Any]], **more: Any) -> bytes:
        fields = (
            head | {"object": "chat.completion.chunk", "choices": choices} | ({"usage": None} if with_usage else {})
        )
        return b"data: " + to_json(fields | more) + b"\n\n"

    def choice(index: int, reason: str | None = None, **delta: str) -> dict[str, Any]:
        return {"index": index, "delta": delta, "finish_reason": reason, "logprobs": None}

    def spelt(event: Event) -> bytes:
        match event:
            case Drafted():
                openings = [choice(index, role="assistant", content="") for index in range(body.n or 1)]
                return chunk(openings[:1], reg=service.steering(event)) + b"".join(chunk([one]) for one in openings[1:])
            case Piece():
                return chunk([choice(event.choice, content=event.text)])
        assert isinstance(event, Finished)
        finished.append(event)
        return chunk([choice(event.choice, event.written.finish_reason)])

    async with aclosing(source):
        yield b"".join(map(spelt, events))
        async for more in source:
            yield b"".join(map(spelt, more))
    yield (chunk([], usage=_usage(finished)) if with_usage else b"") + b"data: [DONE]\n\n"


def _usage(finished: list[Finished]) -> dict[str, int]:
    prompt, completion = finished[0].written.prompt_tokens, sum(one.written.completion_tokens for one in finished)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _dialogue(messages: Messages) -> tuple[Dialogue, tuple[str, ...]]:
    try:
        return awaiting_reply(messages)
    except InputError as error:
        raise Refusal(400, str(error), "messages") from None


def _check_model(name: str) -> None:
    if name != MODEL:
        raise Refusal(404, f"there is no model {name[:80]!r}; the one here is {MODEL!r}", "model", "model_not_found")


def _invalid(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    problem = error.errors()[0]
    param = ".".join(str(step) for step in problem["loc"][1:])[:200].encode(errors="replace").decode()
    message = problem["msg"].removeprefix("Value error, ").encode(errors="replace").decode()[:500]
    if problem["type"] == "extra_forbidden":
        return Refusal(400, f"{param} is not supported; leave it out", param, "unsupported_parameter").response()
    if problem["type"] == "json_invalid" or not (param or problem["type"] == "value_error"):
        return Refusal(400, "the body must be a JSON object, sent as Content-Type: application/json").response()
    return Refusal(400, f"{param}: {message}" if param else message, param or None).response()


def _not_served(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return Refusal(error.status_code, f"{error.detail}; /docs lists the routes and what they take").response()


def _page(settings: Settings) -> tuple[str, str]:
    """The chat page, and a policy that lets nothing run or load but its own script and style."""
    page = Path(__file__).with_name("chat.html").read_text("utf-8")
    emotions = NAMED if settings.llm or settings.run.was_tuned("affect") else ()
    page = page.replace("<body>", f'<body data-emotions="{" ".join(emotions)}">')
    if settings.run.manifest.intention:
        page = page.replace('id="intention" hidden', 'id="intention"')
    hashes = {
        tag: base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    }
    own = "; ".join(f"{tag}-src 'sha256-{digest}'" for tag, digest in hashes.items())
    return page, f"default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; {own}"
