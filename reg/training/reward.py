"""The objective of tuning by reward: sample replies, have a critic score them, and follow the policy gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from reg.config import Config
from reg.generation.generator import Generator, load_prompts, sequence_loss
from reg.generation.torch_engine import TorchEngine
from reg.storage import Location
from reg.training import guards
from reg.training.held import Held, divergence
from reg.training.objective import Batch
from reg.training.sampling import sampled


class Critic(nn.Module, ABC):
    @abstractmethod
    def forward(self, rows: Batch, replies: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """Rewards [rows, replies to each]. One that learns also gives its `loss` and figures, summed over the rows."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return []


def advantages(rewards: Tensor) -> Tensor:
    """[contexts, samples] less their context's mean, the baseline, and in units of their spread there."""
    return (rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(dim=1, correction=0, keepdim=True) + 1e-4)


def policy_loss(logits: Tensor, labels: Tensor, rewards: Tensor) -> Tensor:
    """[replies] −advantage × log-probability. logits [replies, tokens, vocabulary]; rewards [contexts, samples]."""
    return advantages(rewards).flatten() * sequence_loss(logits, labels)


class Rewarded(Held):
    def __init__(self, folder: Location, config: Config, critic: Callable[[], Critic]) -> None:
        super().__init__(folder, config.tune)
        self.whole, self.critic = config, critic()
        self.prompts = load_prompts(folder / "generator", config.prompt)
        self._first_replies: list[str] = []

    def forward(self, batch: Batch, mine: slice) -> dict[str, Tensor]:
        rows, config = batch[mine], self.whole.reward
        replies = sampled(self.generator, self.prompts, rows, config.samples, config)
        rewards, of_critic = self.critic(rows, list(map(self.prompts.text, replies)))
        sources, true = (
            [row["source"] for row in rows for _ in range(config.samples)],
            rows if config.likelihood_weight else [],
        )
        logits, labels = self.generator.logits(
            sources + [row["source"] for row in true], replies + [row["target"] for row in true]
        )
        # The samples' own places: a true reply may be longer, and a chat model's targets end together.
        width = max(map(len, replies))
        own = (slice(len(replies)), slice(-width, None) if self.generator.is_chat else slice(width))
        kl = divergence(logits[own], self.reference.logits(sources, replies)[0], labels[own]).sum() / config.samples
        policy = policy_loss(logits[own] / config.temperature, labels[own], rewards.to(logits.device)).sum()
        likelihood = sequence_loss(logits[len(replies) :], labels[len(replies) :]).sum()
        loss = policy / config.samples + config.kl_weight * kl + config.likelihood_weight * likelihood
        sums = of_critic | {"reward": rewards.mean(dim=1).sum().to(kl.device), "kl": kl}
        return {name: value / len(batch) for name, value in (sums | {"loss": loss + sums.get("loss", 0)}).items()}

    def review(self, validation: Sequence[Batch]) -> dict[str, Any]:
        """Of greedy replies, as they are served. If the critic learns, two steps' rewards cannot be compared."""
        rows = [row for batch in validation for row in batch]
        self._first_replies = self._first_replies or self._greedy(self.reference, rows)
        start, figures = (self._figures(rows, own) for own in (self._first_replies, self._greedy(self.generator, rows)))
        review = {"valid": figures | {f"start_{name}": value for name, value in start.items()}}
        if reason := guards.tripped(figures, start, len(rows), self.whole.guards):
            return review | {"stopped": reason}
        return review | {"merit": 0 if self.critic.parameter_groups() else figures["reward"]}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [*super().parameter_groups(), *self.critic.parameter_groups()]

    def _greedy(self, generator: Generator, rows: Batch) -> list[str]:
        greedy = self.whole.decoding.model_copy(update={"temperature": 0})
        tokens = TorchEngine(generator, self.prompts).generate([row["source"] for row in rows], greedy)
        return list(map(self.prompts.text, tokens))

    def _figures(self, rows: Batch, replies: Sequence[str]) -> dict[str, float]:
        habits = guards.watched(replies, [row["dialogue"] for row in rows], self.whole.reward.words)
        return {"reward": float(self.critic(rows, replies)[0].mean())} | habits
