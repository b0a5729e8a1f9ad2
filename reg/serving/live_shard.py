"""A share of the index that follows `reg index` while it is being served."""

import logging
import threading
import time
import weakref

from reg.errors import InputError
from reg.retrieval.index import Index, Shard
from reg.run.layout import Layout
from reg.run.run import Run
from reg.runtime.storage import Location
from reg.serving.refusals import LOGGER

POLL_SECONDS = 1


class LiveShard:
    """Polls the run's manifest on a background thread, and reloads what has changed.

    It holds every `count`-th shard from `number` on, so that none is missed if the index is split anew.
    """

    index: Index
    version: int

    def __init__(self, folder: Location, run_id: str, number: int = 0, count: int = 1) -> None:
        self._folder = folder
        self._run_id = run_id
        self._share = slice(number, None, count)
        self._manifest = b""
        self._shards: dict[Location, Shard] = {}
        self._reload()
        threading.Thread(target=_watch, args=(weakref.ref(self),), daemon=True).start()

    def _reload(self) -> None:
        if (manifest := Layout(self._folder).manifest.read_bytes()) == self._manifest:
            return
        run = Run.open(self._folder)
        if run.manifest.run_id != self._run_id:  # its keys would not suit this service's encoder
            raise InputError(f"{self._folder}: holds another run now; deploy the service again")
        self._shards = {folder: self._shards.get(folder) or Shard.load(folder) for folder in run.shards[self._share]}
        self.index = Index(self._shards.values())
        self.version = run.manifest.index_version
        self._manifest = manifest


def _watch(reference: weakref.ref[LiveShard]) -> None:
    while live := reference():
        seconds = POLL_SECONDS
        try:
            live._reload()
        except Exception as error:
            logging.getLogger(LOGGER).warning("Still serving index version %d: %s", live.version, error)
            seconds *= 6
        del live
        time.sleep(seconds)
