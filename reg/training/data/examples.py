"""Turns pairs into self-contained training examples, so that no worker needs the index or the teacher."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from reg.attributes.emotions import to_points
from reg.attributes.levels import UNSET, to_codes
from reg.config.emotions import DIMENSIONS
from reg.config.schema import Config
from reg.config.training import Stage
from reg.corpus.pairs import Pair
from reg.generation.engines.ctranslate2_engine import CTranslate2Engine
from reg.generation.generator import load_prompts
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import to_matrix
from reg.retrieval.planner import Plan, Planner
from reg.run.layout import Layout
from reg.runtime.executor import Actors
from reg.runtime.storage import Location
from reg.training.data.candidates import Candidate, Candidates
from reg.training.data.teacher import Exemplars, Teacher, text_match_scores
from reg.training.objectives.base import Example

_SHARE_REQUESTED = 0.75


def simulate_plan(planner: Planner, pairs: pa.Table, stage: Stage, random: np.random.Generator) -> Plan:
    """Simulate the plans of reply time: the first pairs have no request, and the rest request some of their tags."""
    rows = pairs.drop_columns(["vector", "topic"]).to_pylist()
    truth = to_codes(rows)
    steered = np.arange(len(rows))[:, None] >= round(stage.planned_share * len(rows))
    asked = steered & (random.random(truth.shape) < _SHARE_REQUESTED)
    emotions = to_points(rows)
    if DIMENSIONS[0] in pairs.column_names:  # with affect, most request an emotion, and few request levels too
        for_emotion, not_levels = random.random((2, len(rows), 1)) < _SHARE_REQUESTED
        emotions[~(steered & for_emotion & (random.random(emotions.shape) < _SHARE_REQUESTED))] = np.nan
        asked &= ~(for_emotion & not_levels)
    contexts = [row["context"] for row in rows]
    return planner.plan(contexts, to_matrix(pairs["vector"]), np.where(asked, truth, UNSET), emotions)


class PlainExamples:
    """Builds G1's examples, whose prompts hold the levels and the context."""

    def __init__(self, config: Config, planner: Location, generator: Location) -> None:
        self._stage = config.g1
        self._planner = Planner.load(planner)
        self._prompts = load_prompts(generator, config.prompt)

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        plan = simulate_plan(self._planner, pairs, self._stage, random)
        rows = pairs.select(["context", "reply"]).to_pylist()
        return [
            {
                "source": self._prompts.source(row["context"], levels, asked),
                "target": self._prompts.target(row["reply"]),
            }
            for row, levels, asked in zip(rows, plan.levels, plan.requested, strict=True)
        ]


class Retrieved(NamedTuple):
    """The plan and the retrieved exemplars for each pair. `best` is the top exemplar before any random swap."""

    pairs: list[Pair]
    plan: Plan
    steering: np.ndarray
    best: list[dict[str, Any]]
    candidates: list[list[Candidate]]


class RetrievalExamples:
    """Builds G2's examples. As at reply time, prompts add the best exemplars and, with affect, the emotion."""

    swap_probability = 0.0

    def __init__(self, config: Config, stage: Stage, snapshot: Location, generator: Location, shards: Actors) -> None:
        self.config = config
        self._stage = stage
        self._candidates = Candidates(shards, config.retriever.shards)
        self.planner = Planner.load(Layout(snapshot).planner)
        self.encoder = Encoder.load(Layout(snapshot).retriever)
        self.prompts = load_prompts(generator, config.prompt)
        self.count = config.joint.candidates

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        return self.examples(self.retrieve(pairs, random))

    def retrieve(self, pairs: pa.Table, random: np.random.Generator) -> Retrieved:
        rows = pairs.select(["conversation_id", "context", "reply"]).to_pylist()
        retriever = self.config.retriever
        plan = simulate_plan(self.planner, pairs, self._stage, random)
        steering = scoring.steering(plan, retriever, strict=False)
        queries = scoring.queries(self.encoder, to_matrix(pairs["vector"]), steering, retriever)
        conversation_ids = [row["conversation_id"] for row in rows]
        proposed = self._candidates.proposed(queries, self.count, conversation_ids)
        candidates = self._candidates.augmented(
            proposed, queries, conversation_ids, self.count, self.swap_probability, random
        )
        best = [(found or others)[0].exemplar for found, others in zip(proposed, candidates, strict=True)]
        return Retrieved(rows, plan, steering, best, candidates)

    def examples(self, retrieved: Retrieved) -> list[Example]:
        shown = [
            [candidate.exemplar for candidate in candidates[: self.config.prompt.exemplars]]
            for candidates in retrieved.candidates
        ]
        return [self.example(pair, retrieved.plan, row, shown[row]) for row, pair in enumerate(retrieved.pairs)]

    def example(
        self, pair: Pair, plan: Plan, row: int, exemplars: Sequence[Pair], passages: Sequence[str] = ()
    ) -> Example:
        emotion = plan.emotion_of(row) if self.config.affect.conditioning else ()
        source = self.prompts.source(
            pair["context"], plan.levels[row], plan.requested[row], exemplars, emotion, passages
        )
        return {"source": source, "target": self.prompts.target(pair["reply"])}


class TeacherExamples(RetrievalExamples):
    """Builds the joint stage's examples, which also hold the retriever's inputs and the teacher's scores."""

    def __init__(
        self, config: Config, snapshot: Location, g1: Location, g2: Location, device: str, shards: Actors
    ) -> None:
        super().__init__(config, config.joint, snapshot, g2, shards)
        self.swap_probability = config.joint.swap_probability
        self._teacher = _load_teacher(config, g1, device)

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        retrieved = self.retrieve(pairs, random)
        exemplars = [[candidate.exemplar for candidate in candidates] for candidates in retrieved.candidates]
        teacher_scores = self._teacher(retrieved.pairs, exemplars)
        tokens = self.encoder.tokenize(pairs["context"].to_pylist())
        topics = to_matrix(pairs["topic"])
        return [
            example
            | {
                "query": tokens[n],
                "steering": retrieved.steering[n],
                "topic": topics[n],
                "keys": [candidate.key for candidate in retrieved.candidates[n]],
                "teacher": teacher_scores[n].astype(np.float32),
                "best": "{conversation_id}/{turn}".format(**retrieved.best[n]),
            }
            for n, example in enumerate(self.examples(retrieved))
        ]


def _load_teacher(config: Config, g1: Location, device: str) -> Callable[[Sequence[Pair], Exemplars], np.ndarray]:
    if config.joint.teacher == "text":
        return text_match_scores
    prompts = load_prompts(Layout(g1).generator, config.prompt)
    return Teacher(
        CTranslate2Engine(Layout(g1).ctranslate2, prompts, device, in_bulk=True), prompts, config.joint.teacher
    )
