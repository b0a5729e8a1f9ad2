"""Passes a stream's events on as they came, each once the sentence that it is part of has been checked."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from reg.attributes.passages import sentence_ends
from reg.generation.writers.endpoint import Json
from reg.reply.harm import ReplyCheck, SentenceGate
from reg.serving.proxy.wire import Wire

OffLoop = Callable[..., Awaitable[Any]]
"""Calls a function with arguments on another thread."""


@dataclass
class _Choice:
    gate: SentenceGate | None
    text: str = ""
    checked: int = 0
    cleared: int = 0
    sent: str = ""
    replacement: str | None = None
    """Once the reply is withheld, what is still to be sent in its place."""


@dataclass
class Relay:
    wire: Wire
    check: ReplyCheck | None
    off_loop: OffLoop
    tidy: bool
    notice: str = ""
    """Text that is sent before each choice's own."""
    _held: deque[tuple[Json, dict[int, tuple[int, str]]]] = field(default_factory=deque)
    """Each waiting event and, for each choice, where its text ends with that event and what the event adds."""

    def __post_init__(self) -> None:
        self.choices: dict[int, _Choice] = defaultdict(
            lambda: _Choice(SentenceGate(self.check) if self.check else None)
        )

    async def take(self, event: Json) -> list[Json]:
        """Take the next event, and return those that may now be sent."""
        pauses = self.wire.pauses(event)
        added = {}
        for number, piece in self.wire.pieces(event, self.tidy).items():
            choice = self.choices[number]
            choice.text += piece
            added[number] = (len(choice.text), piece)
            await self._clear(choice, is_complete=number in pauses)
        self._held.append((event, added))
        released = []
        while self._held and all(self._is_decided(self.choices[n], end) for n, (end, _) in self._held[0][1].items()):
            released.append(self._released(*self._held.popleft()))
        return released

    async def _clear(self, choice: _Choice, is_complete: bool) -> None:
        if not (self.check and choice.gate):
            choice.cleared = len(choice.text)
        elif choice.replacement is not None or choice.cleared == len(choice.text):
            return
        elif is_complete:
            choice.replacement = await self.off_loop(self.check.replacement, choice.text)
            choice.cleared = choice.cleared if choice.replacement else len(choice.text)
        elif ends := sentence_ends(choice.text, choice.checked):
            choice.checked = ends[-1]
            cleared = await self.off_loop(choice.gate, choice.text, len(choice.text))
            spaces = len(choice.text) - cleared - len(choice.text[cleared:].lstrip())
            choice.cleared = max(choice.cleared, cleared + spaces)

    @staticmethod
    def _is_decided(choice: _Choice, end: int) -> bool:
        return end <= choice.cleared or choice.replacement is not None

    def _released(self, event: Json, added: dict[int, tuple[int, str]]) -> Json:
        for number, (end, piece) in added.items():
            choice = self.choices[number]
            is_withheld = choice.replacement is not None and end > choice.cleared
            if is_withheld and piece:
                gap = " " if choice.sent.strip() and choice.sent == choice.sent.rstrip() else ""
                piece = gap + choice.replacement if choice.replacement else ""
                choice.replacement = ""
            if self.notice and piece and not choice.sent:
                piece = f"{self.notice} {piece.lstrip()}"
            choice.sent += piece
            if is_withheld or (self.notice and choice.sent):
                self.wire.rewrite(event, number, piece, choice.sent, is_withheld)
        return event
