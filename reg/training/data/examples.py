"""Turns pairs into self-contained training examples, so that no worker needs the index or the teacher."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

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
from reg.retrieval.calibration import word_vectors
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
_HINDSIGHT_CANDIDATES = 32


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


def likest(replies: Sequence[str], candidates: Sequence[Sequence[str]]) -> list[int]:
    """Return, for each reply, which of its equally many candidates shares the most telling words with it."""
    words = word_vectors([*replies, *chain.from_iterable(candidates)])
    owners = np.arange(len(replies)).repeat(len(candidates[0]))
    likeness = np.asarray(words[len(replies) :].multiply(words[owners]).sum(axis=1))
    return list(likeness.reshape(len(replies), -1).argmax(axis=1))


class Retrieved(NamedTuple):
    """The plan for each pair, the query that it leads to, and the candidates that this finds, best first."""

    pairs: list[Pair]
    plan: Plan
    queries: np.ndarray
    candidates: list[list[Candidate]]
    shown: list[list[Pair]]
    """The exemplars for its prompt."""


class RetrievalExamples:
    """Builds G2's examples. As at reply time, prompts add the best exemplars and, with affect, the emotion."""

    def __init__(self, config: Config, stage: Stage, snapshot: Location, generator: Location, shards: Actors) -> None:
        self.config = config
        self._stage = stage
        self._candidates = Candidates(shards, config.retriever.shards)
        self.planner = Planner.load(Layout(snapshot).planner)
        self.encoder = Encoder.load(Layout(snapshot).retriever)
        self.prompts = load_prompts(generator, config.prompt)
        self.count = config.joint.candidates
        self._hindsight = stage.hindsight * float(self.planner.scale < 1)

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        return self.examples(self.retrieve(pairs, random))

    def retrieve(self, pairs: pa.Table, random: np.random.Generator) -> Retrieved:
        rows = pairs.select(["conversation_id", "context", "reply"]).to_pylist()
        plan = simulate_plan(self.planner, pairs, self._stage, random)
        queries = scoring.queries(self.encoder, to_matrix(pairs["vector"]), plan, self.config.retriever, strict=False)
        conversation_ids = [row["conversation_id"] for row in rows]
        count = max(self.count, _HINDSIGHT_CANDIDATES) if self._hindsight else self.count
        proposed = self._candidates.proposed(queries, count, conversation_ids)
        padded = self._candidates.augmented(proposed, queries, conversation_ids, count, 0, random)
        exemplars = [[candidate.exemplar for candidate in found] for found in padded]
        if self._hindsight:
            chosen = likest([row["reply"] for row in rows], [[one["reply"] for one in found] for found in exemplars])
            for row in np.flatnonzero(random.random(len(rows)) < self._hindsight):
                exemplars[row].insert(0, exemplars[row].pop(chosen[row]))
        shown = [found[: self.config.prompt.exemplars] for found in exemplars]
        return Retrieved(rows, plan, queries, [found[: self.count] for found in padded], shown)

    def examples(self, retrieved: Retrieved) -> list[Example]:
        return [
            self.example(pair, retrieved.plan, row, retrieved.shown[row]) for row, pair in enumerate(retrieved.pairs)
        ]

    def example(
        self, pair: Pair, plan: Plan, row: int, exemplars: Sequence[Pair], passages: Sequence[str] = ()
    ) -> Example:
        emotion = plan.emotion_of(row) if self.config.affect.conditioning else ()
        source = self.prompts.source(
            pair["context"], plan.levels[row], plan.requested[row], exemplars, emotion, passages
        )
        return {"source": source, "target": self.prompts.target(pair["reply"])}


class G1Examples(RetrievalExamples):
    """Builds G1's examples. Each shows at most one exemplar, since that is how the teacher will show them."""

    def __init__(self, config: Config, snapshot: Location, generator: Location, shards: Actors) -> None:
        super().__init__(config, config.g1, snapshot, generator, shards)
        self._hindsight = config.g1.hindsight if config.prompt.exemplars else 0

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        retrieved = self.retrieve(pairs, random)
        is_shown = random.random(len(pairs)) >= self.config.g1.exemplar_dropout
        shown = [exemplars[:1] * kept for exemplars, kept in zip(retrieved.shown, is_shown.tolist(), strict=True)]
        return self.examples(retrieved._replace(shown=shown))


class TeacherExamples(RetrievalExamples):
    """Builds the joint stage's examples, which also hold the retriever's inputs and the teacher's scores.

    Only the retriever's loss gets the augmented candidates.
    """

    def __init__(
        self, config: Config, snapshot: Location, g1: Location, g2: Location, device: str, shards: Actors
    ) -> None:
        super().__init__(config, config.joint, snapshot, g2, shards)
        self._teacher = _load_teacher(config, g1, device)

    def __call__(self, pairs: pa.Table, random: np.random.Generator) -> list[Example]:
        retrieved = self.retrieve(pairs, random)
        names = pairs["conversation_id"].to_pylist()
        augmented = self._candidates.augmented(
            retrieved.candidates, retrieved.queries, names, self.count, self.config.joint.swap_probability, random
        )
        exemplars = [[candidate.exemplar for candidate in candidates] for candidates in augmented]
        teacher_scores = self._teacher(retrieved.pairs, exemplars)
        tokens = self.encoder.tokenize(pairs["context"].to_pylist())
        topics = to_matrix(pairs["topic"])
        return [
            example
            | {
                "query": tokens[n],
                "topic": topics[n],
                "keys": [candidate.key for candidate in augmented[n]],
                "teacher": teacher_scores[n].astype(np.float32),
                "best": "{conversation_id}/{turn}".format(**retrieved.candidates[n][0].exemplar),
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
