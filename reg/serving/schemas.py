"""The bodies of requests and responses. What a request asks for is either honoured or refused by name."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from reg.attributes.emotions import parse_emotion
from reg.attributes.levels import parse_request
from reg.config.emotions import NAMED
from reg.generation.draft import Steering
from reg.generation.tasks import SamplingParams
from reg.messages import SIDES, Dialogue, Messages, Text, context_dialogue
from reg.retrieval.filters import parse_where

MODEL = "reg"
MAX_BODY_BYTES = 4 * 2**20
MAX_FORWARDED_BYTES = 64 * 2**20
"""In front of an LLM, a body may hold images."""
MAX_VALUES = 50_000
MAX_MESSAGES = 2000
MAX_K = 100
MAX_N = 8
MAX_PAIRS = 1000

Attributes = Annotated[dict[str, str] | None, AfterValidator(parse_request)]
Stop = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=4),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
# OpenAI's parameters that are not supported, with their no-op values. Clients send those by default, so they pass.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "service_tier": ("auto", "default"),
}
_IGNORED = ("user", "safety_identifier", "prompt_cache_key", "metadata")
"""These parameters affect no reply, so they are accepted and dropped."""


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _small_enough(cls, body: Any) -> Any:
        """Limit the number of values, since validating costs 100 times more than parsing and blocks the event loop."""
        values = [body]
        for value in values:
            if isinstance(value, list | dict):
                values += value.values() if isinstance(value, dict) else value
                if len(values) > MAX_VALUES:
                    raise ValueError(f"the body has more than the limit of {MAX_VALUES:,} values; send less at once")
        return body


class Steered(_Request):
    """REG's own fields of a request, which no LLM is sent."""

    where: Annotated[Any, AfterValidator(parse_where)] = Field((), description='Filters exemplars: {"tenant": "a"}.')
    attributes: Attributes = Field(None, description='Levels to ask for, such as {"exploration": "high"}.')
    emotion: Annotated[Any, AfterValidator(parse_emotion)] = Field(
        None,
        description=f'One of {", ".join(NAMED)}; or any of valence, arousal and dominance, as in {{"valence": 0.8}}.',
    )

    @property
    def steering(self) -> Steering:
        return (self.attributes or {}) | (self.emotion or {})


class _AboutDialogue(Steered):
    messages: Messages = Field(max_length=MAX_MESSAGES)

    @field_validator("messages")
    @classmethod
    def _all_text(cls, messages: Messages) -> Messages:
        for part in (part for message in messages if message.role in SIDES for part in message.content):
            if part.type != "text":
                raise ValueError(f"parts of type {part.type[:40]!r} are not supported; send text")
        return messages


class StreamOptions(_Request):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatRequest(_AboutDialogue):
    model: Text = MODEL
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    temperature: float | None = Field(None, ge=0, le=2, description="If unset, the run's: 0, which is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | None = None
    n: int | None = Field(None, ge=1, le=MAX_N)

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_parameters(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value
            for name, value in body.items()
            if name == "messages" or not (value is None or name in _IGNORED or value in _NEUTRAL.get(name, ()))
        }

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; send one of them")
        return self

    @classmethod
    def salvaged(cls, body: dict[str, Any]) -> Self:
        """Return a request with only those of the body's `model`, `stream`, `stream_options` and `n` that are valid."""
        fields: dict[str, Any] = {"messages": []}
        for name in ("model", "stream", "stream_options", "n"):
            with suppress(ValidationError):
                fields[name] = getattr(cls.model_validate({"messages": [], name: body.get(name)}), name)
        return cls.model_validate(fields)

    def sampling_params(self, instructions: tuple[str, ...]) -> tuple[SamplingParams, ...]:
        """Return the sampling parameters of each of the `n` choices."""
        limit = self.max_completion_tokens or self.max_tokens
        stop = tuple(self.stop or ())
        seeds = [None if self.seed is None else self.seed ^ choice for choice in range(self.n or 1)]
        return tuple(SamplingParams(self.temperature, self.top_p, limit, seed, stop, instructions) for seed in seeds)


class RetrieveRequest(_AboutDialogue):
    k: int = Field(5, ge=1, le=MAX_K)


class PairsRequest(_Request):
    contexts: list[Text | Messages] = Field(max_length=MAX_PAIRS, description="Each a text or a list of messages.")
    replies: list[Text] = Field(max_length=MAX_PAIRS)

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.contexts) != len(self.replies):
            raise ValueError(f"{len(self.contexts)} contexts and {len(self.replies)} replies; each reply needs one")
        return self

    @property
    def dialogues(self) -> list[Dialogue]:
        return list(map(context_dialogue, self.contexts))


class Explanation(BaseModel):
    """What was behind a reply."""

    attributes: dict[str, str]
    emotion: dict[str, float]
    exemplars: list[dict[str, Any]] = Field(description="With `context` and `reply` only if serve.exemplar_text is on.")
    exemplars_read: bool = Field(description="Whether the writer was shown them.")
    crisis: bool
    risk: str | None = Field(description="The kind of crisis: self_harm, medical, abuse or harm_to_others.")
    degraded: bool
    query: str | None
    sources: list[dict[str, str | None]] = Field(description="Each with `title`, `url` and `passage`.")


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str
    refusal: None = None


class Choice(BaseModel):
    index: int
    message: AssistantMessage
    finish_reason: Literal["stop", "length", "content_filter"]
    logprobs: None = None


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    system_fingerprint: str
    choices: list[Choice]
    usage: Usage
    reg: Explanation


class Rows(BaseModel):
    data: list[dict[str, Any]]


class Health(BaseModel):
    status: Literal["ok", "degraded", "loading", "draining"]
    degraded: bool
    run_id: str
    index_version: int
    missing_shards: list[int]
