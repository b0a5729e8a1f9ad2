"""Examples per second of REG's G1 training and of a stock Seq2SeqTrainer, on the same examples and cores.

    python benchmarks/training.py [CORPUS] [--steps N]

REG runs on Ray Train as `reg train` runs it. Both get the same model, token ids and batch size, and both are timed
by the wall clock over their steps alone. The Trainer runs twice: with its defaults, and with the options that a
careful user would turn on.
"""

import argparse
import os
import platform
import tempfile
import time
from functools import partial

import torch
from tabulate import tabulate
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from reg.cluster import connect
from reg.config import Config, load_config
from reg.storage import Location
from reg.training.batches import Round
from reg.training.dataset import Dataset
from reg.training.pipeline import Pipeline, pretrained_models
from reg.training.workspace import Workspace


def time_reg(config: Config, space: Workspace) -> tuple[float, list[dict]]:
    """The seconds that G1's steps took, and their examples."""
    with connect(None) as cluster:
        pipeline = Pipeline(config, space, Dataset.read(config.data, config.seed), cluster)
        pipeline.start(pretrained_models(config))
        history = pipeline.train_g1()
    batches = Round(space / "g1/batches-0", range(len(history)), config.g1.batch_size)
    return sum(record["seconds"] for record in history), [row for step in batches.steps for row in batches.batch(step)]


def time_trainer(start: Location, examples: list[dict], batch_size: int, **options: object) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        trainer = Seq2SeqTrainer(
            AutoModelForSeq2SeqLM.from_pretrained(start.path),
            Seq2SeqTrainingArguments(
                scratch,
                num_train_epochs=1,
                per_device_train_batch_size=batch_size,
                save_strategy="no",
                use_cpu=True,
                **options,
            ),
            DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(start.path)),
            [{"input_ids": row["source"], "labels": row["target"]} for row in examples],
        )
        trainer.remove_callback(PrinterCallback)
        started = time.perf_counter()
        trainer.train()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="?", default="empatheticdialogues:train")
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    count = args.steps * 32
    sizes = ["g1.batch_size=32", f"g1.max_examples={count}", f"data.max_pairs={count}", "data.valid_pairs=32"]
    config = load_config("cpu", [f"data.train={args.corpus}", *sizes])

    with tempfile.TemporaryDirectory() as scratch:
        space = Workspace(scratch)
        reg_seconds, examples = time_reg(config, space)
        stock = partial(time_trainer, space / "g1/start/generator", examples, config.g1.batch_size)
        seconds = {
            "Seq2SeqTrainer, defaults": stock(),
            "Seq2SeqTrainer, bf16 and like lengths": stock(bf16=True, train_sampling_strategy="group_by_length"),
            "REG": reg_seconds,
        }
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    print(f"{config.g1.model}, {len(examples)} examples, {os.cpu_count()} cores of {processor}")
    rows = [[name, len(examples) / taken, taken / reg_seconds] for name, taken in seconds.items()]
    print(tabulate(rows, ["", "examples/s", "REG's speed-up"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
