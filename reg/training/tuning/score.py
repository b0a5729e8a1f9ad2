"""`reg tune RUN score`: the reward is the scorer's mark."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from reg.attributes.scorer import LoadedScorer
from reg.training.objectives.base import Batch
from reg.training.objectives.reward import Critic
from reg.training.tuning.job import TuningJob, TuningMethod
from reg.training.tuning.rewarding import tune_by_reward


class ScorerCritic(Critic):
    """Rewards a reply with its empathy, less its probability of harm."""

    @cached_property
    def _scorer(self) -> LoadedScorer:
        return LoadedScorer(threads=torch.get_num_threads())

    def forward(self, rows: Batch, replies: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        dialogues = [row["dialogue"] for row in rows for _ in range(len(replies) // len(rows))]
        rewards = [scores["empathy"] - scores["harm"] for scores in self._scorer.score(dialogues, replies)]
        return torch.tensor(rewards).view(len(rows), -1), {}


class Score(TuningMethod):
    def apply(self, job: TuningJob) -> list[str]:
        job.prepare()
        lines = tune_by_reward(job, ScorerCritic)
        return [*lines, "The scorer gave this reward, so it cannot confirm the gain. `reg rate` can."]
