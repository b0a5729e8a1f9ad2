"""One dialogue on its way through the pipeline: what is asked, and the futures of what comes of it."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from reg.generation.draft import Draft, Steering
from reg.generation.tasks import Completion, SamplingParams
from reg.messages import Dialogue
from reg.reply.checking import settled_part
from reg.retrieval.filters import Where
from reg.retrieval.index import Excluded
from reg.safety.screen import Verdict
from reg.search.places import SearchSource


@dataclass(frozen=True)
class ReplyRequest:
    dialogue: Dialogue
    steering: Steering = field(default_factory=dict)
    params: tuple[SamplingParams, ...] = (SamplingParams(),)
    """One for each reply. With none, only the plan and the exemplars are wanted."""
    exemplars: int | None = None
    """How many to retrieve, if not as many as the generator reads."""
    exclude: Excluded = ()
    """The dialogue's own conversation, in case the index holds it."""
    where: Where = ()
    """Only exemplars that meet this filter are retrieved."""
    is_forwarded: bool = False
    """Whether the proxy will have an LLM write from the draft, which then needs its search even with no `params`."""
    search: SearchSource | None = None
    """In place of the pipeline's own."""
    verdict: Verdict | None = None
    """The screen's, if the caller has it already."""


class Output:
    """One reply's text. The pieces that `on_piece` gets add up to the result of `future`."""

    def __init__(self, params: SamplingParams, on_piece: Callable[[str], object] | None = None) -> None:
        self.params = params
        self.on_piece = on_piece
        self.future: Future[Completion] = Future()
        self._sent = ""

    def update(self, text: str, may_send: bool = True, gate: Callable[[str, int], int] | None = None) -> bool:
        """Take the text so far, and return True if it has reached a stop sequence. `gate` limits how much is sent."""
        text, stopped = before_stop(text, self.params.stop)
        if not may_send:
            return stopped
        # Held back: what may be the start of a stop sequence, and the words that may yet change.
        settled = settled_part(text[: max(len(text) - max(map(len, self.params.stop), default=0), 0)])
        self._send(text[: gate(text, len(settled))] if gate else settled)
        return stopped

    def finish(self, completion: Completion) -> None:
        text, stopped = before_stop(completion.text, self.params.stop)
        reason = "stop" if stopped else completion.finish_reason
        self.finish_verbatim(replace(completion, text=max(text.rstrip(), self._sent, key=len), finish_reason=reason))

    def withhold(self, completion: Completion, fallback: str) -> None:
        """Finish with the fallback, in place of whatever part of the completion has not been sent."""
        text = f"{self._sent} {fallback}" if self._sent else fallback
        self.finish_verbatim(replace(completion, text=text, finish_reason="content_filter", withheld=True))

    def finish_verbatim(self, completion: Completion) -> None:
        self._send(completion.text)
        with suppress(InvalidStateError):
            self.future.set_result(completion)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def _send(self, text: str) -> None:
        if self.on_piece and len(text) > len(self._sent):
            self.on_piece(text[len(self._sent) :])
            self._sent = text


class Turn:
    def __init__(self, request: ReplyRequest, on_piece: Callable[[int, str], object] | None = None) -> None:
        """`on_piece` gets a reply's number and its next words, as they are written."""
        self.request = request
        self.draft: Future[Draft] = Future()
        self.outputs = [
            Output(params, partial(on_piece, number) if on_piece else None)
            for number, params in enumerate(request.params)
        ]

    def set_draft(self, draft: Draft) -> None:
        with suppress(InvalidStateError):
            self.draft.set_result(draft)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.draft.set_exception(error)
        for output in self.outputs:
            output.fail(error)

    def cancel(self) -> None:
        self.draft.cancel()
        for output in self.outputs:
            output.future.cancel()


def before_stop(text: str, stop: tuple[str, ...]) -> tuple[str, bool]:
    """The text up to the first stop sequence, and whether it has one."""
    ends = [end for sequence in stop if (end := text.find(sequence)) >= 0]
    return text[: min(ends, default=None)], bool(ends)
