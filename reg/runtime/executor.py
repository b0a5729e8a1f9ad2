"""The interface through which jobs run their work. `local.py` and `ray_backend/` implement it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from reg.errors import InputError
from reg.runtime.progress import bar
from reg.runtime.storage import Location
from reg.runtime.workers import Node, WorkerPool

T = TypeVar("T")
PartMaker = Callable[[int], object]
"""A function that writes one part of a table, given the part's number."""
Actors = Callable[[Callable[..., Any], Sequence[tuple]], list[Any]]
"""A function that calls a given function on each actor's object, with a tuple of arguments each, for the results."""


class Executor(ABC):
    """Runs functions on workers. The functions must be picklable, and must pass their data through storage."""

    is_cluster = False
    """Whether the work may run on other machines."""

    @abstractmethod
    def free_nodes(self) -> list[Node]: ...

    @abstractmethod
    def has_gpus(self, count: int) -> bool: ...

    @abstractmethod
    def allocate(self, workers: int, threads: int | None = None, gpu: bool = False) -> WorkerPool:
        """Find room for these workers. The pool may be smaller than asked for."""

    @abstractmethod
    def map(self, functions: Sequence[Callable[[], T]]) -> list[T]:
        """Call each function on one core, and return the results in order."""

    @abstractmethod
    def actors(self, factories: Sequence[Callable[[], object]]) -> AbstractContextManager[Actors]:
        """Create an actor for the object that each factory makes, and keep them alive until the context ends."""

    @abstractmethod
    def train(self, function: Callable[[Any], None], pool: WorkerPool, scratch: Location) -> None:
        """Call `function(device)` on each worker. Several workers form a torch.distributed group."""

    @abstractmethod
    def retry(self, function: Callable[[], T]) -> T:
        """Call `function`, and again if a worker or node is lost. It must resume its work and reallocate by itself."""

    @abstractmethod
    def _make_parts(
        self, factory: Callable[[], PartMaker], numbers: list[int], pool: WorkerPool, on_done: Callable[[int], object]
    ) -> None: ...

    def call(self, function: Callable[[], T], pool: WorkerPool) -> T:
        """Call `function` on one worker of the pool, which on a single machine is this process."""
        return function()

    def on_each_node(self, function: Callable[[], T]) -> list[T]:
        """Call `function` once on each machine that runs workers."""
        return [function()]

    def can_reach(self, files: Sequence[Location]) -> bool:
        """Return whether every worker sees the same files at these locations as this process does."""
        return True

    def require_shared(self, file: Location, what: str) -> None:
        """Raise InputError, naming `what`, unless every worker can reach the file."""
        if not self.can_reach([file]):
            raise InputError(
                f"{what}: not every node of the cluster can reach this; give a URI such as s3://bucket/folder, with "
                "its credentials on every node, or a folder that all of them mount at this path"
            )

    def map_parts(
        self,
        label: str,
        factory: Callable[[], PartMaker],
        outputs: Sequence[Location],
        sizes: Sequence[int],
        pool: WorkerPool,
    ) -> None:
        """Write the missing `outputs`. Each worker calls `factory` once, then calls its result with each part's number.

        `sizes` gives the number of pairs in each part, for the progress bar.
        """
        existing = {file for folder in {output.parent for output in outputs} for file in folder.children()}
        if missing := [number for number, output in enumerate(outputs) if output not in existing]:
            done = sum(sizes) - sum(sizes[number] for number in missing)
            with bar(label, sum(sizes), "pairs", done) as progress:
                self._make_parts(factory, missing, pool, lambda number: progress.update(sizes[number]))
