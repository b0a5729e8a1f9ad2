"""Chat messages in OpenAI's format, and the dialogue that they hold."""

from ast import literal_eval
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from reg.errors import InputError, first_problem

Dialogue = list[dict[str, str]]
SIDES = ("user", "assistant")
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
        """Add `content` to a tool call that has none. Any other message without it fails validation."""
        calls_tool = isinstance(value, dict) and ("tool_calls" in value or "function_call" in value)
        return {"content": None} | value if calls_tool else value

    @property
    def text(self) -> str:
        return join_texts(part.text for part in self.content)


Messages = list[Annotated[Message, BeforeValidator(Message.with_content)]]
_MESSAGES = TypeAdapter(Messages)


def join_texts(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts)).strip()


def merge_turns(turns: Iterable[tuple[Any, ...]]) -> Dialogue:
    """Build a dialogue from tuples that start with a side and a text, merging consecutive turns of the same side."""
    return [
        {"role": side, "content": "\n".join(turn[1] for turn in group)} for side, group in groupby(turns, itemgetter(0))
    ]


def to_dialogue(messages: Iterable[Message]) -> Dialogue:
    """Return the user's and the assistant's messages as a dialogue, leaving out system and tool messages."""
    return merge_turns((message.role, text) for message in messages if message.role in SIDES and (text := message.text))


def parse_messages(messages: Any) -> list[Message]:
    try:
        return _MESSAGES.validate_python(messages)
    except ValidationError as error:
        raise InputError(f"expected a list of messages with role and content ({first_problem(error)})") from None


GivenContext = str | Iterable[Mapping[str, Any]]


def context_dialogue(context: str | Iterable[Message]) -> Dialogue:
    """Return the context of a pair as a dialogue. A text becomes one message from the user."""
    return [{"role": "user", "content": context}] if isinstance(context, str) else to_dialogue(context)


def parse_pairs(contexts: Iterable[GivenContext], replies: Iterable[str]) -> tuple[list[Dialogue], list[str]]:
    """Validate the pairs that a caller wants judged."""
    if any(isinstance(given, str) or not isinstance(given, Iterable) for given in (contexts, replies)):
        raise InputError("contexts and replies must be lists: wrap a single text in [ ]")
    dialogues = [
        context_dialogue(context if isinstance(context, str) else parse_messages(context)) for context in contexts
    ]
    replies = list(replies)
    if len(dialogues) != len(replies):
        raise InputError(f"got {len(dialogues)} contexts and {len(replies)} replies; each reply needs one context")
    for number, reply in enumerate(replies):
        if not isinstance(reply, str):
            raise InputError(f"replies[{number}] is {type(reply).__name__}; each reply must be a text")
    return dialogues, [reply.encode(errors="replace").decode() for reply in replies]


def dialogue_to_answer(messages: list[Message]) -> tuple[Dialogue, tuple[str, ...]]:
    """Return the dialogue, which must end with the user's message, and the texts of the system messages."""
    dialogue = to_dialogue(messages)
    if not dialogue or dialogue[-1]["role"] != "user":
        raise InputError("nothing to reply to: the dialogue must end with a message from the user that has text")
    system_messages = [message for message in messages if message.role in ("system", "developer")]
    return dialogue, tuple(message.text for message in system_messages if message.text)


def fingerprint(dialogue: Dialogue) -> int:
    """Return a hash of the dialogue's texts. It is comparable only within one process."""
    return hash(tuple(message["content"] for message in dialogue))


def _as_messages(context: Any) -> Any:
    """Convert a context to messages. It may be messages, alternating texts that end with the user's, or one text.

    A list may also come as a string in JSON or Python syntax, as a table's cell holds it.
    """
    if isinstance(context, str) and context.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            context = literal_eval(context) if "'" in context[:3] else from_json(context)
    items = context if isinstance(context, list) else [str(context or "")]
    return [
        {"role": "user" if (len(items) - n) % 2 else "assistant", "content": item} if isinstance(item, str) else item
        for n, item in enumerate(items)
    ]


Context = Annotated[list[Message], BeforeValidator(_as_messages)]


def salvaged_dialogue(messages: Any) -> Dialogue:
    """Recover the dialogue up to the user's last message, however malformed the input is, for the crisis screen."""
    turns = []
    role = ""
    for message in messages if isinstance(messages, list | tuple) else [messages]:
        fields = message if isinstance(message, Mapping) else {"role": "user", "content": message}
        role = str(fields.get("role")).strip().lower()
        content = fields.get("content")
        parts = content if isinstance(content, list) else [content]
        texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
        text = join_texts(text for text in texts if isinstance(text, str)).encode(errors="replace").decode()
        if text and role not in ("system", "developer", "tool", "function"):
            turns.append(("assistant" if role == "assistant" else "user", text))
    if role == "user" and turns and turns[-1][0] == "assistant":
        turns.append(("user", "..."))  # a turn with no text, such as a photo
    dialogue = merge_turns(turns)
    return dialogue[:-1] if dialogue and dialogue[-1]["role"] == "assistant" else dialogue


def asks(dialogue: Dialogue) -> bool:
    """Return whether the last message is marked as a question."""
    return "?" in dialogue[-1]["content"]
