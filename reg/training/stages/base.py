"""What `reg train` and `reg tune` share: stages that each run once, so that repeating a command resumes it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from reg.attributes.tagger_model import TaggerModel
from reg.config.schema import Config
from reg.config.training import Stage
from reg.errors import InputError, JobError
from reg.retrieval.index import Shard
from reg.run.layout import Layout
from reg.runtime.executor import Actors, Executor
from reg.runtime.gpus import best_device
from reg.runtime.lease import Lease
from reg.runtime.parts import Part, part
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.tagging.parts import AddColumns, tag_parts
from reg.training.data.batches import Builder, Round
from reg.training.data.dataset import Dataset
from reg.training.data.stream import BalancedStream, Stream
from reg.training.launch import Task, allocator
from reg.training.loop import History, Schedule
from reg.training.objectives.base import Objective
from reg.training.stages.publish import Reporter, publish
from reg.training.stages.select import select
from reg.training.stages.workspace import Workspace

MakeObjective = Callable[[Location], Objective]


class Stages:
    """The base class of a training job's sequence of stages.

    It runs on the driver, which schedules the work and holds none of the data: workers are sent file locations.
    """

    data: Dataset
    tagger: TaggerModel

    def __init__(self, config: Config, workspace: Workspace, lease: Lease, executor: Executor) -> None:
        self.config = config
        self.workspace = workspace
        self.lease = lease
        self.executor = executor
        self.allocate = allocator(config, executor)
        if executor.is_cluster:
            self.allocate()

    @property
    def sizes(self) -> list[int]:
        """The number of pairs in each part of the data. The last part is for validation."""
        return [data_part.pairs for data_part in (*self.data.train, self.data.valid)]

    def run_once(self, stage: str, do: Callable[[], Any]) -> Any:
        """Check the lease, then run a stage with retries unless it is done already, and return its result."""
        self.lease.check()
        return self.workspace.run_once(stage, partial(self.executor.retry, do))

    def steps(self, stage: Stage) -> int:
        """Return the number of training steps in a stage."""
        examples = min(stage.epochs * self.data.pairs, stage.max_examples or math.inf)
        return math.ceil(examples / stage.batch_size)

    def select(self) -> None:
        """Leave out the poor pairs, of validation too, and say how many they were."""
        if (min_empathy := self.config.data.min_empathy) is None:
            return
        folder = self.workspace / "selected"
        sizes = self.run_once(
            "select", partial(select, [*self.data.train, self.data.valid], min_empathy, folder, self.executor)
        )
        *train, valid = (Part(part(folder, number), size) for number, size in enumerate(sizes))
        say(
            f"Leaving out {self.data.pairs - sum(sizes[:-1]):,} of {self.data.pairs:,} training pairs and "
            f"{self.data.valid.pairs - valid.pairs:,} validation pairs, which the scorer rates poorly; "
            "data.min_empathy=null keeps them"
        )
        self.data = replace(self.data, train=[kept for kept in train if kept.pairs], valid=valid)

    def tag(self, more_columns: Sequence[Callable[[], AddColumns]] = ()) -> list[str]:
        """Tag the training and validation pairs, and return the names of the taggers of the training pairs."""
        pairs = [data_part.file for data_part in (*self.data.train, self.data.valid)]
        tagged = [part(self.workspace / "tagged", number) for number in range(len(pairs))]
        keep_others = not self.config.data.tagger
        on_gpus = self.config.device != "cpu"
        tagger_folder = Layout(self.workspace.work).tagger
        tag_parts(
            self.tagger, tagger_folder, pairs, tagged, self.sizes, self.executor, keep_others, on_gpus, more_columns
        )
        return sorted({name if name and keep_others else self.tagger.name for name in self.data.taggers})

    def write(
        self,
        label: str,
        stage: Stage,
        batches: Round,
        examples: Callable[[], Builder],
        pairs: Location,
        offset: int = 0,
    ) -> None:
        """Build and store a round's batches, from the stream of `pairs` starting at `offset`."""
        stream_args = (pairs, self.sizes[:-1], self.config.seed)
        stream = (
            BalancedStream(*stream_args, stage.planned_share, stage.balance) if stage.balance else Stream(*stream_args)
        )
        validation = part(pairs, len(self.sizes) - 1)
        batches.write(label, examples, stream, offset, validation, self.executor, self.allocate())

    def write_with_exemplars(
        self,
        label: str,
        stage: Stage,
        batches: Round,
        examples: Callable[[Actors], Builder],
        snapshot: Location,
        offset: int = 0,
    ) -> None:
        """Build and store a round's batches, with the snapshot's index shards loaded as actors for retrieval."""
        if not batches.is_written:
            self.allocate()
            loaders = [partial(Shard.load, folder) for folder in Layout(snapshot).index.children()]
            with self.executor.actors(loaders) as shards:
                self.write(label, stage, batches, partial(examples, shards), snapshot / "pairs", offset)

    def task(self, name: str, stage: Stage, objective: MakeObjective, batches: Round, total: int) -> Task:
        """Return the task that trains on `batches`, as one round of a stage of `total` steps."""
        schedule = Schedule(total, batches.steps.stop, self.config.checkpoint_steps)
        board = self.workspace.layout.tensorboard / name
        return Task(
            objective, self.workspace / name, batches, schedule, self.config.precision, stage, board, self.lease
        )

    def publish(
        self,
        parts: Mapping[Location, Location],
        index: Location,
        facts: Mapping[str, Any],
        history: dict[str, History],
        reporter: Reporter | None,
        start: Location | None,
    ) -> None:
        """Assemble the finished run on a worker, then report how it compares with the generator in `start`."""
        say("Writing the run")
        facts = {"config": self.config, "data_fingerprint": self.data.fingerprint, **self.data.removed, **facts}
        write = partial(publish, self.workspace.layout, parts, index, facts, history, self.lease)
        self.executor.retry(lambda: self.executor.call(write, self.allocate()))

        def report(reporter: Reporter) -> None:
            pool = self.allocate()
            write = partial(reporter, self.workspace.run, self.data.valid.file, pool.device, start)
            if verdict := self.executor.call(write, pool):
                say(verdict)

        if reporter:
            with reporting(self.workspace):
                self.executor.retry(partial(report, reporter))


@contextmanager
def reporting(workspace: Workspace) -> Iterator[None]:
    """If the report fails, say that the run itself is complete."""
    say("Writing its report")
    try:
        yield
    except Exception as error:
        # Show only the type of another library's error, since its message may quote the corpus.
        cause = error if isinstance(error, InputError | JobError | OSError) else type(error).__name__
        raise JobError(
            f"{workspace.run} is complete, but its report failed ({cause}); repeat the command to try that again"
        ) from None


def tidy_complete_run(workspace: Workspace, data: Dataset, reporter: Reporter | None) -> None:
    """Tidy a complete run and write its report, in case an earlier command stopped before it did so."""
    say(f"{workspace.run} is complete already")
    workspace.tidy()
    if reporter and not workspace.layout.report.exists():
        with reporting(workspace):
            reporter(workspace.run, data.valid.file, best_device(), None)
