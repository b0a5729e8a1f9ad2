"""A generation replica: the reply path from the plan onwards, batched across requests."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from ray import serve

from reg.errors import UpstreamError
from reg.generation.jobs import Draft, Job, Written
from reg.serving.events import Ask, Drafted, Event, Failed, Finished, Piece
from reg.serving.refusals import log_without_text
from reg.serving.settings import Settings
from reg.serving.shards import RemoteIndex

_GATHERING_SECONDS = 0.01


class _Ticket:
    """One request. The worker thread tells it events, and the event loop reads them."""

    def __init__(self, ask: Ask, streamed: bool) -> None:
        self.ask, self.abandoned, self.events = ask, False, asyncio.Queue[Event]()
        self._streamed, self._loop, self._jobs = streamed, asyncio.get_running_loop(), list[Job]()

    def tell(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self.events.put_nowait, event)

    def jobs(self, draft: Draft, run_id: str) -> list[Job]:
        self.tell(Drafted(draft.behind(), run_id=run_id))
        for choice, wishes in enumerate(self.ask.wishes):
            job = Job(draft, wishes, partial(self._piece, choice) if self._streamed else None)
            job.future.add_done_callback(partial(self._done, choice))
            self._jobs.append(job)
        return [] if self.abandoned else self._jobs

    def abandon(self) -> None:
        self.abandoned = True
        for job in self._jobs:
            job.future.cancel()

    def _piece(self, choice: int, text: str) -> None:
        self.tell(Piece(choice, text))

    def _done(self, choice: int, future: Future[Written]) -> None:
        if not future.cancelled():
            error = future.exception()
            self.tell(_failure(error) if error else Finished(choice, future.result()))


class Generation:
    def __init__(self, settings: Settings, shards: Sequence[Any]) -> None:
        from reg.bot import Replier  # here, so that the processes that only route to this class never import torch

        self._run_id = settings.run.manifest.run_id
        index = RemoteIndex(shards, self._run_id)
        self._replier = Replier(settings.run, settings.config, settings.llm, settings.search, shards=index)
        self._worker, self._ready = ThreadPoolExecutor(1), SimpleQueue[tuple[_Ticket, Future[Draft]]]()
        self._batched.set_max_batch_size(settings.config.serve.batch_size)

    async def whole(self, ask: Ask) -> list[Event]:
        return [event async for events in self._events(ask, streamed=False) for event in events]

    async def stream(self, ask: Ask) -> AsyncIterator[list[Event]]:
        async for events in self._events(ask, streamed=True):
            yield events

    async def _events(self, ask: Ask, streamed: bool) -> AsyncIterator[list[Event]]:
        """As many as have piled up, since each hop has its cost."""
        ticket, due = _Ticket(ask, streamed), 1 + len(ask.wishes)
        queued = asyncio.ensure_future(self._batched(ticket))
        try:
            while due > 0:
                events = [
                    await ticket.events.get(),
                    *(ticket.events.get_nowait() for _ in range(ticket.events.qsize())),
                ]
                due -= sum(due if isinstance(event, Failed) else not isinstance(event, Piece) for event in events)
                yield events
        finally:
            ticket.abandon()
            queued.cancel()

    @serve.batch(batch_wait_timeout_s=_GATHERING_SECONDS)
    async def _batched(self, tickets: list[_Ticket]) -> list[None]:
        await asyncio.get_running_loop().run_in_executor(self._worker, self._work, tickets)
        return [None] * len(tickets)

    def _work(self, tickets: list[_Ticket]) -> None:
        if not (tickets := [ticket for ticket in tickets if not ticket.abandoned]):
            return
        asks = [ticket.ask for ticket in tickets]
        try:
            dialogues, requests = [ask.dialogue for ask in asks], [ask.request for ask in asks]
            drafts = self._replier.draft(dialogues, requests, [()] * len(asks), [ask.k for ask in asks])
            # A request for exemplars alone is never searched for.
            grounded = iter(self._replier.ground([one for one, ask in zip(drafts, asks, strict=True) if ask.wishes]))
        except Exception as error:
            if len(tickets) == 1:
                tickets[0].tell(_failure(error))
            for ticket in tickets if len(tickets) > 1 else ():  # alone, only the one at fault fails
                self._work([ticket])
            return
        for ticket, draft in zip(tickets, drafts, strict=True):
            if not ticket.ask.wishes:
                ticket.jobs(draft, self._run_id)
            elif (future := next(grounded)).done():
                self._ready.put((ticket, future))
            else:
                future.add_done_callback(partial(self._searched, ticket))
        self._write()

    def _searched(self, ticket: _Ticket, draft: Future[Draft]) -> None:
        self._ready.put((ticket, draft))
        self._worker.submit(self._write)

    def _write(self) -> None:
        """All whose drafts are ready, together. So a slow search holds up no other request."""
        jobs = []
        for ticket, draft in (self._ready.get() for _ in range(self._ready.qsize())):
            if error := draft.exception():
                ticket.tell(_failure(error))
            else:
                jobs += ticket.jobs(draft.result(), self._run_id)
        assert self._replier.writer
        try:
            self._replier.writer.start(jobs)
        except Exception as error:
            for job in jobs:
                job.fail(error)


def _failure(error: BaseException) -> Failed:
    if isinstance(error, UpstreamError):
        return Failed(504 if error.timed_out else 502, str(error), error.retry_after)
    return Failed(500, log_without_text(error))
