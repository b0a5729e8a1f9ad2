"""REAT's discriminator (Zhu et al. 2018): is a reply a person's, given the context and the retrieved replies?"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers import GradientCheckpointingLayer

from reg.config.schema import Config
from reg.config.tuning import Reward
from reg.generation.generator import Generator, load_prompts
from reg.retrieval.encoder import Encoder
from reg.runtime.storage import Location
from reg.training.objectives.base import Batch, Objective
from reg.training.objectives.reward import Critic
from reg.training.objectives.sampling import sample_replies

_HEAD = "head.safetensors"
_HEAD_LEARNING_RATE = 1e-3


def discrimination_loss(true: Tensor, written: Tensor) -> Tensor:
    """Return the cross-entropy [contexts], with true and generated replies weighted equally.

    `true` holds the true replies' logits [contexts], and `written` the generated replies' [contexts, samples].
    """
    return (softplus(-true) + softplus(written).mean(dim=1)) / 2


class Discriminator(Critic):
    """Tells people's replies from generated ones.

    One encoder embeds the context, the reply and the retrieved replies separately, so that a context is encoded once
    for all its replies. A small head compares the vectors.
    """

    def __init__(self, folder: Location, config: Reward) -> None:
        """Load from the folder of an untrained encoder, or of a saved discriminator."""
        super().__init__()
        self.encoder = Encoder.load(folder)
        self.config = config
        for name, parameter in self.encoder.named_parameters():
            parameter.requires_grad_(not name.startswith(("model.embeddings.", "model.pooler.", "preference.")))
        torch.manual_seed(0)
        self.head = nn.Sequential(
            nn.Linear(3 * self.encoder.preference.in_features + 2, 128), nn.GELU(), nn.Linear(128, 1)
        )
        if (folder / _HEAD).exists():
            self.head.load_state_dict(safetensors.torch.load((folder / _HEAD).read_bytes()))

    def verdicts(self, rows: Batch, replies: Sequence[str]) -> Tensor:
        """Return the log-odds that a person wrote each reply, [rows, replies per row]."""
        reply_vectors = self._embed_words(replies).unflatten(0, (len(rows), -1))
        context = self.encoder(self.encoder.tokenize([row["dialogue"] for row in rows]))[:, None]
        attended = torch.zeros_like(reply_vectors)
        if candidates := [text for row in rows for text in row["candidates"]]:
            candidate_vectors = self._embed_words(candidates).unflatten(0, (len(rows), -1))
            # Each reply attends to the candidates most like it.
            attended = (10 * reply_vectors @ candidate_vectors.mT).softmax(dim=2) @ candidate_vectors
        scale = reply_vectors.shape[2] ** 0.5
        products = [reply_vectors * context, reply_vectors * attended]
        features = [
            scale * reply_vectors,
            *(scale * product for product in products),
            *(10 * product.sum(dim=2, keepdim=True) for product in products),
        ]
        return self.head(torch.cat(features, dim=2)).squeeze(2).float()

    def forward(self, rows: Batch, replies: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each reply's probability of being a person's, and the loss and accuracy summed over the rows.

        Another turn's true reply counts as false too. Otherwise style alone would tell, and the candidates go unread.
        """
        count = len(replies) // len(rows)
        texts = [
            text
            for n, row in enumerate(rows)
            for text in (row["reply"], row["misplaced"], *replies[n * count : (n + 1) * count])
        ]
        logits = self.verdicts(rows, texts)
        true, misplaced, generated = logits[:, 0], logits[:, 1:2], logits[:, 2:]
        loss = (discrimination_loss(true, generated) + discrimination_loss(true, misplaced)).sum() / 2
        correct = (true > 0).sum() + (generated < 0).sum() / count
        return generated.detach().sigmoid(), {"loss": loss, "accuracy": correct / 2}

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = [parameter for parameter in self.encoder.parameters() if parameter.requires_grad]
        return [
            {"params": trained, "lr": self.config.discriminator_learning_rate},
            {"params": list(self.head.parameters()), "lr": _HEAD_LEARNING_RATE},
        ]

    def save(self, folder: Path) -> None:
        self.encoder.save(folder)
        safetensors.torch.save_file(self.head.state_dict(), folder / _HEAD)

    def _embed_words(self, texts: Sequence[str]) -> Tensor:
        """Embed the texts without case or punctuation.

        People type carelessly, and the generator would otherwise be rewarded for doing so too.
        """
        bare = (" ".join(re.findall(r"\w+", re.sub("['’]", "", text.lower()))) for text in texts)
        return self.encoder(self.encoder.tokenize([[{"role": "assistant", "content": text}] for text in bare]))


class Discrimination(Objective):
    """The objective that pre-trains the discriminator against the frozen generator."""

    def __init__(self, generator: Location, encoder: Location, config: Config) -> None:
        super().__init__()
        self.generator = Generator.load(generator, dtype="auto").requires_grad_(False)
        self.config = config.reward
        self.prompts = load_prompts(generator, config.prompt)
        self.discriminator = Discriminator(encoder, config.reward)

    def forward(self, batch: Batch, worker_rows: slice) -> dict[str, Tensor]:
        rows = batch[worker_rows]
        samples = sample_replies(self.generator, self.prompts, rows, 1, self.config)
        _, totals = self.discriminator(rows, list(map(self.prompts.text, samples)))
        return {name: total / len(batch) for name, total in totals.items()}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.discriminator.parameter_groups()

    def layers(self) -> list[nn.Module]:
        return [module for module in self.generator.modules() if isinstance(module, GradientCheckpointingLayer)]

    def save(self, folder: Path) -> None:
        self.discriminator.save(folder)
