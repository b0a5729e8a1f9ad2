"""What `reg train` and `reg tune` share: stages that are each done once, so that a repeated command resumes."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from reg.attributes.affect import Scorer
from reg.attributes.model import Model
from reg.attributes.tagging import tag_parts
from reg.cluster.session import Cluster
from reg.cluster.tasks import Hosts, hosted
from reg.config import Config, Stage
from reg.lease import Claim
from reg.parts import part
from reg.progress import say
from reg.storage import Location
from reg.training.batches import Builder, Round
from reg.training.candidates import load_shard
from reg.training.dataset import Dataset
from reg.training.launch import Task, hiring
from reg.training.loop import History, Schedule
from reg.training.objective import Objective
from reg.training.publish import publish
from reg.training.stream import BalancedStream, Stream
from reg.training.workspace import Workspace

MakeObjective = Callable[[Location], Objective]


class Stages:
    """The driver orders the work and holds none of the data. Whatever it sends to a worker names files."""

    data: Dataset
    tagger: Model

    def __init__(self, config: Config, space: Workspace, claim: Claim, cluster: Cluster) -> None:
        self.config, self.space, self.claim, self.cluster = config, space, claim, cluster
        self.hire = hiring(config, cluster)
        if not cluster.private:
            self.hire()

    @property
    def sizes(self) -> list[int]:
        """Of the parts of pairs. The last is for validation."""
        return [one.pairs for one in (*self.data.train, self.data.valid)]

    def once(self, stage: str, do: Callable[[], Any]) -> Any:
        self.claim.check()
        return self.space.once(stage, partial(self.cluster.persist, do))

    def steps(self, stage: Stage) -> int:
        return math.ceil(min(stage.epochs * self.data.pairs, stage.max_examples or math.inf) / stage.batch_size)

    def tag(self, scorer: Callable[[], Scorer] | None = None) -> list[str]:
        """Gives the taggers of the training pairs."""
        pairs = [one.file for one in (*self.data.train, self.data.valid)]
        tagged = [part(self.space / "tagged", number) for number in range(len(pairs))]
        keep_others, on_gpus, home = not self.config.data.tagger, self.config.device != "cpu", self.space / "tagger"
        tag_parts(self.tagger, home, pairs, tagged, self.sizes, self.cluster, keep_others, on_gpus, scorer)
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
        order = (pairs, self.sizes[:-1], self.config.seed)
        stream = BalancedStream(*order, stage.planned_share, stage.balance) if stage.balance else Stream(*order)
        batches.write(label, examples, stream, offset, part(pairs, len(self.sizes) - 1), self.hire())

    def write_with_exemplars(
        self,
        label: str,
        stage: Stage,
        batches: Round,
        examples: Callable[[Hosts], Builder],
        snapshot: Location,
        offset: int = 0,
    ) -> None:
        if not batches.is_written:
            self.hire()
            with hosted([partial(load_shard, folder) for folder in (snapshot / "index").children()]) as shards:
                self.write(label, stage, batches, partial(examples, shards), snapshot / "pairs", offset)

    def task(self, name: str, stage: Stage, objective: MakeObjective, batches: Round, total: int) -> Task:
        schedule, board = Schedule(total, batches.steps.stop, self.config.checkpoint_steps), self.space.board / name
        return Task(objective, self.space / name, batches, schedule, self.config.precision, stage, board, self.claim)

    def publish(self, parts: Mapping[str, Location], facts: Mapping[str, Any], history: dict[str, History]) -> None:
        say("Writing the run and its report")
        facts = {"config": self.config, "data_fingerprint": self.data.fingerprint, **self.data.removed, **facts}
        work = partial(publish, self.space.run, parts, facts, history, self.data.valid.file, self.claim)

        def attempt() -> None:
            crew = self.hire()
            self.cluster.call(partial(work, crew.device), crew)

        self.cluster.persist(attempt)
