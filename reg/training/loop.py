"""The training loop for every objective. It uses torch.distributed, and depends on neither Ray nor any model."""

import time
from collections import UserList
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from reg.config.training import Memory, Precision
from reg.errors import JobError
from reg.runtime.pretrained import autocast, uses_bf16
from reg.training.objectives.base import Batch, Objective
from reg.training.parallel import distribute, gather, rank_and_workers

History = list[dict[str, Any]]
WARM_UP_SHARE = 0.04
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Schedule:
    """The learning rate schedule of a stage, when its current round stops, and how often it saves checkpoints."""

    total_steps: int
    """The number of steps in the whole stage, which sets the learning rate schedule."""
    stop_step: int
    """The step at which this round ends."""
    checkpoint_steps: int

    def rate(self, step: int) -> float:
        """Return the fraction of the peak learning rate at a step: a linear warm-up, then a linear decay."""
        return min((step + 1) / max(WARM_UP_SHARE * self.total_steps, 1), 1 - step / self.total_steps)

    def is_over(self, history: History) -> bool:
        """Return whether the round has reached its stop step, or a review has stopped training early."""
        return len(history) >= self.stop_step or any("stopped" in record for record in history[-1:])


def best_record(history: History) -> dict[str, Any] | None:
    """Return the record of the best checkpoint: the one with the highest metric (stored as "merit"), latest on a tie.

    If no record has a metric, return the last record, or None if training was stopped at its first review.
    """
    if reviewed := [record for record in history if "merit" in record]:
        return max(reversed(reviewed), key=lambda record: record["merit"])
    return None if "stopped" in history[-1] else history[-1]


class Loop:
    """Trains an objective with AdamW, on one worker or several.

    All randomness in a step is seeded by its batch, so the trained weights, the optimizer's moments and the history are
    the loop's whole state.
    """

    def __init__(
        self, objective: Objective, device: torch.device, precision: Precision, memory: Memory | None = None
    ) -> None:
        memory = memory or Memory()
        rank, self.workers = rank_and_workers()
        self.objective = objective
        self.device = device
        self.precision = precision
        self.model = distribute(objective, device, uses_bf16(device, precision), memory)
        stride = self.workers * memory.gradient_accumulation
        # This worker's rows of a batch, as one slice for each gradient accumulation step.
        self._micro_batches = [slice(start, None, stride) for start in range(rank, stride, self.workers)]
        groups = [group | {"peak": group["lr"]} for group in objective.parameter_groups()]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
        self.start_from([])

    def start_from(self, history: History) -> None:
        """Set the history, and the optimizer's step count to match it.

        The history has a record for each step taken, so its length is the position in the data and in the schedule.
        """
        self.history = history
        for parameter in self.weights().values():
            state = self.optimizer.state[parameter]
            state["step"] = torch.tensor(float(len(history)), device=self.device)
            state |= {name: torch.zeros_like(parameter) for name in _MOMENTS if name not in state}

    def weights(self) -> dict[str, Tensor]:
        """Return the trainable parameters, by name."""
        return {name: parameter for name, parameter in self.objective.named_parameters() if parameter.requires_grad}

    def moments(self) -> dict[str, Tensor]:
        """Return the optimizer's two moments of each trainable parameter, by name."""
        state = self.optimizer.state
        return {f"{name}/{kind}": state[weight][kind] for name, weight in self.weights().items() for kind in _MOMENTS}

    def run(
        self,
        schedule: Schedule,
        batch_at: Callable[[int], Batch],
        validation: Sequence[Batch],
        after_step: Callable[[int, bool], None],
    ) -> None:
        """Train up to the schedule's stop. `after_step` receives the steps done, and whether a checkpoint is due."""
        while not schedule.is_over(self.history):
            step = len(self.history)
            record: dict[str, Any] = {"step": step + 1}
            if not step and validation and not self.objective.has_review:
                record["valid_before"] = self._validate(validation)
            started = time.perf_counter()
            metrics = self._step(batch_at(step), schedule.rate(step))
            record |= {"seconds": time.perf_counter() - started, "train": metrics}
            due = (step + 1) % schedule.checkpoint_steps == 0 or step + 1 == schedule.stop_step
            if due and validation:
                record |= (
                    self._review(validation) if self.objective.has_review else {"valid": self._validate(validation)}
                )
            self.history.append(record)
            after_step(step + 1, due)

    def _step(self, batch: Batch, rate: float) -> dict[str, float]:
        """Take one optimizer step at `rate` times the peak learning rate, and return the batch's loss and metrics."""
        results = []
        for worker_rows in self._micro_batches:
            # DDP need only synchronise on the last micro-batch. FSDP has no no_sync, and keeps its gradients sharded.
            is_last = worker_rows is self._micro_batches[-1]
            with nullcontext() if is_last else getattr(self.model, "no_sync", nullcontext)():
                with autocast(self.device, self.precision):
                    # A UserList, because FSDP would search a plain list for tensors.
                    results.append(self.model(UserList(batch), worker_rows))
                # Gradients are averaged over the workers, but their parts of the loss must be summed.
                (results[-1]["loss"] * self.workers).backward()
        totals = self._sum_metrics(results)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate
            if not gather(nn.utils.clip_grad_norm_(group["params"], 1.0)).isfinite():
                raise JobError(
                    f"step {len(self.history) + 1} has a loss or gradient that is not finite. The last checkpoint is "
                    "kept; try precision=fp32, or a lower learning rate with a new --out"
                )
        self.optimizer.step()
        self.optimizer.zero_grad()
        return totals

    @torch.no_grad()
    def _review(self, batches: Sequence[Batch]) -> dict[str, Any]:
        """Run the objective's review on rank 0, and return its result on every worker."""
        with autocast(self.device, self.precision):
            review = [self.objective.review(batches) if rank_and_workers()[0] == 0 else {}]
        if self.workers > 1:
            dist.broadcast_object_list(review)
        return review[0]

    @torch.no_grad()
    def _validate(self, batches: Sequence[Batch]) -> dict[str, float]:
        """Return the loss and metrics, averaged over the validation batches."""
        with autocast(self.device, self.precision):
            totals = self._sum_metrics(
                [
                    self.objective(UserList(batch), worker_rows)
                    for batch in batches
                    for worker_rows in self._micro_batches
                ]
            )
        if reshard := getattr(self.objective, "reshard", None):  # FSDP leaves the root gathered for a backward pass
            reshard()
        return {name: total / len(batches) for name, total in totals.items()}

    def _sum_metrics(self, results: Sequence[dict[str, Tensor]]) -> dict[str, float]:
        """Sum each metric over the micro-batches of all workers."""
        rows = [torch.stack([value.detach().float() for value in result.values()]) for result in results]
        values = torch.stack(rows).sum(0)
        if self.workers > 1:
            dist.all_reduce(values)
        return dict(zip(results[0], values.tolist(), strict=True))
