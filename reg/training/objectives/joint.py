"""The objective of the joint stage: G2 learns the reply from exemplars while the retriever learns from G1."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reg.config.training import Joint as JointStage
from reg.retrieval.encoder import Encoder
from reg.run.layout import Layout
from reg.runtime.storage import Location
from reg.training.objectives.base import Batch, Objective
from reg.training.objectives.likelihood import Likelihood


def distillation_loss(teacher: Tensor, scores: Tensor, teacher_temperature: float, temperature: float) -> Tensor:
    """Return KL(softmax(teacher / teacher_temperature) ‖ softmax(scores / temperature)).

    `teacher` and `scores` are [examples, candidates]; the result is [examples].
    """
    teacher_log_probs = (teacher / teacher_temperature).log_softmax(dim=1)
    student_log_probs = (scores / temperature).log_softmax(dim=1)
    return (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum(dim=1)


class Joint(Objective):
    """G2's likelihood, plus the retriever's distillation loss and a penalty on the drift of its vectors.

    The candidates' keys come from the last index, so gradients reach the encoder through the query alone. The
    plan's terms are left out of their scores: the planner was fitted on these very pairs, and is too sure of them.
    """

    def __init__(self, folder: Location, config: JointStage, prefers_levels: bool = True) -> None:
        super().__init__()
        self.g2 = Likelihood(folder, config)
        self.encoder = Encoder.load(Layout(folder).retriever)
        self.config = config
        for name, parameter in self.encoder.model.named_parameters():
            # The pooler is frozen because it is unused, and DDP fails on trainable parameters that get no gradient.
            parameter.requires_grad_(not name.startswith(("embeddings.", "pooler.")))
        self.encoder.preference.requires_grad_(prefers_levels)

    def forward(self, batch: Batch, worker_rows: slice) -> dict[str, Tensor]:
        rows = batch[worker_rows]
        device = self.encoder.model.device
        keys, teacher, topic = (
            torch.tensor([row[name] for row in rows], device=device) for name in ("keys", "teacher", "topic")
        )
        vectors = self.encoder([row["query"] for row in rows])
        no_plan = torch.zeros_like(keys[:, 0, vectors.shape[1] :])
        scores = (keys * self.encoder.query(vectors, no_plan)[:, None]).sum(dim=2)
        teacher_probabilities = (teacher / self.config.teacher_temperature).softmax(dim=1)
        distinct_share = len({row["best"] for row in batch}) / len(batch)
        per_example = {
            "kl": distillation_loss(
                teacher, scores, self.config.teacher_temperature, self.config.retriever_temperature
            ),
            "topic_drift": 1 - (vectors * topic).sum(dim=1),
            "teacher_entropy": torch.special.entr(teacher_probabilities).sum(dim=1),
            "distinct_exemplars": torch.full((len(rows),), distinct_share, device=device),
        }
        metrics = {name: values.sum() / len(batch) for name, values in per_example.items()}
        metrics["cross_entropy"] = self.g2(batch, worker_rows)["loss"]
        loss = metrics["cross_entropy"] + metrics["kl"] + self.config.topic_weight * metrics["topic_drift"]
        return {"loss": loss, **metrics}

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = [parameter for parameter in self.encoder.parameters() if parameter.requires_grad]
        return [*self.g2.parameter_groups(), {"params": trained, "lr": self.config.retriever_learning_rate}]

    def layers(self) -> list[nn.Module]:
        return self.g2.layers()

    def save(self, folder: Path) -> None:
        self.g2.save(folder)
        self.encoder.save(Layout(folder).retriever)
