"""Runs one round of the loop on Ray Train."""

import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial

import torch

from reg.cluster.crew import Crew
from reg.cluster.session import Cluster
from reg.config import Config, Memory, Precision
from reg.errors import JobError
from reg.lease import Claim
from reg.progress import bar
from reg.storage import Location
from reg.training.batches import Round
from reg.training.board import write_events
from reg.training.checkpoints import Checkpoints
from reg.training.loop import Loop, Schedule, best_record
from reg.training.objective import Objective
from reg.training.parallel import rank_and_workers


@dataclass(frozen=True)
class Task:
    objective: Callable[[Location], Objective]
    folder: Location
    """The stage's own. The objective is made from its `start`, and each round leaves its models in `trained`."""
    round: Round
    schedule: Schedule
    precision: Precision
    memory: Memory
    board: Location
    claim: Claim

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder / "checkpoints")

    @property
    def steps_done(self) -> Location:
        return self.folder / "steps-done.json"


def hiring(config: Config, cluster: Cluster) -> Callable[[], Crew]:
    """Asks the cluster anew at each call, since nodes come and go. A job that has begun on GPUs stays on them."""
    on_gpus = cache(lambda: config.device == "gpu" or (config.device == "auto" and cluster.has_gpus(config.workers)))
    return lambda: cluster.crew(config.workers, config.threads, on_gpus())


def train_round(label: str, task: Task, cluster: Cluster, hire: Callable[[], Crew]) -> Location:
    """Train from the last checkpoint to the round's end, and give the folder of the trained models."""
    if not task.schedule.is_over(task.checkpoints.history()):
        _fit(label, task, hire(), cluster.private)
    if not best_record(history := task.checkpoints.history()):
        raise JobError(
            f"stopped at the first validation, since {history[-1]['stopped']}, so there is no checkpoint to keep; "
            "raise reward.kl_weight or lower tune.learning_rate, with a new --out"
        )
    cluster.call(partial(_export, task), Crew(1, threads=1))
    return task.folder / "trained"


def _fit(label: str, task: Task, crew: Crew, private: bool) -> None:
    import ray.train
    from ray.train.torch import TorchConfig, TorchTrainer

    from reg.cluster.trainer import PrivateConfig, PrivateTrainer

    kind, settings = (PrivateTrainer, PrivateConfig) if private else (TorchTrainer, TorchConfig)
    trainer = kind(
        lambda: _work(task, crew),
        torch_config=settings(backend="nccl" if crew.gpus else "gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=crew.size, use_gpu=bool(crew.gpus), resources_per_worker={"CPU": crew.threads}
        ),
        run_config=ray.train.RunConfig(
            name=uuid.uuid4().hex[:8],
            storage_path=(task.folder / "ray").path,
            storage_filesystem=task.folder.filesystem,
            # Ray Train would retry with the same number of workers, and wait without end for a node that is gone.
            failure_config=ray.train.FailureConfig(
                max_failures=0, controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )
    with _progress(label, task):
        try:
            trainer.fit()
        except SystemExit:  # how Ray Train answers Ctrl-C: with status 0, as if the run were complete
            raise KeyboardInterrupt from None
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _work(task: Task, crew: Crew) -> None:
    from ray.train.torch import get_device

    torch.set_num_threads(crew.threads)
    loop = Loop(task.objective(task.folder / "start"), get_device(), task.precision, task.memory)
    task.checkpoints.restore(loop)
    saved, finished = len(loop.history), threading.Event()

    def tell_progress() -> None:
        """From a thread, since a write to an object store would hold up every worker."""
        while not finished.wait(1):
            with suppress(OSError):
                task.steps_done.write_json(len(loop.history))

    def before_commit() -> None:
        task.claim.check()
        write_events(loop.history[saved:], task.round.batch_size, task.board)

    def after_step(step: int, checkpoint_due: bool) -> None:
        nonlocal saved
        if checkpoint_due:
            task.checkpoints.save(loop, before_commit)
            saved = step

    if rank_and_workers()[0] == 0:
        threading.Thread(target=tell_progress, daemon=True).start()
    loop.run(task.schedule, task.round.batch, task.round.validation(), after_step)
    finished.set()


def _export(task: Task) -> None:
    task.checkpoints.export(task.objective(task.folder / "start"), task.folder / "trained")


@contextmanager
def _progress(label: str, task: Task) -> Iterator[None]:
    """Show the steps that the leading worker reports, timed from the first report rather than from start-up."""
    task.steps_done.delete()
    finished = threading.Event()

    def watch() -> None:
        while not task.steps_done.exists():
            if finished.wait(0.5):
                return
        with bar(label, task.schedule.total_steps, "steps", done=task.steps_done.read_json()) as progress:
            while not finished.wait(0.5):
                with suppress(OSError):
                    if steps := task.steps_done.read_json() - progress.n:
                        progress.update(steps)
            if succeeded:
                progress.update(len(task.checkpoints.history()) - progress.n)

    succeeded = False
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
        succeeded = True
    finally:
        finished.set()
        watcher.join()
