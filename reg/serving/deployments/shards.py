"""A deployment for each shard of the index, and a client that searches them all as one index."""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from reg.errors import InputError
from reg.retrieval.filters import Where
from reg.retrieval.index import Excluded, Found, merge
from reg.run.run import Run
from reg.runtime.storage import Location
from reg.serving.live_shard import LiveShard

PATIENCE_SECONDS = 3
"""After this long, a search goes on without a shard."""
_OTHER_RUN_SECONDS = 300
UNREACHABLE = (RayError, RayServeException, TimeoutError)


class Share(NamedTuple):
    """One deployment's share of a run's index."""

    folder: Location
    run_id: str
    number: int
    deployments: int


def shares_of(run: Run) -> list[Share]:
    return [Share(run.folder, run.manifest.run_id, number, len(run.shards)) for number in range(len(run.shards))]


class ShardServer:
    def __init__(self, share: Share) -> None:
        self._share = share
        self._live = LiveShard(*share)
        self._other: tuple[Share, asyncio.Future[LiveShard]] | None = None
        self._other_used_at = 0.0

    async def find(
        self, share: Share, queries: np.ndarray, k: int, exclude: Sequence[Excluded], filters: Sequence[Where]
    ) -> list[list[Found]] | None:
        """Search the share of the caller's run. While one run replaces another, that may not be this replica's own."""
        live = self._live
        if share != self._share:
            self._other_used_at = time.monotonic()
            if not self._other or self._other[0] != share:
                self._other = share, asyncio.ensure_future(asyncio.to_thread(LiveShard, *share))
            try:
                live = await asyncio.shield(self._other[1])
            except (InputError, OSError):  # the other run is gone from its folder
                return None
        return live.index.find(queries, k, exclude, filters)[0]

    async def version(self) -> int:
        if time.monotonic() > self._other_used_at + _OTHER_RUN_SECONDS:
            self._other = None
        return self._live.version


class RemoteIndex:
    """Searches all shards, skipping a failed one until it answers again. It blocks, so keep it off the event loop."""

    def __init__(self, shards: Sequence[Any], run: Run) -> None:
        self._shards = shards
        self._shares = shares_of(run)
        self._down = set[int]()

    def find(
        self, queries: np.ndarray, k: int, exclude: Sequence[Excluded], filters: Sequence[Where] = ()
    ) -> tuple[list[list[Found]], bool]:
        """Return the best `k` matches for each query, and whether any shard was left out."""
        found = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        pending = [number for number in range(len(self._shards)) if number not in self._down]
        for _ in range(2):  # a call can go to a replica that has only just died, and the shard may have another
            calls = {n: self._shards[n].find.remote(self._shares[n], queries, k, exclude, filters) for n in pending}
            pending = []
            for number, call in calls.items():
                try:
                    found.append(call.result(timeout_s=max(deadline - time.monotonic(), 0.1)))
                except UNREACHABLE:
                    cancel_call(call)
                    pending.append(number)
        for number in pending:
            self._down.add(number)
            threading.Thread(target=self._wait_for_recovery, args=(number,), daemon=True).start()
        found = [matches for matches in found if matches is not None]
        return merge(found, len(queries), k), len(found) < len(self._shards)

    def _wait_for_recovery(self, number: int) -> None:
        while number in self._down:
            with suppress(*UNREACHABLE):
                self._shards[number].version.remote().result()
                self._down.discard(number)
            time.sleep(0.2)


async def result_or_none(method: Any) -> Any:
    """Call a deployment's method and return its result, or None if it does not answer in time."""
    call = method.remote()
    try:
        return await asyncio.wait_for(call, PATIENCE_SECONDS)
    except UNREACHABLE:
        cancel_call(call)
        return None


def cancel_call(call: Any) -> None:
    """Cancel a call to a deployment."""
    with suppress(*UNREACHABLE, CancelledError):  # cancelling a call that was never routed raises its error again
        call.cancel()
