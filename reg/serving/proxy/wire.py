"""What the proxy needs to know of an API's JSON: where the texts are, and how to replace them."""

from collections import defaultdict
from typing import Any, Protocol

from reg.generation.guidance import with_guidance
from reg.generation.writers.content import joined_parts, split_thinking
from reg.generation.writers.endpoint import CHAT, Json

_FILTERED = {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}


class Wire(Protocol):
    """One instance serves one answer. Choices are known by their numbers."""

    route: str

    def guided(self, body: Json, guidance: str, as_system: bool) -> Json: ...

    def texts(self, answer: Json, tidy: bool) -> dict[int, str]:
        """Return each choice's reply. With `tidy`, thinking is moved out of the answer's content."""

    def replace(self, answer: Json, choice: int, text: str, is_withheld: bool) -> None: ...

    def pieces(self, event: Json, tidy: bool) -> dict[int, str]:
        """Return the text that a streamed event adds to each choice."""

    def pauses(self, event: Json) -> set[int]:
        """Return the choices whose text is complete with this event, at least for now."""

    def is_last(self, event: Json) -> bool: ...

    def rewrite(self, event: Json, choice: int, piece: str, whole: str, is_withheld: bool) -> None:
        """Make an event add `piece` to a choice, or say that its text is `whole`, whichever it does."""

    def calls_tool(self, message: Json) -> bool:
        """Return whether an answer or an event calls a tool."""


class ChatWire:
    route = CHAT

    def __init__(self) -> None:
        self._streamed: dict[int, str] = defaultdict(str)
        self._shown: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))

    def guided(self, body: Json, guidance: str, as_system: bool) -> Json:
        return body | {"messages": with_guidance(body["messages"], guidance, as_system)}

    def texts(self, answer: Json, tidy: bool) -> dict[int, str]:
        texts = {}
        for number, choice in enumerate(answer["choices"]):
            message = choice["message"]
            thinking, texts[number] = split_thinking(joined_parts(message.get("content")))
            if tidy and (thinking or isinstance(message.get("content"), list)):
                message |= {"content": texts[number]} | ({"reasoning_content": thinking} if thinking else {})
        if not texts:
            raise ValueError
        return texts

    def replace(self, answer: Json, choice: int, text: str, is_withheld: bool) -> None:
        replaced = answer["choices"][choice]
        replaced["message"]["content"] = text
        if is_withheld:
            _withhold(replaced)

    def pieces(self, event: Json, tidy: bool) -> dict[int, str]:
        pieces = {}
        for number, choice in _choices(event).items():
            delta = choice.get("delta") or {}
            self._streamed[number] += (content := joined_parts(delta.get("content")))
            streamed = self._streamed[number]
            thinking, reply = split_thinking(streamed, is_whole=False)
            if choice.get("finish_reason") and not (thinking or reply):
                thinking, reply = split_thinking(streamed)
            thought, said = self._shown[number]
            self._shown[number] = (len(thinking), len(reply))
            pieces[number] = reply[said:]
            if tidy and (pieces[number] != content or isinstance(delta.get("content"), list)):
                more = {"reasoning_content": thinking[thought:]} if thinking[thought:] else {}
                choice["delta"] = delta | {"content": pieces[number]} | more
        return pieces

    def pauses(self, event: Json) -> set[int]:
        return {n for n, choice in _choices(event).items() if choice.get("finish_reason") or _has_call(choice)}

    def is_last(self, event: Json) -> bool:
        return any(choice.get("finish_reason") for choice in _choices(event).values())

    def rewrite(self, event: Json, choice: int, piece: str, whole: str, is_withheld: bool) -> None:
        if rewritten := _choices(event).get(choice):
            rewritten["delta"] = (rewritten.get("delta") or {}) | {"content": piece}
            if is_withheld:
                _withhold(rewritten)

    def calls_tool(self, message: Json) -> bool:
        return any(map(_has_call, message.get("choices") or ()))


def _choices(event: Json) -> dict[int, Json]:
    """Azure sends chunks with no choice."""
    return {choice.get("index") or 0: choice for choice in event.get("choices") or ()}


def _has_call(choice: Json) -> bool:
    message = choice.get("message") or choice.get("delta") or {}
    return bool(message.get("tool_calls") or message.get("function_call"))


def _withhold(choice: Json) -> None:
    choice["logprobs"] = None
    if choice.get("finish_reason") in ("stop", "length"):
        choice["finish_reason"] = "content_filter"


class ResponsesWire:
    """A response has one choice, whose text may lie in several parts."""

    route = "responses"

    def __init__(self) -> None:
        self._streamed = ""
        self._shown = 0

    def guided(self, body: Json, guidance: str, as_system: bool) -> Json:
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        return body | {"input": with_guidance(items, guidance, as_system, "input_text")}

    def texts(self, answer: Json, tidy: bool) -> dict[int, str]:
        parts = _text_parts(answer["output"])
        replies = [split_thinking(part["text"])[1] for part in parts]
        for part, reply in zip(parts, replies, strict=True) if tidy else ():
            part["text"] = reply
        return {0: "".join(replies)}

    def replace(self, answer: Json, choice: int, text: str, is_withheld: bool) -> None:
        _set_text(_text_parts(answer["output"]), text)
        answer.pop("output_text", None)
        answer |= _FILTERED if is_withheld else {}

    def pieces(self, event: Json, tidy: bool) -> dict[int, str]:
        if event["type"] != "response.output_text.delta":
            for part in _parts_in(event) if tidy and self._shown < len(self._streamed) else ():
                part["text"] = split_thinking(part["text"])[1]
            return {0: ""}
        self._streamed += event["delta"]
        piece = split_thinking(self._streamed, is_whole=False)[1][self._shown :]
        self._shown += len(piece)
        event |= {"delta": piece} if tidy else {}
        return {0: piece}

    def pauses(self, event: Json) -> set[int]:
        return {0} if event["type"].endswith(".done") or self.is_last(event) else set()

    def is_last(self, event: Json) -> bool:
        return event["type"] in ("response.completed", "response.incomplete", "response.failed", "error")

    def rewrite(self, event: Json, choice: int, piece: str, whole: str, is_withheld: bool) -> None:
        if event["type"] == "response.output_text.delta":
            event |= {"delta": piece, "logprobs": []}
        elif self.pauses(event):
            _set_text(_parts_in(event), whole)
            if is_withheld and event["type"] == "response.completed":
                event |= {"type": "response.incomplete", "response": event["response"] | _FILTERED}

    def calls_tool(self, message: Json) -> bool:
        return any(item["type"].endswith("_call") for item in message.get("response", message).get("output") or ())


def _parts_in(event: Json) -> list[Json]:
    """Return the objects in an event that hold a finished `text`."""
    if event["type"] == "response.output_text.done":
        return [event]
    part = [{"type": "message", "content": [event["part"]]}] if "part" in event else []
    return _text_parts([*part, event.get("item", {}), *event.get("response", {}).get("output", ())])


def _text_parts(items: list[Any]) -> list[Json]:
    messages = (item for item in items if item.get("type") == "message")
    return [part for message in messages for part in message["content"] if part["type"] == "output_text"]


def _set_text(parts: list[Json], text: str) -> None:
    for number, part in enumerate(parts):
        part |= {"text": "" if number else text, "annotations": [], "logprobs": []}
