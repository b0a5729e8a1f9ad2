"""`reg train`: the stages that turn a corpus into a run."""

import tempfile
from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import pairwise
from typing import Self

from reg.attributes.model import NAMES, Model
from reg.cluster.crew import Crew
from reg.cluster.session import Cluster, connect
from reg.cluster.tasks import Hosts
from reg.config import Config
from reg.generation.engines import convert
from reg.generation.generator import Generator
from reg.lease import Claim
from reg.pretrained import terms_of
from reg.progress import say
from reg.retrieval.encoder import Encoder
from reg.run import Run
from reg.storage import Location
from reg.training.batches import Builder, Round
from reg.training.dataset import Dataset
from reg.training.examples import PlainExamples, RetrievalExamples, TeacherExamples
from reg.training.joint import Joint
from reg.training.launch import Task, train_round
from reg.training.likelihood import Likelihood
from reg.training.loop import History
from reg.training.refresh import refresh
from reg.training.stages import MakeObjective, Stages
from reg.training.stream import POOL
from reg.training.workspace import Workspace


def train(config: Config, out: str, address: str | None = None) -> Run:
    space = Workspace(out)
    space.check(config)
    if space.finished:
        with tempfile.TemporaryDirectory() as scratch:
            space.check(config, Dataset.read(config.data, config.seed, Location.of(scratch)).fingerprint)
        say(f"{out} is complete already")
        space.tidy()
        return Run.open(space.run)

    with space.held() as claim, connect(address, config.workers, config.wait_seconds) as cluster:
        cluster.require_shared(claim.file, f"--out {out}")
        Pipeline(config, space, claim, cluster).complete()
    return Run.open(space.run)


def pretrained_models(config: Config) -> dict[str, Generator | Encoder]:
    """By their place in the work folder."""
    models: dict[str, Generator | Encoder] = {
        "refresh-0/retriever": Encoder.pretrained(config.retriever.model, config.retriever.context_tokens),
    }
    if config.task == "retriever":
        return models
    models["g1/start/generator"] = Generator.pretrained("g1.model", config.g1.model, config.seed)
    if config.joint.model:
        models["joint/start/generator"] = Generator.pretrained("joint.model", config.joint.model, config.seed)
    return models


def tagger_for(config: Config, data: Dataset) -> Model:
    """Unless the config names one, the bundled tagger whose tags the pairs have already, or else the default."""
    if config.data.tagger:
        return Model.find(config.data.tagger)
    matching = (model for model in map(Model.find, NAMES if any(data.taggers) else ()) if model.name in data.taggers)
    return next(matching, None) or Model.find(NAMES[0])


class Pipeline(Stages):
    def __init__(self, config: Config, space: Workspace, claim: Claim, cluster: Cluster) -> None:
        """All that can be refused is tried before the folder is bound to this job."""
        super().__init__(config, space, claim, cluster)
        self.trunk = self
        """The pipeline that does the stages which several can share."""
        self.data = Dataset.read(config.data, config.seed, space.read, cluster)
        space.check(config, self.data.fingerprint)
        models, self.tagger = {} if space.done("start") else pretrained_models(config), tagger_for(config, self.data)
        say(self.data.summary)
        self.hire()
        self.run_id = space.begin(config, self.data.fingerprint)
        self.terms = self.data.terms | space.once("start", partial(self._start, models))

        self.g1_steps, self.joint_steps = self.steps(config.g1), self.steps(config.joint)

    def branch(self, config: Config, space: Workspace, claim: Claim) -> Self:
        """For a variant with the same data, models and steps. It shares the tags, the first index and, mostly, G1."""
        other = copy(self)
        other.config, other.space, other.claim = config, space, claim
        other.run_id = space.begin(config, self.data.fingerprint)
        return other

    def complete(self) -> None:
        self.trunk.index()
        if self.config.task == "retriever":
            return self._publish({}, self.space / "refresh-0")
        owner = self.trunk if self.config.prompt.levels == self.trunk.config.prompt.levels else self
        g1 = owner.once("g1", owner._g1)
        joint, snapshot = self._train_jointly(owner.space / "g1/trained")
        self._publish({"g1": g1, "joint": joint}, snapshot)

    def index(self) -> None:
        self.once("tag", self.tag)
        self.once("refresh-0", partial(self._refresh, self.space / "tagged", self.space / "refresh-0"))

    def _train_jointly(self, g1: Location) -> tuple[History, Location]:
        """Also gives the last snapshot of the retriever, the planner and the index."""
        self.once("joint-start", partial(self._start_jointly, g1))
        snapshot, distils = self.trunk.space / "refresh-0", self.config.joint.teacher != "none"
        rounds = min(self.config.joint.rounds, self.joint_steps) if distils else 1
        bounds = [self.joint_steps * number // rounds for number in range(rounds + 1)]
        for number, (first, stop) in enumerate(pairwise(bounds)):
            label, newer = f"round {number + 1}/{rounds}", self.space / f"refresh-{number + 1}"
            history = self.once(f"joint-{number}", partial(self._joint_round, label, range(first, stop), g1, snapshot))
            if distils:
                self.once(newer.name, partial(self._refresh_trained, snapshot, newer))
                (self.space / f"refresh-{number}").delete()
                snapshot = newer
        return history, snapshot

    def _publish(self, history: dict[str, History], last: Location) -> None:
        parts = {
            "retriever": last / "retriever",
            "planner": last / "planner",
            "index/1": last / "index",
            "topic-encoder": self.space / "joint/start/retriever" if history else last / "retriever",
            "tagger": self.trunk.space / "tagger",
        } | ({"generator": self.space / "joint/trained/generator"} if history else {})
        terms = self.terms | {"tagger": self.tagger.card["terms"]}
        self.publish(parts, {"run_id": self.run_id, "taggers": self.trunk.space.result("tag"), "terms": terms}, history)

    def _start(self, models: dict[str, Generator | Encoder]) -> dict[str, str]:
        """Put the pretrained models in the run's storage, so that no worker needs the hub. Gives their terms."""
        while models:
            name, model = models.popitem()
            with (self.space / name).uploaded() as folder:
                model.save(folder)
        generators = (self.config.g1.model, self.config.joint.model) if self.config.task == "replies" else ()
        return {name: terms_of(name) for name in (*generators, self.config.retriever.model) if name}

    def _refresh(self, pairs: Location, snapshot: Location) -> None:
        refresh(self.config, pairs, snapshot, self.sizes, self.cluster, self.hire)

    def _refresh_trained(self, older: Location, newer: Location) -> None:
        (self.space / "joint/trained/retriever").copy_to(newer / "retriever")
        self._refresh(older / "pairs", newer)

    def g1_task(self) -> Task:
        g1, snapshot, stage = self.space / "g1", self.trunk.space / "refresh-0", self.config.g1
        batches = Round(g1 / "batches-0", range(self.g1_steps), stage.batch_size)
        examples = partial(PlainExamples, self.config, snapshot / "planner", g1 / "start/generator")
        self.write("Preparing G1", stage, batches, examples, snapshot / "pairs")
        return self.task("g1", stage, partial(Likelihood, config=stage), batches, self.g1_steps)

    def _g1(self) -> History:
        self._borrow("g1/start")
        task = self.g1_task()
        trained = train_round("Training G1", task, self.cluster, self.hire)
        self.cluster.call(partial(convert, trained / "generator", trained / "ctranslate2"), Crew(1, threads=1))
        return task.checkpoints.history()

    def _start_jointly(self, g1: Location) -> None:
        if self.config.joint.model:
            self._borrow("joint/start/generator")
        else:
            (g1 / "generator").copy_to(self.space / "joint/start/generator")
        (self.trunk.space / "refresh-0/retriever").copy_to(self.space / "joint/start/retriever")

    def _borrow(self, name: str) -> None:
        if self.trunk is not self:
            (self.trunk.space / name).copy_to(self.space / name)

    def _joint_round(self, label: str, steps: range, g1: Location, snapshot: Location) -> History:
        joint, stage = self.space / "joint", self.config.joint
        batches = Round(joint / f"batches-{steps.start}", steps, stage.batch_size)
        # The stream goes on where G1 stopped: its scores as a teacher mean most on pairs that it has not seen.
        passed = self.g1_steps * self.config.g1.batch_size * (POOL if self.config.g1.balance else 1)
        offset, crew = passed // (POOL if stage.balance else 1), self.hire()
        g2 = joint / "start/generator"
        examples: Callable[[Hosts], Builder] = partial(TeacherExamples, self.config, snapshot, g1, g2, crew.device)
        objective: MakeObjective = partial(Joint, config=stage, prefers_levels=self.config.prompt.levels)
        if stage.teacher == "none":
            examples = partial(RetrievalExamples, self.config, stage, snapshot, g2)
            objective = partial(Likelihood, config=stage)
        self.write_with_exemplars(f"Teacher, {label}", stage, batches, examples, snapshot, offset)
        task = self.task("joint", stage, objective, batches, self.joint_steps)
        train_round(f"Joint, {label}", task, self.cluster, self.hire)
        return task.checkpoints.history()
