"""Examples per second of G1's training: on Ray Train, on the bare loop, and on a stock Seq2SeqTrainer.

    python benchmarks/training.py [CORPUS] [--steps N]

All get the same model, token ids and batches, and are timed by the wall clock over their steps. The Trainer runs
twice: with its defaults, and with the options that a careful user would turn on.
"""

import argparse
import os
import platform
import tempfile
import time
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from joblib import cpu_count
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from reg.config.loading import load_config
from reg.runtime.local import LocalExecutor
from reg.runtime.memory import WORKER_ENVIRONMENT
from reg.runtime.placement import Placement
from reg.runtime.pretrained import uses_bf16
from reg.runtime.storage import Location
from reg.runtime.workers import WorkerPool
from reg.training.launch import Task, train_round
from reg.training.loop import Loop
from reg.training.objectives.base import Batch
from reg.training.stages.pipeline import Pipeline
from reg.training.stages.workspace import Workspace

WARM_UP_STEPS = 2
BATCH = 32


class Stamped:
    """The objective, with the time of each of its calls in a file: the same clock for Ray Train and the bare loop."""

    def __init__(self, objective: type, stamps: Path) -> None:
        self.objective, self.stamps = objective, stamps

    def __call__(self, start: Location) -> torch.nn.Module:
        objective = self.objective(start)
        objective.register_forward_pre_hook(lambda _, inputs: self._stamp(inputs[1]))
        return objective

    def _stamp(self, worker_rows: slice) -> None:
        if worker_rows.start == 0 and torch.is_grad_enabled():
            with self.stamps.open("a") as file:
                print(time.time(), file=file)

    def rate(self) -> float:
        stamps = np.loadtxt(self.stamps)[WARM_UP_STEPS:]
        self.stamps.unlink()
        return BATCH * (len(stamps) - 1) / np.ptp(stamps)


def bare_loop(task: Task, threads: int) -> None:
    torch.set_num_threads(threads)
    loop = Loop(task.objective(task.folder / "start"), torch.device("cpu"), task.precision)
    loop.run(task.schedule, task.round.batch, [], lambda *_: None)


def trainer_rate(start: Location, examples: list[dict], **options: object) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"num_train_epochs": 1, "per_device_train_batch_size": BATCH, "save_strategy": "no", "use_cpu": True}
        trainer = Seq2SeqTrainer(
            AutoModelForSeq2SeqLM.from_pretrained(start.path),
            Seq2SeqTrainingArguments(scratch, **settings, **options),
            DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(start.path)),
            [{"input_ids": row["source"], "labels": row["target"]} for row in examples],
        )
        trainer.remove_callback(PrinterCallback)
        started = time.perf_counter()
        trainer.train()
        return len(examples) / (time.perf_counter() - started)


def cost(objective: torch.nn.Module, batches: list[Batch]) -> str:
    with FlopCounterMode(display=False) as counter:
        for batch in batches:
            objective.forward(batch, slice(None))["loss"].backward()
    tokens = np.mean([len(row["source"]) + len(row["target"]) for batch in batches for row in batch])
    trained = sum(parameter.numel() for parameter in objective.parameters() if parameter.requires_grad)
    flop = counter.get_total_flops() / len(batches)
    return f"a step: {flop / 1e9:.0f} GFLOP, {4 * trained / 1e6:.0f} MB of gradients, {tokens:.0f} tokens an example"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="?", default="empatheticdialogues:train")
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()
    count, cores = args.steps * BATCH, cpu_count()
    sizes = [f"g1.batch_size={BATCH}", f"g1.max_examples={count}", f"data.max_pairs={count}", "data.valid_pairs=32"]
    config = load_config("quick", [f"data.train={args.corpus}", "device=cpu", "data.min_empathy=null", *sizes])
    rates = {}
    os.environ.update(WORKER_ENVIRONMENT)

    with tempfile.TemporaryDirectory() as scratch, (workspace := Workspace(f"{scratch}/run")).locked() as lease:
        with Placement().open_ray() as executor:
            pipeline = Pipeline(config, workspace, lease, executor)
            pipeline.index()
            task = pipeline.g1_task()
            stamped = Stamped(task.objective, Path(scratch, "stamps"))
            task = replace(task, objective=stamped)
            for pool in (WorkerPool(1, cores), WorkerPool(1, 1), WorkerPool(cores, 1)):
                task.checkpoints.folder.delete()
                train_round("Training", task, executor, lambda pool=pool: pool)
                rates[f"Ray Train, {pool.size} × {pool.threads} threads"] = stamped.rate()
        task.checkpoints.folder.delete()
        train_round("Training", task, LocalExecutor(), lambda: WorkerPool(1, cores))
        rates[f"in process, {cores} threads"] = stamped.rate()
        with get_context("spawn").Pool(1) as pool:  # a new process, for the same allocator settings as a worker's
            pool.apply(bare_loop, (task, cores))
        rates[f"the bare loop, {cores} threads"] = stamped.rate()

        batches = [task.round.batch(step) for step in task.round.steps]
        stock = partial(trainer_rate, task.folder / "start/generator", [row for batch in batches for row in batch])
        rates["Seq2SeqTrainer, defaults"] = stock()
        bf16 = uses_bf16(torch.device("cpu"), "auto")
        careful = stock(bf16=bf16, train_sampling_strategy="group_by_length")
        rates[f"Seq2SeqTrainer, like lengths{' and bf16' * bf16}"] = careful
        print(cost(stamped.objective(task.folder / "start"), batches[::4]))
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    print(f"{config.g1.model}, {count} examples, {cores} cores of {processor}")
    print(tabulate(rates.items(), ["", "examples/s"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
