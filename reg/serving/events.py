"""A turn's progress as a series of events, which can pass from one process to another."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from reg.generation.draft import Draft
from reg.generation.tasks import Completion
from reg.reply.turn import ReplyRequest, Turn
from reg.serving.refusals import log_without_text


@dataclass(frozen=True)
class Drafted:
    """The reply has been planned and its exemplars retrieved. This is always the first event."""

    draft: Draft
    """Without its dialogue, which the caller has."""
    run_id: str
    """The replica's run, which may differ from the ingress's while one run replaces another."""


@dataclass(frozen=True)
class Piece:
    """More text of one choice, in a streamed reply."""

    choice: int
    text: str


@dataclass(frozen=True)
class Finished:
    """One choice is complete."""

    choice: int
    completion: Completion


@dataclass(frozen=True)
class Failed:
    """The turn failed, and the client gets this message."""

    message: str


Event = Drafted | Piece | Finished | Failed


def observed_turn(request: ReplyRequest, run_id: str, streamed: bool, emit: Callable[[Event], object]) -> Turn:
    """Return a turn that calls `emit` with each of its events, on whichever thread produces the event."""
    turn = Turn(request, (lambda choice, text: emit(Piece(choice, text))) if streamed else None)

    def on_done(to_event: Callable[[Any], Event], future: Future[Any]) -> None:
        if not future.cancelled():
            error = future.exception()
            emit(Failed(log_without_text(error)) if error else to_event(future.result()))

    turn.draft.add_done_callback(partial(on_done, lambda draft: Drafted(replace(draft, dialogue=[]), run_id)))
    for choice, output in enumerate(turn.outputs):
        output.future.add_done_callback(partial(on_done, partial(Finished, choice)))
    return turn
