"""A tuning in progress, and the base class of the tuning methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

from reg.attributes.tagger_model import TaggerModel
from reg.config.schema import Config
from reg.config.training import OWN_INDEX, Stage
from reg.errors import JobError
from reg.run.layout import Layout
from reg.run.manifest import Tuning
from reg.run.run import Run
from reg.runtime.executor import Actors, Executor
from reg.runtime.lease import Lease
from reg.runtime.storage import Location
from reg.tagging.parts import affect_columns
from reg.training.data.batches import Builder, Round
from reg.training.data.dataset import Dataset
from reg.training.data.examples import RetrievalExamples
from reg.training.launch import train_round
from reg.training.loop import History
from reg.training.objectives.likelihood import Likelihood
from reg.training.stages.base import MakeObjective, Stages
from reg.training.stages.publish import Reporter
from reg.training.stages.refresh import embed
from reg.training.stages.workspace import Workspace


class TuningJob(Stages):
    """Holds a copy of the run's models and index, and offers the stages with which a method changes them."""

    def __init__(
        self, run: Run, data: Dataset, config: Config, workspace: Workspace, lease: Lease, executor: Executor
    ) -> None:
        super().__init__(config, workspace, lease, executor)
        self.run = run
        self.data = data
        self.tagger = TaggerModel.load(run.layout.tagger)
        self.run_id = workspace.begin(config, data.fingerprint)
        self.snapshot = workspace / "snapshot"
        self.start = workspace / "tune/start"
        self.history = dict[str, History]()
        self.models = Layout(self.snapshot)
        self.generator = Layout(self.start).generator
        self.has_affect = run.was_tuned("affect")
        self.interlocutor: Location | None = None
        self.run_once("copy", self._copy_run)

    def prepare(self) -> None:
        """Tag and embed the pairs. In a run with affect, they get their emotions too."""
        if self.config.data.train != [OWN_INDEX]:
            self.select()
        self.run_once("tag", partial(self.tag, [partial(affect_columns, self.models.affect)] * self.has_affect))
        tagged = self.workspace / "tagged"
        self.run_once(
            "embed", lambda: len(embed(self.config, tagged, self.snapshot, self.sizes, self.executor, self.allocate()))
        )

    def examples(self, kind: Callable[..., Builder] = RetrievalExamples, *args: Any) -> Callable[[Actors], Builder]:
        """Return a factory that makes an example builder of this kind from the index's actors."""
        return partial(kind, *args, self.config, self.config.tune, self.snapshot, Layout(self.start).generator)

    def train(self, name: str, stage: Stage, objective: MakeObjective, write: Callable[[Round], None]) -> Location:
        """Train a stage from the models in its `start` folder, and return its `trained` folder."""

        def run_stage() -> History:
            batches = Round(self.workspace / f"{name}/batches", range(self.steps(stage)), stage.batch_size)
            write(batches)
            task = self.task(name, stage, objective, batches, len(batches.steps))
            train_round("Tuning" if name == "tune" else name.capitalize(), task, self.executor, self.allocate)
            return task.checkpoints.history()

        self.history[name] = self.run_once(name, run_stage)
        return self.workspace / f"{name}/trained"

    def tune(self, objective: MakeObjective, examples: Callable[[Actors], Builder]) -> None:
        """Run the stage that trains the generator."""
        stage = self.config.tune
        write = partial(self.write_with_exemplars, "Preparing", stage, examples=examples, snapshot=self.snapshot)
        self.generator = Layout(self.train("tune", stage, objective, write)).generator

    def finish(self, terms: dict[str, str], reporter: Reporter | None) -> None:
        """Publish the new run, with a manifest that extends the old run's."""
        old = self.run.manifest
        method = self.config.tune.method
        assert method
        intention = ": ".join(filter(None, (self.config.intention, ", ".join(self.config.reward.words)))) or None
        tunings = [*old.tunings, Tuning(method=method, of_run=old.run_id, intention=intention)]
        terms = terms | self.data.terms | old.terms
        # The new run inherits the old index and weights, so it is only as redacted as the weaker of the two.
        redaction = min(old.redaction, self.workspace.redaction)
        facts = {
            "run_id": self.run_id,
            "taggers": old.taggers,
            "tunings": tunings,
            "terms": terms,
            "redaction": redaction,
        }
        new = self.workspace.layout
        parts = dict(zip(self._copied_parts(new), self._copied_parts(self.models), strict=True))
        parts[new.generator] = self.generator
        if self.interlocutor:
            parts[new.interlocutor] = self.interlocutor
        # With affect, the starting generator would be shown tokens that it has never seen.
        start = self.start if self.history and method != "affect" else None
        self.publish(parts, self.models.index, facts, self.history, reporter, start)

    def _copied_parts(self, layout: Layout[Location]) -> list[Location]:
        """Return the parts that are copied from the old run to the snapshot, and from there to the new run."""
        parts = [layout.retriever, layout.planner, layout.topic_encoder, layout.tagger]
        return [*parts, layout.affect] if self.has_affect else parts

    def _copy_run(self) -> None:
        self.run.layout.generator.copy_to(self.generator)
        for source, target in zip(self._copied_parts(self.run.layout), self._copied_parts(self.models), strict=True):
            source.copy_to(target)
        for shard in self.run.shards:
            shard.copy_to(self.models.index / shard.name)
        if Run.open(self.run.folder).shards != self.run.shards:
            self.workspace.work.delete()
            raise JobError(f"{self.run.folder}: its index changed while it was copied; repeat the command")


class TuningMethod:
    """The base class of the tuning methods. By itself, it continues likelihood training."""

    def __init__(self, run: Run, config: Config) -> None:
        """Subclasses reject bad input here, before any work begins."""
        self.config = config
        self.terms = dict[str, str]()
        self.inputs = ""
        """The method's extra inputs as text, to detect that they have changed since an interrupted attempt."""

    def apply(self, job: TuningJob) -> list[str]:
        """Run the method's stages, and return lines to show the user."""
        job.prepare()
        job.tune(partial(Likelihood, config=self.config.tune), job.examples())
        return []
