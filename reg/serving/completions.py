"""A reply that REG wrote or that is fixed, as a chat completion in OpenAI's format or as its chunks."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from reg.generation.writers.endpoint import Json
from reg.reply.turn import ReplyRequest
from reg.serving import schemas
from reg.serving.events import Drafted, Finished, Piece
from reg.serving.service import Service


async def completion(service: Service, body: schemas.ChatRequest, request: ReplyRequest) -> AsyncGenerator[Json, None]:
    """Run a request, and yield its completion, or each chunk of it."""
    common: Json = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.model}
    with_usage = body.stream_options and body.stream_options.include_usage
    explanation: Json = {}
    finished = []

    def chunk(index: int, reason: str | None = None, **delta: str) -> Json:
        choice = {"index": index, "delta": delta, "finish_reason": reason, "logprobs": None}
        return (
            common | {"object": "chat.completion.chunk", "choices": [choice]} | ({"usage": None} if with_usage else {})
        )

    async with aclosing(service.events(request, bool(body.stream))) as source:
        async for events in source:
            for event in events:
                if isinstance(event, Drafted):
                    common["system_fingerprint"] = service.fingerprint(event)
                    explanation = {"reg": service.explanation(event.draft, request.where).model_dump()}
                    for index in range(body.n or 1) if body.stream else ():
                        yield chunk(index, role="assistant", content="") | ({} if index else explanation)
                elif isinstance(event, Piece):
                    yield chunk(event.choice, content=event.text)
                elif isinstance(event, Finished):
                    finished.append(event)
                    if body.stream:
                        yield chunk(event.choice, event.completion.finish_reason)
    if not body.stream:
        choices = [_choice(event) for event in sorted(finished, key=lambda event: event.choice)]
        fields = common | {"choices": choices, "usage": _usage(finished)} | explanation
        yield schemas.Completion.model_validate(fields).model_dump()
    elif with_usage:
        yield chunk(0) | {"choices": [], "usage": _usage(finished)}


def _choice(event: Finished) -> dict[str, Any]:
    completion = event.completion
    return {"index": event.choice, "message": {"content": completion.text}, "finish_reason": completion.finish_reason}


def _usage(finished: list[Finished]) -> dict[str, int]:
    prompt = finished[0].completion.prompt_tokens
    completion = sum(event.completion.completion_tokens for event in finished)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
