"""The HTTP routes of the service."""

import base64
import hashlib
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from reg.config.emotions import NAMED
from reg.reply.turn import ReplyRequest
from reg.serving import schemas
from reg.serving.guard import Guard
from reg.serving.index_routes import index_routes
from reg.serving.refusals import Refusal, invalid
from reg.serving.replying import RISK_HEADER, Replier, dialogue_of, json_body, recent_dialogue, unknown_model, validated
from reg.serving.schemas import MODEL
from reg.serving.service import Service
from reg.serving.settings import Settings


def create(service: Service) -> FastAPI:
    """Build the FastAPI app for a service."""
    replier = Replier(service)
    llm = service.settings.llm

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        if replier.upstream:
            await replier.upstream.aclose()

    # FastAPI's own telemetry would export the messages of exceptions, which can quote a user.
    app = FastAPIOffline(
        lifespan=lifespan,
        title="REG",
        summary="Empathetic replies, behind OpenAI's API.",
        version=version("reg-dialogue"),
        telemetry={"logs": False, "tracing": False, "metrics": False},
    )
    app.add_middleware(Guard, service=service)
    if origins := service.settings.config.serve.origins:
        options: Any = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": [RISK_HEADER, "Retry-After"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **options)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _not_served)
    # The guard checks the key. This only tells the OpenAPI docs about it.
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))])
    model = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "reg"}
    model["intention"] = service.settings.run.manifest.intention
    page, policy = _page(service.settings)

    @v1.post("/chat/completions", response_model=schemas.Completion, openapi_extra=_body(schemas.ChatRequest))
    async def chat(request: Request) -> Response:
        """Reply to a dialogue. In front of an LLM, any other field goes on to it, and its answer comes back."""
        return await replier(request, is_responses=False)

    @v1.post("/responses")
    async def respond(request: Request) -> Response:
        """The same, as OpenAI's Responses API has it."""
        return await replier(request, is_responses=True)

    if upstream := replier.upstream:

        @v1.post("/embeddings")
        @v1.post("/moderations")
        async def pass_on(request: Request) -> dict[str, Any]:
            """Passed on to the LLM's server untouched, since a client has one base URL for all its calls."""
            with service.queued():
                return await upstream.pass_on(request.url.path.rpartition("/")[2], await json_body(request))

    @v1.post("/retrieve", openapi_extra=_body(schemas.RetrieveRequest))
    async def retrieve(request: Request, response: Response) -> schemas.Explanation:
        """The planned levels and the best `k` exemplars for a dialogue. If `crisis` is set there are none."""
        body = await json_body(request)
        dialogue = recent_dialogue(body.get("messages"))
        wanted = ReplyRequest(dialogue, params=(), verdict=(verdict := await service.screen(dialogue)))
        if verdict.risk:
            response.headers[RISK_HEADER] = verdict.risk
        else:
            asked = validated(schemas.RetrieveRequest, body)
            where = await service.where(asked.where, request.state.where)
            dialogue, _ = dialogue_of(asked.messages)
            wanted = replace(wanted, dialogue=dialogue, steering=asked.steering, exemplars=asked.k, where=where)
        return service.explanation((await service.drafted(wanted)).draft, wanted.where)

    @v1.post("/tag")
    async def tag(body: schemas.PairsRequest) -> schemas.Rows:
        """The four attributes of each reply, by the run's tagger."""
        return schemas.Rows(data=await service.tag(body.dialogues, body.replies))

    @v1.post("/score")
    async def score(body: schemas.PairsRequest) -> schemas.Rows:
        """Each reply's empathy, six skills, relevance and harm, and whether its turn called for empathy."""
        return schemas.Rows(data=await service.score(body.dialogues, body.replies))

    @v1.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model, *([model | {"id": llm.model}] if llm and llm.model != MODEL else [])]}

    @v1.get("/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if name != MODEL and not llm:
            raise unknown_model(name)
        return model | {"id": name}

    @app.get("/healthz", responses={503: {"model": schemas.Health}})
    async def health(response: Response) -> schemas.Health:
        """200 while the service can reply, even degraded; 503 while it is loading or draining."""
        state = service.health()
        response.status_code = 200 if state.status in ("ok", "degraded") else 503
        return state

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/", include_in_schema=False)
    async def chat_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    v1.include_router(index_routes(service.settings))
    app.include_router(v1)
    return app


def _body(kind: type[BaseModel]) -> dict[str, Any]:
    """Describe the body of a route that validates it itself, after the screen."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(value: Any) -> Any:
        if isinstance(value, dict):
            value = definitions[value["$ref"].rpartition("/")[2]] if "$ref" in value else value
            return {name: inlined(inner) for name, inner in value.items()}
        return list(map(inlined, value)) if isinstance(value, list) else value

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(schema)}}}}


def _invalid(request: Request, error: Exception) -> Response:
    """Turn a validation error into a 400 response in OpenAI's format."""
    assert isinstance(error, RequestValidationError)
    problem = error.errors()[0]
    return invalid(problem | {"loc": problem["loc"][1:]}).response()


def _not_served(request: Request, error: Exception) -> Response:
    """Turn an HTTP error, such as an unknown route, into a response in OpenAI's format."""
    assert isinstance(error, HTTPException)
    return Refusal(error.status_code, f"{error.detail}; /docs lists the routes and what they take").response()


def _page(settings: Settings) -> tuple[str, str]:
    """Return the chat page, and a Content-Security-Policy that allows only the page's own script and style."""
    page = Path(__file__).with_name("chat.html").read_text("utf-8")
    emotions = NAMED if settings.llm or settings.run.was_tuned("affect") else ()
    page = page.replace("<body>", f'<body data-emotions="{" ".join(emotions)}">')
    if settings.run.manifest.intention:
        page = page.replace('id="intention" hidden', 'id="intention"')
    hashes = {
        tag: base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    }
    allowed = "; ".join(f"{tag}-src 'sha256-{digest}'" for tag, digest in hashes.items())
    return page, f"default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; {allowed}"
