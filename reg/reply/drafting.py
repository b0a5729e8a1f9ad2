"""The plan and retrieve steps: from dialogues to drafts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reg.attributes.emotions import to_points, to_values
from reg.attributes.levels import to_codes, to_names
from reg.config.emotions import DIMENSIONS
from reg.config.replying import ReplyConfig
from reg.generation.draft import Draft
from reg.reply.turn import ReplyRequest
from reg.retrieval import scoring
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Finder, shown_exemplars
from reg.retrieval.planner import Planner
from reg.run.run import Run


class Drafter:
    def __init__(
        self,
        run: Run,
        config: ReplyConfig,
        encoder: Encoder,
        index: Finder,
        exemplars: int,
        neighbours: int,
        min_similarity: float | None = None,
    ) -> None:
        """The writer reads that many `exemplars`, and the choice among candidates needs that many `neighbours`."""
        self._exemplars = exemplars
        self._min_similarity = min_similarity
        self._run = run
        self.encoder = encoder
        self._index = index
        self._neighbours = neighbours
        self.planner = Planner.load(run.layout.planner)
        self._weights = run.config.retriever.model_copy(update=config.retriever.model_dump())

    def __call__(self, requests: Sequence[ReplyRequest]) -> list[Draft]:
        dialogues = [request.dialogue for request in requests]
        steering = [request.steering for request in requests]
        vectors = self.encoder.embed(dialogues)
        plan = self.planner.plan(dialogues, vectors, to_codes(steering), to_points(steering))

        counts = [request.exemplars or self._exemplars or 1 for request in requests]
        queries = scoring.queries(self.encoder, vectors, plan, self._weights, strict=True)
        excluded = [request.exclude for request in requests]
        filters = [request.where for request in requests]
        found, degraded = self._index.find(queries, max(*counts, self._neighbours), excluded, filters)
        return [
            Draft(
                dialogues[row],
                attributes=to_names(plan.levels[row]),
                requested=frozenset(asked),
                exemplars=shown_exemplars(self._run, [hit.exemplar for hit in found[row][: counts[row]]]),
                exemplars_read=bool(found[row]) and self._is_read(found[row][0].exemplar, vectors[row]),
                degraded=degraded,
                neighbours=tuple(hit.exemplar["reply"] for hit in found[row][: self._neighbours]),
                emotion=to_values(plan.emotion[row]) | {name: asked[name] for name in DIMENSIONS if name in asked},
                user_polarity=tuple(plan.user_polarity[row].tolist()),
            )
            for row, asked in enumerate(steering)
        ]

    def _is_read(self, exemplar: dict[str, Any], vector: np.ndarray) -> bool:
        if not self._exemplars or self._min_similarity is None:
            return bool(self._exemplars)
        return bool(self.encoder.embed([exemplar["context"]])[0] @ vector >= self._min_similarity)
