"""One reply on its way from a draft to its words."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from reg.corpus.pairs import Dialogue

Request = Mapping[str, Any]
"""The levels and the dimensions of emotion that a caller asks for, by name."""


class Passage(NamedTuple):
    title: str
    url: str | None
    passage: str


@dataclass(frozen=True)
class Draft:
    """Everything about a reply but its words."""

    dialogue: Dialogue
    attributes: dict[str, str]
    requested: frozenset[str]
    """The attributes and the dimensions of emotion that the caller chose."""
    exemplars: list[dict[str, Any]]
    degraded: bool
    """A part of the index did not answer, or a search failed or found nothing."""
    neighbours: tuple[str, ...] = ()
    """The replies of more exemplars than the generator reads, for reranking."""
    emotion: dict[str, float] = field(default_factory=dict)
    mood: tuple[float, ...] = (0, 0)
    """The chance that the user feels something unpleasant, and something pleasant."""
    query: str | None = None
    found: tuple[Passage, ...] = ()
    """The search's best passages, of which the writer reads the first few: the `sources`."""
    sources: tuple[Passage, ...] = ()
    notice: str = ""
    """Goes before the reply."""

    @property
    def wanted_levels(self) -> dict[str, str]:
        return {name: level for name, level in self.attributes.items() if name in self.requested}

    @property
    def wanted_emotion(self) -> dict[str, float]:
        return {name: value for name, value in self.emotion.items() if name in self.requested}

    def behind(self) -> dict[str, Any]:
        """What a caller is told beside the reply's text."""
        told = {name: getattr(self, name) for name in ("attributes", "emotion", "exemplars", "degraded", "query")}
        return told | {"sources": [source._asdict() for source in self.sources]}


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
    rival: bool = False
    """Take another candidate than the best, for people to compare with it."""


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
        text, stopped = self.before_stop(f"{self.draft.notice} {text.lstrip()}".lstrip())
        # Held back: what may be the start of a stop sequence, and the last word, which may yet be respelt.
        settled = text[: max(len(text) - max(map(len, self.wishes.stop), default=0), 0)]
        self._tell(settled.rpartition(" ")[0].rstrip())
        return stopped

    def finish(self, written: Written) -> None:
        text, stopped = self.before_stop(f"{self.draft.notice} {written.text.lstrip()}".lstrip())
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
