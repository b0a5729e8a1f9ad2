"""The objective of tuning by reward: sample replies, have a critic score them, and follow the policy gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reg.config.schema import Config
from reg.generation.engines.torch_engine import TorchEngine
from reg.generation.generator import Generator, load_prompts, sequence_loss
from reg.metrics import text
from reg.retrieval.encoder import Encoder
from reg.run.layout import Layout
from reg.runtime.storage import Location
from reg.training.objectives import guards
from reg.training.objectives.base import Batch
from reg.training.objectives.kl_regularised import KLRegularised, kl_divergence
from reg.training.objectives.sampling import sample_replies


class Critic(nn.Module, ABC):
    """Scores sampled replies. It may have parameters that are trained along with the generator."""

    @abstractmethod
    def forward(self, rows: Batch, replies: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the rewards [rows, replies per row] and a dict of metrics.

        A trainable critic puts its `loss` and other metrics in the dict, summed over the rows.
        """

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups, which are empty unless the critic is trainable."""
        return []


def advantages(rewards: Tensor) -> Tensor:
    """Standardise rewards [contexts, samples] within each context, so that the context's mean is the baseline."""
    return (rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(dim=1, correction=0, keepdim=True) + 1e-4)


def reference_similarity(samples: np.ndarray, true: np.ndarray, worker_rows: slice) -> Tensor:
    """Return each sample's cosine to its true reply, minus its mean cosine to all the batch's true replies.

    Without the subtraction, generic replies would be rewarded. `samples` embeds this worker's samples, and `true` the
    whole batch's true replies. The result is [this worker's contexts, samples].
    """
    centred = (true - true.mean(axis=0))[worker_rows]
    by_context = samples.reshape(len(centred), -1, centred.shape[1])
    return torch.from_numpy((by_context * centred[:, None]).sum(axis=2))


def length_error(samples: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> Tensor:
    """Return |log(a sample's length / its true reply's)|, as [contexts, samples]."""
    lengths, wanted = (torch.tensor(list(map(len, rows))).view(len(targets), -1) for rows in (samples, targets))
    return (lengths / wanted).log().abs()


def policy_loss(logits: Tensor, labels: Tensor, advantage: Tensor) -> Tensor:
    """Return −advantage × log-probability for each reply, as [replies].

    logits [replies, tokens, vocabulary]; advantage [contexts, samples].
    """
    return advantage.flatten() * sequence_loss(logits, labels)


class PolicyGradient(KLRegularised):
    """The policy gradient of a critic's reward, with a KL penalty and optional likelihood of the true replies."""

    def __init__(self, folder: Location, config: Config, critic: Callable[[], Critic], encoder: Location) -> None:
        super().__init__(folder, config.tune)
        self._run_config = config
        self.critic = critic()
        self._embed = Encoder.load(encoder).embed_texts
        self.prompts = load_prompts(Layout(folder).generator, config.prompt)
        self._reference_replies: list[str] = []

    def forward(self, batch: Batch, worker_rows: slice) -> dict[str, Tensor]:
        rows = batch[worker_rows]
        config = self._run_config.reward
        replies = sample_replies(self.generator, self.prompts, rows, config.samples, config)
        texts = list(map(self.prompts.text, replies))
        rewards, critic_metrics = self.critic(rows, texts)
        advantage = advantages(rewards.cpu())
        if config.fit_weight:
            similarity = reference_similarity(self._embed(texts), self._embed_true_replies(batch), worker_rows)
            advantage = advantage + config.fit_weight * advantages(similarity)
        if config.length_weight:
            errors = length_error(replies, [row["target"] for row in rows])
            advantage = advantage - config.length_weight * advantages(errors)
        sources = [row["source"] for row in rows for _ in range(config.samples)]
        supervised = rows if config.likelihood_weight else []
        logits, labels = self.generator.logits(
            sources + [row["source"] for row in supervised], replies + [row["target"] for row in supervised]
        )
        # Select the samples' rows and positions: a true reply may be longer, and chat targets are right-aligned.
        width = max(map(len, replies))
        positions = slice(-width, None) if self.generator.is_chat else slice(width)
        sampled = (slice(len(replies)), positions)
        reference_logits = self.reference.logits(sources, replies)[0]
        kl = kl_divergence(logits[sampled], reference_logits, labels[sampled]).sum() / config.samples
        policy = policy_loss(logits[sampled] / config.temperature, labels[sampled], advantage.to(logits.device)).sum()
        likelihood = sequence_loss(logits[len(replies) :], labels[len(replies) :]).sum()
        loss = policy / config.samples + config.kl_weight * kl + config.likelihood_weight * likelihood
        sums = critic_metrics | {"reward": rewards.mean(dim=1).sum().to(kl.device), "kl": kl}
        sums["loss"] = loss + sums.get("loss", 0)
        return {name: value / len(batch) for name, value in sums.items()}

    def review(self, validation: Sequence[Batch]) -> dict[str, Any]:
        """Measure greedy replies, as they are served, and check the guards against the starting generator's replies.

        Rewards from a trainable critic cannot be compared across steps, so every checkpoint then gets the metric 0.
        """
        rows = [row for batch in validation for row in batch]
        self._reference_replies = self._reference_replies or self._greedy_replies(self.reference, rows)
        replies = self._greedy_replies(self.generator, rows)
        start = self._metrics(rows, self._reference_replies)
        metrics = self._metrics(rows, replies)
        review = {"valid": metrics | {f"start_{name}": value for name, value in start.items()}}
        if reason := guards.stop_reason(metrics, start, len(rows), self._run_config.guards):
            return review | {"stopped": reason}
        return review | {"merit": 0 if self.critic.parameter_groups() else metrics["reward"]}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [*super().parameter_groups(), *self.critic.parameter_groups()]

    def _greedy_replies(self, generator: Generator, rows: Batch) -> list[str]:
        greedy = self._run_config.decoding.model_copy(update={"temperature": 0})
        tokens = TorchEngine(generator, self.prompts).generate([row["source"] for row in rows], greedy)
        return list(map(self.prompts.text, tokens))

    def _metrics(self, rows: Batch, replies: Sequence[str]) -> dict[str, float]:
        """Return the replies' mean reward, their fit to the true replies, and the metrics that the guards check."""
        guarded = guards.guarded_metrics(replies, [row["dialogue"] for row in rows], self._run_config.reward.words)
        fit = text.fit(self._embed(replies), self._embed_true_replies(rows)).mean()
        return {"reward": float(self.critic(rows, replies)[0].mean()), "fit": float(fit)} | guarded

    def _embed_true_replies(self, rows: Batch) -> np.ndarray:
        return self._embed([row["reply"] for row in rows])
