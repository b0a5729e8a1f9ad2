"""The executor for large jobs: Ray tasks and actors, Ray Data and Ray Train."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from joblib import cpu_count

from reg.errors import JobError
from reg.runtime.executor import Actors, Executor, PartMaker, T
from reg.runtime.progress import printable, say
from reg.runtime.ray_backend import allocation, data, tasks
from reg.runtime.ray_backend.connection import Connection
from reg.runtime.ray_backend.failures import Interrupted, driver_error, is_remote
from reg.runtime.storage import Location
from reg.runtime.workers import Node, WorkerPool, pool_on_one_machine

ATTEMPTS = 4
"""This many failures in a row end the command. An attempt that lasts `_HEALTHY_SECONDS` restarts the count."""
_HEALTHY_SECONDS = 600


class RayExecutor(Executor):
    def __init__(self, connection: Connection, wait_seconds: float) -> None:
        self._connection = connection
        self._allocator = allocation.Allocator(wait_seconds)
        self.is_cluster = not connection.private

    def nodes(self) -> list[Node]:
        self._connection.open()
        nodes = allocation.all_nodes()
        # A private Ray declares more CPUs than there are cores.
        return nodes if self.is_cluster else [Node(cpu_count(), nodes[0].gpus)]

    def free_nodes(self) -> list[Node]:
        return allocation.free_nodes() if self.is_cluster else self.nodes()

    def has_gpus(self, count: int) -> bool:
        if sum(node.gpus for node in self.nodes()) < count:
            return False
        import torch

        from reg.runtime.gpus import usable_gpus

        return bool(torch.backends.cuda.is_built() if self.is_cluster else usable_gpus())

    def allocate(self, workers: int, threads: int | None = None, gpu: bool = False) -> WorkerPool:
        if self.is_cluster:
            return self._allocator.allocate(workers, threads, gpu)
        return pool_on_one_machine(self.nodes()[0], workers, threads, gpu)

    def on_each_node(self, function: Callable[[], T]) -> list[T]:
        if not self.is_cluster:
            return [function()]
        if not any(node.cores for node in self.nodes()):
            self.allocate(1)  # a cluster that scales from nothing has no node to ask yet
        return tasks.on_each_node(function)

    def can_reach(self, files: Sequence[Location]) -> bool:
        if not self.is_cluster:
            return True
        sizes = [file.size() for file in files]
        return all(self.on_each_node(lambda: _has_sizes(files, sizes)))

    def map(self, functions: Sequence[Callable[[], T]]) -> list[T]:
        return self.retry(lambda: tasks.run_tasks(functions, self.allocate(1, 1)))

    def call(self, function: Callable[[], T], pool: WorkerPool) -> T:
        return tasks.run_tasks([function], pool)[0] if self.is_cluster else function()

    def actors(self, factories: Sequence[Callable[[], object]]) -> AbstractContextManager[Actors]:
        self._connection.open()
        return tasks.actors(factories)

    def train(self, function: Callable[[Any], None], pool: WorkerPool, scratch: Location) -> None:
        self._connection.open()
        from reg.runtime.ray_backend.train import fit

        fit(function, pool, scratch, on_one_machine=not self.is_cluster)

    def retry(self, function: Callable[[], T]) -> T:
        failures = 0
        while True:
            started = time.monotonic()
            try:
                return function()
            except Exception as error:
                if not (is_remote(error) and (log := self._connection.log)):
                    raise
                traceback.print_exception(error, file=log)
                if not isinstance(failure := driver_error(error), Interrupted):
                    raise failure from None
            failures = 1 if time.monotonic() > started + _HEALTHY_SECONDS else failures + 1
            if failures == ATTEMPTS:
                raise JobError(f"a worker failed {ATTEMPTS} times ({failure}); {log.name} has the details")
            say(f"A worker failed ({printable(str(failure))}); resuming")
            tasks.on_each_node(lambda: None)  # returns once Ray has noticed a dead node

    def _make_parts(
        self, factory: Callable[[], PartMaker], numbers: list[int], pool: WorkerPool, on_done: Callable[[int], object]
    ) -> None:
        self._connection.open()
        for number in data.make_parts(factory, numbers, pool):
            on_done(number)


def _has_sizes(files: Sequence[Location], sizes: list[int | None]) -> bool:
    try:
        return [file.size() for file in files] == sizes
    except OSError:
        return False
