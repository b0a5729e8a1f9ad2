"""Runs' replies under one decoding, and how well a freshly trained discriminator tells each run from people."""

import argparse

import numpy as np
import torch
from judging import Quality, answered, replier_of, turns
from tabulate import tabulate

from reg.bot import Replier
from reg.config import Config, Reward
from reg.corpus.pairs import Pair
from reg.training.loop import Loop, Schedule
from reg.training.objective import Batch
from reg.tuning.discriminator import Discrimination

BATCH, TRAINED_ON, TESTED_ON = 16, 320, 160


def batches_of(replier: Replier, pairs: list[Pair]) -> list[Batch]:
    prompts, config = replier.writer.prompts, Reward()
    drafts = replier.draft(
        [pair["context"] for pair in pairs], [{}] * len(pairs), [()] * len(pairs), [config.candidates] * len(pairs)
    )
    rows = [
        {
            "source": replier.writer.source(draft),
            "seed": seed,
            "dialogue": draft.dialogue,
            "reply": prompts.text(prompts.target(pair["reply"], config.max_tokens)),
            "candidates": [one["reply"] for one in draft.exemplars],
        }
        for seed, (pair, draft) in enumerate(zip(pairs, drafts, strict=True))
    ]
    rows.sort(key=lambda row: len(row["source"]))
    batches = [rows[start : start + BATCH] for start in range(0, len(rows) - BATCH + 1, BATCH)]
    return [batches[n] for n in np.random.default_rng(0).permutation(len(batches))]


def accuracy(replier: Replier, train: list[Batch], test: list[Batch]) -> float:
    folder = replier.run.folder
    objective = Discrimination(folder / "generator", folder / "topic-encoder", Config(prompt=replier.config.prompt))
    loop = Loop(objective, torch.device("cpu"), "auto")
    loop.run(Schedule(len(train), len(train), len(train)), train.__getitem__, test, lambda step, due: None)
    return 100 * float(loop.history[-1]["valid"]["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("valid", help="for training the fresh discriminators")
    parser.add_argument("test")
    parser.add_argument("runs", nargs="+", help="against the first, one is also trained without candidates")
    parser.add_argument("--turns", type=int, default=600)
    args = parser.parse_args()
    pairs, unseen, table = turns(args.test, args.turns), turns(args.valid, TRAINED_ON), []
    quality = Quality(pairs)
    for run in args.runs:
        replier = replier_of(run, {"decoding.candidates": 1})
        row = {"": replier.run.folder.name} | quality(answered(replier, pairs)[0])
        sets = [batches_of(replier, own) for own in (unseen, pairs[:TESTED_ON])]
        row["accuracy"] = accuracy(replier, *sets)
        if run == args.runs[0]:
            blind = ([[one | {"candidates": []} for one in batch] for batch in own] for own in sets)
            row["without candidates"] = accuracy(replier, *blind)
        table.append(row)
    print(tabulate(table, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
