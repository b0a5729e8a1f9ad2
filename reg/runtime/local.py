"""The executor for small jobs: everything runs in this process, one thing at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from joblib import cpu_count

from reg.errors import exhausted_resource
from reg.runtime.executor import Actors, Executor, PartMaker, T
from reg.runtime.memory import keep_freed_memory
from reg.runtime.storage import Location
from reg.runtime.workers import Node, WorkerPool, limit_threads, pool_on_one_machine, thread_limit


class LocalExecutor(Executor):
    def free_nodes(self) -> list[Node]:
        if not find_spec("torch"):  # an install for scoring alone
            return [Node(cpu_count())]
        from reg.runtime.gpus import usable_gpus

        return [Node(cpu_count(), usable_gpus())]

    def has_gpus(self, count: int) -> bool:
        return self.free_nodes()[0].gpus > 0

    def allocate(self, workers: int, threads: int | None = None, gpu: bool = False) -> WorkerPool:
        """Return a pool of one worker, whatever was asked for. No result depends on the number of workers."""
        return pool_on_one_machine(self.free_nodes()[0], 1, threads and threads * workers, gpu)

    def map(self, functions: Sequence[Callable[[], T]]) -> list[T]:
        return [function() for function in functions]

    @contextmanager
    def actors(self, factories: Sequence[Callable[[], object]]) -> Iterator[Actors]:
        objects = [factory() for factory in factories]
        yield lambda function, arguments: [
            function(instance, *args) for instance, args in zip(objects, arguments, strict=True)
        ]

    def train(self, function: Callable[[Any], None], pool: WorkerPool, scratch: Location) -> None:
        import torch

        keep_freed_memory()
        with _all_threads_of(pool):
            function(torch.device(pool.device))

    def retry(self, function: Callable[[], T]) -> T:
        """Call `function` only once, since there is no worker to lose."""
        try:
            return function()
        except Exception as error:
            if failure := exhausted_resource(f"{type(error).__name__} {error}"):
                raise failure from None
            raise

    def _make_parts(
        self, factory: Callable[[], PartMaker], numbers: list[int], pool: WorkerPool, on_done: Callable[[int], object]
    ) -> None:
        with _all_threads_of(pool):
            make_part = factory()
            for number in numbers:
                make_part(number)
                on_done(number)


@contextmanager
def _all_threads_of(pool: WorkerPool) -> Iterator[None]:
    """Let this process use the threads of the whole pool until the block ends."""
    before = thread_limit()
    limit_threads(pool.size * pool.threads)
    try:
        yield
    finally:
        limit_threads(before)
