"""What passes between the ingress and a generation replica."""

from dataclasses import dataclass
from typing import Any

from reg.corpus.pairs import Dialogue
from reg.generation.jobs import Request, Wishes, Written


@dataclass(frozen=True)
class Ask:
    dialogue: Dialogue
    request: Request
    wishes: tuple[Wishes, ...] = ()
    """One for each reply. With none, only exemplars are wanted."""
    k: int | None = None


@dataclass(frozen=True)
class Drafted:
    """Always the first event."""

    behind: dict[str, Any]
    crisis: bool = False
    run_id: str | None = None
    """Of the replica, which need not be the ingress's while one run replaces another."""


@dataclass(frozen=True)
class Piece:
    choice: int
    text: str


@dataclass(frozen=True)
class Finished:
    choice: int
    written: Written


@dataclass(frozen=True)
class Failed:
    status: int
    message: str
    retry_after: str = ""


Event = Drafted | Piece | Finished | Failed
