"""One reply on its way from a draft to its words."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from reg.corpus.pairs import Dialogue


@dataclass(frozen=True)
class Draft:
    """Everything about a reply but its words."""

    dialogue: Dialogue
    attributes: dict[str, str]
    requested: frozenset[str]
    """The attributes whose level the caller chose."""
    exemplars: list[dict[str, Any]]
    degraded: bool
    """A part of the index did not answer."""
    neighbours: tuple[str, ...] = ()
    """The replies of more exemplars than the generator reads, for reranking."""


@dataclass(frozen=True)
class Wishes:
    """What a caller asks of one reply. None leaves the choice to the config."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    instructions: tuple[str, ...] = ()
    """System messages, which only an LLM can follow."""
    rerank: bool = True
    """False writes one candidate, whatever the config says."""


@dataclass(frozen=True)
class Written:
    text: str
    finish_reason: Literal["stop", "length", "content_filter"]
    prompt_tokens: int
    completion_tokens: int


class Job:
    """Cancel `future` to abandon it. The pieces that `listener` hears add up to the written text."""

    def __init__(self, draft: Draft, wishes: Wishes, listener: Callable[[str], object] | None = None) -> None:
        self.draft, self.wishes, self.listener = draft, wishes, listener
        self.future: Future[Written] = Future()
        self._told = 0

    def hear(self, text: str) -> bool:
        """Take the text so far. True if it has reached a stop sequence."""
        text, stopped = self.before_stop(text.lstrip())
        # Held back: what may be the start of a stop sequence, and the last word, which may yet be respelt.
        settled = text[: max(len(text) - max(map(len, self.wishes.stop), default=0), 0)]
        self._tell(settled.rpartition(" ")[0].rstrip())
        return stopped

    def finish(self, written: Written) -> None:
        text, stopped = self.before_stop(written.text.lstrip())
        self._tell(text := text.rstrip())
        reason = "stop" if stopped else written.finish_reason
        with suppress(InvalidStateError):
            self.future.set_result(Written(text, reason, written.prompt_tokens, written.completion_tokens))

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def before_stop(self, text: str) -> tuple[str, bool]:
        ends = [end for stop in self.wishes.stop if (end := text.find(stop)) >= 0]
        return text[: min(ends, default=None)], bool(ends)

    def _tell(self, text: str) -> None:
        if self.listener and len(text) > self._told:
            self.listener(text[self._told :])
            self._told = len(text)


class Writer(Protocol):
    def start(self, jobs: Sequence[Job]) -> None:
        """See to it that each job finishes or fails, before this returns or after."""
