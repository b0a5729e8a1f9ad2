"""Pairs become examples that hold all that a training step needs, so that no worker needs the index or the teacher."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from reg.attributes.levels import UNSET, to_codes
from reg.attributes.planner import Plan, Planner
from reg.cluster.tasks import Hosts
from reg.config import Config, Stage
from reg.corpus.pairs import Pair
from reg.generation.engines import CTranslate2Engine
from reg.generation.generator import load_prompts
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import to_matrix
from reg.storage import Location
from reg.training.candidates import Candidates
from reg.training.objective import Example
from reg.training.teacher import Exemplars, Teacher, by_own_words

_SHARE_OF_LEVELS_REQUESTED = 0.75


def rehearse(planner: Planner, pairs: pa.Table, stage: Stage, random: np.random.Generator) -> Plan:
    """Plans as they come at reply time: the first have no request, and the others ask for some of the true levels."""
    rows = pairs.drop_columns(["vector", "topic"]).to_pylist()
    truth = to_codes(rows)
    steered = np.arange(len(rows))[:, None] >= round(stage.planned_share * len(rows))
    requests = np.where(steered & (random.random(truth.shape) < _SHARE_OF_LEVELS_REQUESTED), truth, UNSET)
    return planner.plan([row["context"] for row in rows], to_matrix(pairs["vector"]), requests)


class PlainExamples:
    """For G1: levels and context."""

    def __init__(self, config: Config, planner: Location, generator: Location) -> None:
        self._stage, self._planner = config.g1, Planner.load(planner)
        self._prompts = load_prompts(generator, config.prompt)

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        plan = rehearse(self._planner, pairs, self._stage, random)
        rows = pairs.select(["context", "reply"]).to_pylist()
        return [
            {
                "source": self._prompts.source(row["context"], levels, asked),
                "target": self._prompts.target(row["reply"]),
            }
            for row, levels, asked in zip(rows, plan.levels, plan.requested, strict=True)
        ]


class RetrievalExamples:
    """For the joint stage: also the best candidates' text and, with a teacher, what the retriever learns from."""

    def __init__(
        self, config: Config, snapshot: Location, shards: Hosts, g1: Location, g2: Location, device: str
    ) -> None:
        self._config, self._candidates = config, Candidates(shards, config.retriever.shards)
        self._planner, self._encoder = Planner.load(snapshot / "planner"), Encoder.load(snapshot / "retriever")
        self._prompts, self._teacher = load_prompts(g2, config.prompt), _teacher(config, g1, device)

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        joint, rows = self._config.joint, pairs.select(["conversation_id", "context", "reply"]).to_pylist()
        plan = rehearse(self._planner, pairs, joint, random)
        steering = scoring.steering(plan, self._config.retriever, strict=False)
        queries = scoring.queries(self._encoder, to_matrix(pairs["vector"]), steering, self._config.retriever)
        own = [row["conversation_id"] for row in rows]
        proposed = self._candidates.proposed(queries, joint.candidates, own)
        chance = joint.swap_probability if self._teacher else 0
        candidates = self._candidates.augmented(proposed, queries, own, joint.candidates, chance, random)
        exemplars = [[one.exemplar for one in found] for found in candidates]
        shown = [[exemplar["reply"] for exemplar in found[: self._config.prompt.exemplars]] for found in exemplars]
        examples = [
            {
                "source": self._prompts.source(row["context"], plan.levels[n], plan.requested[n], shown[n]),
                "target": self._prompts.target(row["reply"]),
            }
            for n, row in enumerate(rows)
        ]
        if not self._teacher:
            return examples
        teacher = self._teacher(rows, exemplars)
        tokens, topics = self._encoder.tokenize([row["context"] for row in rows]), to_matrix(pairs["topic"])
        return [
            example
            | {
                "query": tokens[n],
                "steering": steering[n],
                "topic": topics[n],
                "keys": [one.key for one in candidates[n]],
                "teacher": teacher[n].astype(np.float32),
                "best": "{conversation_id}/{turn}".format(**proposed[n][0].exemplar),
            }
            for n, example in enumerate(examples)
        ]


def _teacher(config: Config, g1: Location, device: str) -> Callable[[Sequence[Pair], Exemplars], np.ndarray] | None:
    if config.joint.teacher == "none":
        return None
    if config.joint.teacher == "text":
        return by_own_words
    prompts = load_prompts(g1 / "generator", config.prompt)
    return Teacher(CTranslate2Engine(g1 / "ctranslate2", prompts, device, in_bulk=True), prompts, config.joint.teacher)
