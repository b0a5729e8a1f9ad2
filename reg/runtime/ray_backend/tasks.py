"""Plain Ray tasks and actors. None is retried here: a failure goes to `Executor.retry`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

from reg.errors import JobError
from reg.runtime.executor import Actors, T
from reg.runtime.workers import WorkerPool, limit_threads

_SETTLING_SECONDS = 1


def run_tasks(functions: Sequence[Callable[[], T]], pool: WorkerPool) -> list[T]:
    """Run each function as a task with one worker's resources, and return the results in order."""
    import ray

    task = ray.remote(num_cpus=pool.threads, num_gpus=pool.gpus, max_retries=0)(_call_with_threads)
    calls = [task.remote(function, pool.threads) for function in functions]
    try:
        return list(ray.get(calls))
    except BaseException:
        # Cancelling a task just as it ends aborts the driver, and tasks tend to fail together. So let those end first.
        _, running = ray.wait(calls, num_returns=len(calls), timeout=_SETTLING_SECONDS, fetch_local=False)
        for call in running:
            ray.cancel(call, force=True)
        raise


def on_each_node(function: Callable[[], T]) -> list[T]:
    """Call `function` on each node that has CPUs. A node that has just died is skipped once Ray notices that."""
    import ray

    task = ray.remote(num_cpus=0, max_retries=0)(_call_with_threads)
    results = []
    calls = [task.options(scheduling_strategy=node).remote(function, 1) for node in _node_affinities(soft=False)]
    for call in calls:
        try:
            results.append(ray.get(call))
        except ray.exceptions.RayTaskError as error:
            raise JobError(
                f"a node cannot run REG ({type(error.cause).__name__}); install this version on all"
            ) from None
        except ray.exceptions.RayError:
            continue
    return results


@contextmanager
def actors(factories: Sequence[Callable[[], object]]) -> Iterator[Actors]:
    """Create each object in its own actor process. The actors are spread over the nodes, and reserve no cores."""
    import ray

    actor_class = ray.remote(num_cpus=0)(_ObjectActor)
    handles = [
        actor_class.options(scheduling_strategy=node).remote(factory)
        for factory, node in zip(factories, cycle(_node_affinities(soft=True)), strict=False)
    ]

    def call_each(function: Callable[..., Any], arguments: Sequence[tuple]) -> list[Any]:
        calls = [actor.do.remote(function, *args) for actor, args in zip(handles, arguments, strict=True)]
        return list(ray.get(calls))

    try:
        yield call_each
    finally:
        for actor in handles:
            ray.kill(actor)


def _call_with_threads(function: Callable[[], T], threads: int) -> T:
    limit_threads(threads)
    return function()


def _node_affinities(soft: bool) -> list[Any]:
    """Return a scheduling strategy for each live node that has CPUs, which places a task on that node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    with_cpus = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return [NodeAffinitySchedulingStrategy(node["NodeID"], soft) for node in with_cpus]


class _ObjectActor:
    def __init__(self, factory: Callable[[], object]) -> None:
        limit_threads(1)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the actor has reserved no GPU
        self._instance = factory()

    def do(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._instance, *arguments)
