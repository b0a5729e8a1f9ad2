"""A deployment for each shard of the index, and a client that searches them all as one index."""

import asyncio
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from ray import serve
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
_ROLLOUT_PATIENCE_SECONDS = 30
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
        self._others: dict[Share, asyncio.Future[LiveShard]] = {}
        self._other_used_at = 0.0

    async def find(
        self, share: Share, queries: np.ndarray, k: int, exclude: Sequence[Excluded], filters: Sequence[Where]
    ) -> list[list[Found]] | None:
        """Search a share of the caller's run. While one run replaces another, that may not be this replica's own."""
        live = self._live
        if share != self._share:
            self._other_used_at = time.monotonic()
            if share not in self._others:
                self._others[share] = asyncio.ensure_future(asyncio.to_thread(LiveShard, *share))
            try:
                live = await asyncio.shield(self._others[share])
            except (InputError, OSError):  # the other run is gone from its folder
                return None
        return live.index.find(queries, k, exclude, filters)[0]

    async def version(self) -> int:
        if time.monotonic() > self._other_used_at + _OTHER_RUN_SECONDS:
            self._others = {}
        return self._live.version


class RemoteIndex:
    """Searches all shards, skipping a failed one until it answers again. It blocks, so keep it off the event loop."""

    def __init__(self, shards: Sequence[Any], run: Run) -> None:
        self._shards = shards
        self._shares = shares_of(run)
        self._down = set[int]()
        self._status_reader = ThreadPoolExecutor(1)

    def find(
        self, queries: np.ndarray, k: int, exclude: Sequence[Excluded], filters: Sequence[Where] = ()
    ) -> tuple[list[list[Found]], bool]:
        """Return the best `k` matches for each query, and whether any shard was left out."""
        found: dict[int, list[list[Found]] | None] = {}

        def ask(hosts: dict[int, Any], deadline: float) -> None:
            calls = {n: host.find.remote(self._shares[n], queries, k, exclude, filters) for n, host in hosts.items()}
            for number, call in calls.items():
                try:
                    found[number] = call.result(timeout_s=max(deadline - time.monotonic(), 0.1))
                except UNREACHABLE:
                    cancel_call(call)

        deadline = time.monotonic() + PATIENCE_SECONDS
        asked = {number: shard for number, shard in enumerate(self._shards) if number not in self._down}
        for _ in range(2):  # a call can go to a replica that has only just died, and the shard may have another
            ask({number: shard for number, shard in asked.items() if number not in found}, deadline)
        for number in asked.keys() - found.keys():
            self._down.add(number)
            threading.Thread(target=self._wait_for_recovery, args=(number,), daemon=True).start()
        missing = [number for number in range(len(self._shards)) if number not in found]
        if missing and self._is_rolling_out():
            # Two runs may differ in their number of shards, and only the first deployment is sure to outlast both.
            ask(dict.fromkeys(missing, self._shards[0]), time.monotonic() + _ROLLOUT_PATIENCE_SECONDS)
        results = [matches for _, matches in sorted(found.items()) if matches is not None]
        return merge(results, len(queries), k), len(results) < len(self._shards)

    def _is_rolling_out(self) -> bool:
        with suppress(*UNREACHABLE, KeyError):
            applications = self._status_reader.submit(serve.status).result(PATIENCE_SECONDS).applications
            return applications[serve.get_replica_context().app_name].status == "DEPLOYING"
        return False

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
