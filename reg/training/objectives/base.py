"""The interface between the training loop and what it trains."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

Example = dict[str, Any]
Batch = Sequence[Example]


class Objective(nn.Module, ABC):
    """Models, and the loss that trains them. An objective does not deal with workers or devices."""

    @abstractmethod
    def forward(self, batch: Batch, worker_rows: slice) -> dict[str, Tensor]:
        """Return the `loss` and other metrics of `batch[worker_rows]`.

        They are scaled so that their sum over all the slices is the value for the whole batch.
        """

    @abstractmethod
    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups, each with its peak `lr`."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the trained models in the layout that they were loaded from. The objective is not used afterwards."""

    @property
    def has_review(self) -> bool:
        return type(self).review is not Objective.review

    def review(self, validation: Sequence[Batch]) -> dict[str, Any]:
        """Run a validation that is not a sum over examples. Unless this is overridden, the loop uses `forward`.

        The result has the metrics under "valid", and either the checkpoint's metric under "merit" or the reason to stop
        under "stopped". Only one worker calls this. The checkpoint with the highest metric is kept, and is the result
        of training.
        """
        raise NotImplementedError

    def layers(self) -> list[nn.Module]:
        """Return the large repeated blocks, which can be sharded and recomputed one at a time."""
        return []
