"""The interface of a writer: the tasks that it takes and the completions that it returns."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Protocol

from reg.generation.draft import Draft


@dataclass(frozen=True)
class SamplingParams:
    """A caller's sampling parameters for one reply. None means that the config's value applies."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    instructions: tuple[str, ...] = ()
    """System messages, which only an LLM can follow."""
    rerank: bool = True
    """If False, only one candidate is written, whatever the config says."""
    rival: bool = False
    """Whether to pick a candidate other than the best, so that people can compare the two."""


@dataclass(frozen=True)
class Completion:
    """One candidate reply, with why it ended and its token counts."""

    text: str
    finish_reason: Literal["stop", "length", "content_filter"] = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    withheld: bool = False
    """Whether the written reply looked harmful, so that the text ends with the fallback instead."""


@dataclass(frozen=True)
class WritingTask:
    """A request for candidate replies to a draft. The result arrives in `future`."""

    draft: Draft
    params: SamplingParams
    candidates: int = 1
    on_text: Callable[[str], bool] | None = None
    """Called with the text so far when there is a single candidate. It returns True to stop generation there."""
    future: Future[list[Completion]] = field(default_factory=Future)
    """Resolves to the candidates, with the writer's preferred one first. Cancel it to abandon the task."""

    def finish(self, candidates: list[Completion]) -> None:
        with suppress(InvalidStateError):
            self.future.set_result(candidates)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Writer(Protocol):
    def start(self, tasks: Sequence[WritingTask]) -> None:
        """Start the tasks. Each must finish or fail, either before this returns or later."""
