"""A tuning in progress: a copy of the run's parts, which a method changes, and the stages that it does so with."""

from collections.abc import Callable
from functools import partial
from typing import Any

from reg.attributes.affect import Scorer
from reg.attributes.model import Model
from reg.cluster.session import Cluster
from reg.cluster.tasks import Hosts
from reg.config import Config, Stage
from reg.errors import JobError
from reg.lease import Claim
from reg.run import Run, Tuning
from reg.storage import Location
from reg.training.batches import Builder, Round
from reg.training.dataset import Dataset
from reg.training.examples import RetrievalExamples
from reg.training.launch import train_round
from reg.training.likelihood import Likelihood
from reg.training.loop import History
from reg.training.refresh import embed
from reg.training.stages import MakeObjective, Stages
from reg.training.workspace import Workspace


class Job(Stages):
    def __init__(
        self, run: Run, data: Dataset, config: Config, space: Workspace, claim: Claim, cluster: Cluster
    ) -> None:
        super().__init__(config, space, claim, cluster)
        self.run, self.data, self.tagger = run, data, Model.load(run.folder / "tagger")
        self.run_id, self.snapshot = space.begin(config, data.fingerprint), space / "snapshot"
        self.start, self.history = space / "tune/start", dict[str, History]()
        kept = ["retriever", "planner", "topic-encoder", "tagger"] + ["affect"] * run.was_tuned("affect")
        self.parts = {name: self.snapshot / name for name in kept} | {"generator": self.start / "generator"}
        """What the new run will be made of, but for the index."""
        self.once("copy", self._copy)

    def prepare(self) -> None:
        """Tags and embeds the pairs. In a run with affect, they get their emotions too."""
        scorer = partial(Scorer.load, self.parts["affect"]) if "affect" in self.parts else None
        self.once("tag", partial(self.tag, scorer))
        self.once(
            "embed", lambda: len(embed(self.config, self.space / "tagged", self.snapshot, self.sizes, self.hire()))
        )

    def examples(self, kind: Callable[..., Builder] = RetrievalExamples, *more: Any) -> Callable[[Hosts], Builder]:
        return partial(kind, *more, self.config, self.config.tune, self.snapshot, self.start / "generator")

    def train(self, name: str, stage: Stage, objective: MakeObjective, write: Callable[[Round], None]) -> Location:
        """One stage, from the models in its `start` to those in its `trained`, which it gives."""

        def do() -> History:
            write(batches := Round(self.space / f"{name}/batches", range(self.steps(stage)), stage.batch_size))
            task = self.task(name, stage, objective, batches, len(batches.steps))
            train_round("Tuning" if name == "tune" else name.capitalize(), task, self.cluster, self.hire)
            return task.checkpoints.history()

        self.history[name] = self.once(name, do)
        return self.space / f"{name}/trained"

    def tune(self, objective: MakeObjective, examples: Callable[[Hosts], Builder]) -> None:
        """The stage that trains the generator."""
        stage = self.config.tune
        write = partial(self.write_with_exemplars, "Preparing", stage, examples=examples, snapshot=self.snapshot)
        self.parts["generator"] = self.train("tune", stage, objective, write) / "generator"

    def finish(self, terms: dict[str, str]) -> None:
        old, method = self.run.manifest, self.config.tune.method
        assert method
        intention = ": ".join(filter(None, (self.config.intention, ", ".join(self.config.reward.words)))) or None
        tunings = [*old.tunings, Tuning(method=method, of_run=old.run_id, intention=intention)]
        terms = terms | self.data.terms | old.terms
        facts = {"run_id": self.run_id, "taggers": old.taggers, "tunings": tunings, "terms": terms}
        self.publish(self.parts | {"index/1": self.snapshot / "index"}, facts, self.history)

    def _copy(self) -> None:
        for name, place in self.parts.items():
            (self.run.folder / name).copy_to(place)
        for shard in self.run.shards:
            shard.copy_to(self.snapshot / "index" / shard.name)
        if Run.open(self.run.folder).shards != self.run.shards:
            self.space.work.delete()
            raise JobError(f"{self.run.folder}: its index changed while it was copied; repeat the command")


class Method:
    """More likelihood training, and the interface of the other methods."""

    def __init__(self, run: Run, config: Config) -> None:
        """Refuses what it can before any work begins."""
        self.config, self.terms, self.inputs = config, dict[str, str](), ""
        """`inputs` tells whether a file that it reads has changed since an interrupted attempt."""

    def apply(self, job: Job) -> list[str]:
        """Gives lines for the user."""
        job.prepare()
        job.tune(partial(Likelihood, config=self.config.tune), job.examples())
        return []
