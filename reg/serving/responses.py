"""OpenAI's Responses API in terms of chat completions: for REG's own writer, and for an LLM that has only those."""

import re
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count
from typing import Any

from reg.generation.writers.content import joined_parts
from reg.generation.writers.endpoint import MALFORMED, Json, malformed_answer
from reg.serving.refusals import Refusal

_RENAMED = {"max_output_tokens": "max_completion_tokens"}
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_TRANSLATED = ("input", "instructions", "tools", "tool_choice", "text", "reasoning", "stream_options")
_WITHOUT_EFFECT = ("store", "include", "truncation", "metadata")
_ECHOED: Json = {"instructions": None, "metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
_FIXED_ID = re.compile(r"resp_fixed_[0-9a-f]{16}_(.*)")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def messages_of(body: Json) -> list[Any]:
    """Return a request's instructions and input as chat messages. Items that have no such form are passed over."""
    items = body.get("input")
    messages: list[Any] = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in items if isinstance(items, list) else [{"role": "user", "content": items}]:
        if not isinstance(item, dict):
            messages.append(item)
        elif item.get("type") == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            if not (messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"):
                messages.append({"role": "assistant", "content": None})
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif item.get("type") == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": _content(item.get("output"))}
            )
        elif "role" in item:
            role = "system" if item["role"] == "developer" else item["role"]
            messages.append({"role": role, "content": _content(item.get("content"))})
    return messages


def _content(content: Any) -> Any:
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return content
    return list(map(_part, content))


def _part(part: Json) -> Json:
    details = {name: value for name, value in part.items() if name != "type"}
    if part.get("type") == "input_image":
        return {"type": "image_url", "image_url": {"url": details.pop("image_url", None), **details}}
    if part.get("type") == "input_file":
        return {"type": "file", "file": details}
    return {"type": "text", "text": part["text"]} if "text" in part else part


def as_chat_request(body: Json) -> Json:
    if name := next((name for name in _STATEFUL if body.get(name)), None):
        raise Refusal(400, f"{name} is not supported, as no response is stored here; send the whole input", name)
    chat = {
        _RENAMED.get(name, name): body[name]
        for name in body
        if name not in (*_TRANSLATED, *_WITHOUT_EFFECT, *_STATEFUL)
    }
    chat["messages"] = messages_of(body)
    try:
        if tools := body.get("tools"):
            if any(tool["type"] != "function" for tool in tools):
                raise Refusal(400, "tools other than functions are not supported; leave them out", "tools")
            chat["tools"] = list(map(_nested_function, tools))
        if choice := body.get("tool_choice"):
            chat["tool_choice"] = choice if isinstance(choice, str) else _nested_function(choice)
        if shape := (body.get("text") or {}).get("format"):
            chat["response_format"] = _nested_function(shape) if shape["type"] == "json_schema" else shape
        if effort := (body.get("reasoning") or {}).get("effort"):
            chat["reasoning_effort"] = effort
    except MALFORMED:
        raise Refusal(400, "tools, tool_choice, text or reasoning is not as the Responses API defines it") from None
    return chat | ({"stream_options": {"include_usage": True}} if body.get("stream") else {})


def _nested_function(flat: Json) -> Json:
    """Chat completions keep the details of a tool or a format under a key that is named for its type."""
    return {"type": flat["type"], flat["type"]: {name: value for name, value in flat.items() if name != "type"}}


def without_fixed_links(body: Json) -> Json:
    """An LLM's server knows nothing of REG's fixed replies, so a request that follows one follows the one before."""
    if not (link := _FIXED_ID.fullmatch(str(body.get("previous_response_id")))):
        return body
    rest = {name: value for name, value in body.items() if name != "previous_response_id"}
    return rest | ({"previous_response_id": link[1]} if link[1] else {})


async def from_chat(
    chat: AsyncGenerator[Json, None], request: Json, is_fixed: bool = False
) -> AsyncGenerator[Json, None]:
    """Yield the response for a chat completion or, for a stream of its chunks, the response's events."""
    builder = _ResponseBuilder(request)
    if is_fixed:
        builder.response["id"] = f"resp_fixed_{uuid.uuid4().hex[:16]}_{request.get('previous_response_id') or ''}"
    numbers = count()
    async with aclosing(chat):
        async for message in chat:
            if "error" in message:
                raise malformed_answer()
            for event in builder.take(message):
                if request.get("stream"):
                    yield event | {"sequence_number": next(numbers)}
    closing = list(builder.finish())
    for event in closing if request.get("stream") else ():
        yield event | {"sequence_number": next(numbers)}
    if not request.get("stream"):
        yield builder.response


class _ResponseBuilder:
    def __init__(self, request: Json) -> None:
        self.response: Json = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "status": "in_progress"}
        self.response |= {name: request.get(name) or default for name, default in _ECHOED.items()}
        self.response |= {"output": [], "error": None, "incomplete_details": None, "usage": None}
        self._items: dict[Any, tuple[int, Json]] = {}
        """The position and content of the text's item, and of each tool call's by its index."""
        self._reason: str | None = None

    def take(self, message: Json) -> Iterator[Json]:
        """Take a whole chat completion or one chunk of it, and yield the events that follow from it."""
        self.response |= {"reg": message["reg"]} if "reg" in message else {}
        if "model" not in self.response:
            self.response |= {"model": message.get("model") or "", "created_at": message.get("created") or 0}
            for kind in ("created", "in_progress"):
                yield {"type": f"response.{kind}", "response": self.response | {"output": []}}
        if usage := message.get("usage"):
            self.response["usage"] = _usage(usage)
        for choice in (message.get("choices") or ())[:1]:
            self._reason = choice.get("finish_reason") or self._reason or ("stop" if "message" in choice else None)
            delta = choice.get("message") or choice.get("delta") or {}
            if text := joined_parts(delta.get("content") or delta.get("refusal")):
                yield from self._add_text(text)
            for number, call in enumerate(delta.get("tool_calls") or ()):
                yield from self._add_call(call.get("index", number), call)

    def finish(self) -> Iterator[Json]:
        if not self._reason:
            raise malformed_answer()
        for key, (_, item) in self._items.items():
            item["status"] = "completed"
            if key == "text":
                [part] = item["content"]
                yield self._event("output_text.done", key, content_index=0, text=part["text"], logprobs=[])
                yield self._event("content_part.done", key, content_index=0, part=part)
            else:
                yield self._event("function_call_arguments.done", key, name=item["name"], arguments=item["arguments"])
            yield self._event("output_item.done", key, item=item)
        status = "incomplete" if self._reason in _INCOMPLETE else "completed"
        details = {"reason": _INCOMPLETE[self._reason]} if self._reason in _INCOMPLETE else None
        output = [item for _, item in self._items.values()]
        self.response |= {"status": status, "incomplete_details": details, "output": output}
        yield {"type": f"response.{status}", "response": self.response}

    def _add_text(self, text: str) -> Iterator[Json]:
        if "text" not in self._items:
            yield self._open(
                "text", {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": []}
            )
            part = {"type": "output_text", "text": "", "annotations": []}
            yield self._event("content_part.added", "text", content_index=0, part=dict(part))
            self._items["text"][1]["content"] = [part]
        self._items["text"][1]["content"][0]["text"] += text
        yield self._event("output_text.delta", "text", content_index=0, delta=text, logprobs=[])

    def _add_call(self, key: int, call: Json) -> Iterator[Json]:
        function = call.get("function") or {}
        if key not in self._items:
            names = {"id": f"fc_{uuid.uuid4().hex}", "call_id": call.get("id"), "name": function.get("name")}
            yield self._open(key, names | {"type": "function_call", "arguments": ""})
        if arguments := function.get("arguments"):
            self._items[key][1]["arguments"] += arguments
            yield self._event("function_call_arguments.delta", key, delta=arguments)

    def _open(self, key: Any, item: Json) -> Json:
        self._items[key] = (len(self._items), item | {"status": "in_progress"})
        return self._event("output_item.added", key, item=dict(self._items[key][1]))

    def _event(self, kind: str, key: Any, **fields: Any) -> Json:
        position, item = self._items[key]
        return {"type": f"response.{kind}", "output_index": position, "item_id": item["id"], **fields}


def _usage(usage: Json) -> Json:
    read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": 0} | (usage.get("prompt_tokens_details") or {}),
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": 0} | (usage.get("completion_tokens_details") or {}),
        "total_tokens": read + written,
    }
