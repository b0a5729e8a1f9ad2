"""`reg train`: the stages that turn a corpus into a run."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Self

from reg.attributes.tagger_model import NAMES, TaggerModel
from reg.config.schema import Config
from reg.errors import InputError
from reg.generation.engines.ctranslate2_engine import convert
from reg.generation.generator import Generator
from reg.retrieval.encoder import Encoder
from reg.run.layout import Layout
from reg.run.run import Run
from reg.runtime.executor import Actors, Executor
from reg.runtime.lease import Lease
from reg.runtime.placement import Placement
from reg.runtime.pretrained import licence_of, quiet_transformers
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.runtime.workers import WorkerPool
from reg.training.data.batches import Builder, Round
from reg.training.data.dataset import Dataset, input_bytes
from reg.training.data.examples import G1Examples, RetrievalExamples, TeacherExamples
from reg.training.data.stream import POOL
from reg.training.launch import Task, train_round
from reg.training.loop import History
from reg.training.objectives.joint import Joint
from reg.training.objectives.likelihood import Likelihood
from reg.training.stages.base import MakeObjective, Stages, tidy_complete_run
from reg.training.stages.publish import Reporter
from reg.training.stages.refresh import refresh
from reg.training.stages.workspace import Workspace


def train(config: Config, out: str, placement: Placement, reporter: Reporter | None = None) -> Run:
    """Train a run in `out`, or resume the one begun there, and return it."""
    workspace = Workspace(out)
    workspace.check(config)
    if workspace.finished:
        with tempfile.TemporaryDirectory() as scratch:
            data = Dataset.read(config.data, config.seed, Location.of(scratch))
            workspace.check(config, data.fingerprint)
            tidy_complete_run(workspace, data, reporter)
        return Run.open(workspace.run)

    size = input_bytes(config.data)
    with workspace.locked() as lease, placement.open(size, config.workers, config.wait_seconds) as executor:
        executor.require_shared(lease.file, f"--out {out}")
        Pipeline(config, workspace, lease, executor).complete(reporter)
    return Run.open(workspace.run)


def store_pretrained(config: Config, work: Location) -> dict[str, str]:
    """Save the models that training starts from in the work folder, one at a time, and return their terms."""
    for stage, name in _starting_models(config).items():
        target = (
            Layout(work / "refresh-0").retriever if stage == "retriever" else Layout(work / stage / "start").generator
        )
        target.delete()  # an interrupted attempt may have named another model
        with target.uploaded() as folder, quiet_transformers():
            if stage == "retriever":
                Encoder.pretrained(name, config.retriever.context_tokens).save(folder)
            else:
                Generator.pretrained(f"{stage}.model", name, config.seed).save(folder)
    return {name: licence_of(name) for name in _starting_models(config).values()}


def _starting_models(config: Config) -> dict[str, str]:
    generators = {"g1": config.g1.model, "joint": config.joint.model} if config.task == "replies" else {}
    return {"retriever": config.retriever.model} | {stage: name for stage, name in generators.items() if name}


def tagger_for(config: Config, data: Dataset) -> TaggerModel:
    """Return the configured tagger, or else the bundled one that has already tagged the pairs, or else the default."""
    if config.data.tagger:
        return TaggerModel.find(config.data.tagger)
    bundled = map(TaggerModel.find, NAMES if any(data.taggers) else ())
    matching = (model for model in bundled if model.name in data.taggers)
    return next(matching, None) or TaggerModel.find(NAMES[0])


class Pipeline(Stages):
    """The stages of `reg train`: select, tag, index, train G1, train G2 and the retriever jointly, and publish."""

    def __init__(self, config: Config, workspace: Workspace, lease: Lease, executor: Executor) -> None:
        """Read the data and load the models first, so that bad input is refused before the folder is bound to a job."""
        super().__init__(config, workspace, lease, executor)
        self.trunk = self
        """The pipeline that runs the stages shared with its branches."""
        self.data = Dataset.read(config.data, config.seed, workspace.read, executor)
        workspace.check(config, self.data.fingerprint)
        self.tagger = tagger_for(config, self.data)
        terms = workspace.result("start") if workspace.done("start") else self._store_pretrained()
        say(self.data.summary)
        self.allocate()
        self.run_id = workspace.begin(config, self.data.fingerprint)
        self.terms = self.data.terms | workspace.run_once("start", lambda: terms)
        self.unselected_valid = self.data.valid.file
        self.select()
        self.g1_steps = self.steps(config.g1)
        self.joint_steps = self.steps(config.joint)

    def branch(self, config: Config, workspace: Workspace, lease: Lease) -> Self:
        """Return a pipeline for a variant with the same data, models and steps.

        It shares the tags and the first index with the trunk, and also G1 unless its prompt differs.
        """
        variant = copy(self)
        variant.config = config
        variant.workspace = workspace
        variant.lease = lease
        variant.run_id = workspace.begin(config, self.data.fingerprint)
        return variant

    def complete(self, reporter: Reporter | None = None) -> None:
        """Run every stage that is not done yet, and publish the run."""
        self.trunk.index()
        if self.config.task == "retriever":
            return self._publish({}, self.workspace / "refresh-0", reporter)
        g1_pipeline = self.trunk if self.config.prompt == self.trunk.config.prompt else self
        g1 = g1_pipeline.run_once("g1", g1_pipeline._train_g1)
        joint, snapshot = self._train_jointly(g1_pipeline.workspace / "g1/trained")
        self._publish({"g1": g1, "joint": joint}, snapshot, reporter)

    def index(self) -> None:
        """Tag the pairs and build the first index."""
        self.run_once("tag", self.tag)
        self.run_once("refresh-0", partial(self._refresh, self.workspace / "tagged", self.workspace / "refresh-0"))

    def _train_jointly(self, g1: Location) -> tuple[History, Location]:
        """Run the joint rounds, and return their history and the last snapshot of the retriever, planner and index."""
        self.run_once("joint-start", partial(self._start_jointly, g1))
        snapshot = self.trunk.workspace / "refresh-0"
        distils = self.config.joint.teacher != "none"
        rounds = min(self.config.joint.rounds, self.joint_steps) if distils else 1
        bounds = [self.joint_steps * number // rounds for number in range(rounds + 1)]
        for number, (first, stop) in enumerate(pairwise(bounds)):
            label = f"round {number + 1}/{rounds}"
            newer = self.workspace / f"refresh-{number + 1}"
            history = self.run_once(
                f"joint-{number}", partial(self._joint_round, label, range(first, stop), g1, snapshot)
            )
            if distils:
                self.run_once(newer.name, partial(self._refresh_trained, snapshot, newer))
                (self.workspace / f"refresh-{number}").delete()
                snapshot = newer
        return history, snapshot

    def _publish(self, history: dict[str, History], snapshot: Location, reporter: Reporter | None) -> None:
        run = self.workspace.layout
        last = Layout(snapshot)
        joint = self.workspace / "joint"
        parts = {
            run.retriever: last.retriever,
            run.planner: last.planner,
            run.topic_encoder: Layout(joint / "start").retriever if history else last.retriever,
            run.tagger: Layout(self.trunk.workspace.work).tagger,
        }
        if history:
            parts[run.generator] = Layout(joint / "trained").generator
        facts = {
            "run_id": self.run_id,
            "taggers": self.trunk.workspace.result("tag"),
            "terms": self.terms | {"tagger": self.tagger.card["terms"]},
            "redaction": self.trunk.workspace.redaction,
            "tunings": [],
        }
        start = self.workspace / ("joint/start" if self.config.joint.model else "g1/start")
        self.publish(parts, last.index, facts, history, reporter, start if history and self.trunk is self else None)

    def _store_pretrained(self) -> dict[str, str]:
        """Have a worker store the starting models. The driver does it if only it has their folder, or the hub."""
        store = partial(store_pretrained, self.config, self.workspace.work)
        if self.executor.is_cluster and not any(Path(name).is_dir() for name in _starting_models(self.config).values()):
            with suppress(InputError):
                return self.executor.retry(lambda: self.executor.call(store, self.allocate()))
        return store()

    def _refresh(self, pairs: Location, snapshot: Location) -> None:
        refresh(self.config, pairs, snapshot, self.sizes, self.executor, self.allocate)

    def _refresh_trained(self, older: Location, newer: Location) -> None:
        """Build the snapshot `newer` from the pairs of `older`, with the retriever as trained so far."""
        Layout(self.workspace / "joint/trained").retriever.copy_to(Layout(newer).retriever)
        self._refresh(older / "pairs", newer)

    def g1_task(self) -> Task:
        """Write G1's batches, and return the task that trains on them."""
        g1 = self.workspace / "g1"
        snapshot = self.trunk.workspace / "refresh-0"
        stage = self.config.g1
        batches = Round(g1 / "batches-0", range(self.g1_steps), stage.batch_size)
        examples = partial(G1Examples, self.config, snapshot, Layout(g1 / "start").generator)
        self.write_with_exemplars("Preparing G1", stage, batches, examples, snapshot)
        return self.task("g1", stage, partial(Likelihood, config=stage), batches, self.g1_steps)

    def _train_g1(self) -> History:
        """Train G1, convert it for CTranslate2, and return its history."""
        self._copy_from_trunk("g1/start")
        task = self.g1_task()
        trained = train_round("Training G1", task, self.executor, self.allocate)
        self.executor.call(
            partial(convert, Layout(trained).generator, Layout(trained).ctranslate2), WorkerPool(1, threads=1)
        )
        return task.checkpoints.history()

    def _start_jointly(self, g1: Location) -> None:
        """Copy the generator and retriever that the joint stage starts from into its folder."""
        if self.config.joint.model:
            self._copy_from_trunk("joint/start/generator")
        else:
            Layout(g1).generator.copy_to(Layout(self.workspace / "joint/start").generator)
        Layout(self.trunk.workspace / "refresh-0").retriever.copy_to(Layout(self.workspace / "joint/start").retriever)

    def _copy_from_trunk(self, name: str) -> None:
        """Copy a folder from the trunk's workspace, unless this pipeline is the trunk."""
        if self.trunk is not self:
            (self.trunk.workspace / name).copy_to(self.workspace / name)

    def _joint_round(self, label: str, steps: range, g1: Location, snapshot: Location) -> History:
        """Write the batches of one joint round, train on them, and return the stage's history so far."""
        joint = self.workspace / "joint"
        stage = self.config.joint
        batches = Round(joint / f"batches-{steps.start}", steps, stage.batch_size)
        # Continue the stream where G1 stopped: its teacher scores are most informative on pairs that it has not seen.
        pairs_consumed = self.g1_steps * self.config.g1.batch_size * (POOL if self.config.g1.balance else 1)
        offset = pairs_consumed // (POOL if stage.balance else 1)
        pool = self.allocate()
        g2 = Layout(joint / "start").generator
        examples: Callable[[Actors], Builder] = partial(TeacherExamples, self.config, snapshot, g1, g2, pool.device)
        objective: MakeObjective = partial(Joint, config=stage, prefers_levels=self.config.prompt.levels)
        if stage.teacher == "none":
            examples = partial(RetrievalExamples, self.config, stage, snapshot, g2)
            objective = partial(Likelihood, config=stage)
        self.write_with_exemplars(f"Teacher, {label}", stage, batches, examples, snapshot, offset)
        task = self.task("joint", stage, objective, batches, self.joint_steps)
        train_round(f"Joint, {label}", task, self.executor, self.allocate)
        return task.checkpoints.history()
