"""Messages, and the context and reply pairs that a conversation yields."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from reg.errors import InputError, first_problem

Dialogue = list[dict[str, str]]
Pair = dict[str, Any]

# Each pair repeats its context, so a conversation's size as pairs is quadratic in its length.
MAX_MESSAGES = 2000

PAIR = pa.schema(
    {
        "conversation_id": pa.string(),
        "turn": pa.int64(),
        "context": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "reply": pa.string(),
    }
)

Folded = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Text = Annotated[str, Field(min_length=0)]  # the constraint makes pydantic refuse lone surrogates


class Part(BaseModel):
    type: str = "text"
    text: Text = ""


def _as_parts(content: Any) -> Any:
    if content is None or isinstance(content, str):
        return [{"text": content or ""}]
    if not isinstance(content, list):
        raise ValueError("should be a text, null or a list of parts")
    return content


class Message(BaseModel):
    """A message as OpenAI's chat format has it."""

    role: Annotated[Literal["user", "assistant", "system", "developer", "tool", "function"], Folded]
    content: Annotated[list[Part], BeforeValidator(_as_parts)]

    @classmethod
    def with_content(cls, value: Any) -> Any:
        """A call to a tool may leave `content` out. Any other message without it is a mistake."""
        calls_tool = isinstance(value, dict) and ("tool_calls" in value or "function_call" in value)
        return {"content": None} | value if calls_tool else value


Messages = list[Annotated[Message, BeforeValidator(Message.with_content)]]
_MESSAGES = TypeAdapter(Messages)


def spoken(messages: Iterable[Message], left_out: Counter[str]) -> Dialogue:
    """What the two sides said, with each run of one speaker merged. The rest is counted in `left_out`."""
    kept = []
    for message in messages:
        text = "\n".join(part.text for part in message.content if part.text).strip()
        if message.role not in ("user", "assistant"):
            left_out["system or tool messages"] += 1
        elif not text:
            left_out["messages without text"] += 1
        else:
            kept.append((message.role, text))
            left_out["parts that are not text"] += sum(p.type != "text" and not p.text for p in message.content)
    return [
        {"role": role, "content": "\n".join(text for _, text in run)}
        for role, run in groupby(kept, key=lambda said: said[0])
    ]


def parse_messages(messages: Any) -> Dialogue:
    try:
        return spoken(_MESSAGES.validate_python(messages), Counter())
    except ValidationError as error:
        raise InputError(f"expected a list of messages with role and content ({first_problem(error)})") from None


def parse_dialogue(messages: Any) -> Dialogue:
    """A dialogue that awaits a reply."""
    dialogue = parse_messages(messages)
    if not dialogue or dialogue[-1]["role"] != "user":
        raise InputError("nothing to reply to: the dialogue must end with a message from the user that has text")
    return dialogue


def fingerprint(dialogue: Dialogue) -> int:
    """For finding equal dialogues within one process."""
    return hash(tuple(message["content"] for message in dialogue))


def pairs_of(
    conversation_id: str, messages: Iterable[Message], emotion: str | None, where: str, left_out: Counter[str]
) -> Iterator[Pair]:
    """A pair for each reply of the assistant. An opening greeting is context, never a reply."""
    dialogue = spoken(messages, left_out)
    if len(dialogue) > MAX_MESSAGES:
        raise InputError(f"{where}: {len(dialogue):,} messages, and the limit is {MAX_MESSAGES:,}; split it up")
    replies = [n for n, message in enumerate(dialogue) if n and message["role"] == "assistant"]
    if not replies:
        left_out["conversations without a reply"] += 1
    elif dialogue[-1]["role"] == "user":
        left_out["closing messages without a reply"] += 1
    for n in replies:
        pair = {"conversation_id": conversation_id, "turn": n + 1, "context": dialogue[:n]}
        yield pair | {"reply": dialogue[n]["content"], "emotion": emotion or None}
