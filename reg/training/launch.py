"""Runs one round of the loop on Ray Train. Import it only once Ray is connected."""

import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from reg.cluster import Crew
from reg.config import Precision
from reg.progress import bar
from reg.storage import Location
from reg.training.batches import Round
from reg.training.loop import Loop, Objective, Schedule


@dataclass(frozen=True)
class Task:
    objective: Callable[[Location], Objective]
    """Makes the objective from a folder of models: `start`, or a checkpoint."""
    start: Location
    round: Round
    schedule: Schedule
    precision: Precision
    checkpoints: Location
    """One folder for all rounds of a stage: Ray Train hands each the last checkpoint in it."""
    crew: Crew

    @property
    def steps_done(self) -> Location:
        return self.checkpoints / "steps-done.json"


def train_round(label: str, task: Task, private: bool) -> Location:
    """Train to the round's end, and give the last checkpoint."""
    trainer = TorchTrainer(
        lambda: _work(task),
        torch_config=_PrivateConfig() if private else None,
        scaling_config=ray.train.ScalingConfig(
            num_workers=task.crew.size, use_gpu=bool(task.crew.gpus), resources_per_worker={"CPU": task.crew.threads}
        ),
        run_config=ray.train.RunConfig(
            name=task.checkpoints.name,
            storage_path=task.checkpoints.parent.path,
            storage_filesystem=task.checkpoints.filesystem,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        ),
    )
    with _progress(label, task):
        try:
            checkpoint = trainer.fit().checkpoint
        except ray.train.TrainingFailedError as error:
            raise ray.exceptions.RayError(str(error)) from None
        except SystemExit:  # how Ray Train answers Ctrl-C: with status 0, as if the run were complete
            raise KeyboardInterrupt from None
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    return Location(checkpoint.filesystem, checkpoint.path)


def _work(task: Task) -> None:
    torch.set_num_threads(task.crew.threads)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            loop = Loop(task.objective(Location.of(folder)), get_device(), task.precision)
            loop.restore(Path(folder))
    else:
        loop = Loop(task.objective(task.start), get_device(), task.precision)
    leader, told = ray.train.get_context().get_world_rank() == 0, 0.0

    def after_step(step: int, checkpoint_due: bool) -> None:
        nonlocal told
        if leader and time.monotonic() > told + 1:
            task.steps_done.write_json(step)
            told = time.monotonic()
        if checkpoint_due:
            with tempfile.TemporaryDirectory() as folder:
                if leader:
                    loop.save(Path(folder))
                ray.train.report({"step": step}, ray.train.Checkpoint.from_directory(folder) if leader else None)

    loop.run(task.schedule, task.round.batch, task.round.validation(), after_step)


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
                progress.update(task.schedule.stop_step - progress.n)

    succeeded = False
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
        succeeded = True
    finally:
        finished.set()
        watcher.join()


class _FileRendezvous(Backend):
    """Workers on one machine meet through a file: torch's TCP store would listen on every interface."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="reg-rendezvous-")
        backend, file, size = backend_config.backend, Path(self._folder.name, "store").as_uri(), len(worker_group)

        def join(rank: int) -> None:
            torch.distributed.init_process_group(backend, file, rank=rank, world_size=size)

        ray.get([worker_group.execute_single_async(rank, join, rank) for rank in range(size)])

    def on_shutdown(self, worker_group: Any, backend_config: TorchConfig) -> None:
        self._folder.cleanup()


class _PrivateConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvous
