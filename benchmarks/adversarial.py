"""Runs' replies under one decoding, and how well a freshly trained discriminator tells each run from people."""

import argparse

import numpy as np
import torch
from judging import Quality, answered, pipeline_of, turns
from tabulate import tabulate

from reg.config.schema import Config
from reg.config.tuning import Reward
from reg.corpus.pairs import Pair
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import ReplyRequest
from reg.training.loop import Loop, Schedule
from reg.training.objectives.base import Batch
from reg.training.tuning.discriminator import Discrimination

BATCH, TRAINED_ON, TESTED_ON = 16, 320, 160


def batches_of(pipeline: ReplyPipeline, pairs: list[Pair]) -> list[Batch]:
    prompts, config = pipeline.writer.prompts, Reward()
    drafts = pipeline.drafter([ReplyRequest(pair["context"], exemplars=config.candidates) for pair in pairs])
    rows = [
        {
            "source": pipeline.writer.source(draft),
            "seed": seed,
            "dialogue": draft.dialogue,
            "reply": prompts.text(prompts.target(pair["reply"], config.max_tokens)),
            "candidates": [one["reply"] for one in draft.exemplars],
        }
        for seed, (pair, draft) in enumerate(zip(pairs, drafts, strict=True))
    ]
    rows = [row | {"misplaced": rows[n - 1]["reply"]} for n, row in enumerate(rows)]
    rows.sort(key=lambda row: len(row["source"]))
    batches = [rows[start : start + BATCH] for start in range(0, len(rows) - BATCH + 1, BATCH)]
    return [batches[n] for n in np.random.default_rng(0).permutation(len(batches))]


def accuracy(pipeline: ReplyPipeline, train: list[Batch], test: list[Batch]) -> float:
    layout = pipeline.run.layout
    objective = Discrimination(layout.generator, layout.topic_encoder, Config(prompt=pipeline.run.config.prompt))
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
        pipeline = pipeline_of(run, {"decoding.candidates": 1})
        row = {"": pipeline.run.folder.name} | quality(answered(pipeline, pairs)[0])
        sets = [batches_of(pipeline, own) for own in (unseen, pairs[:TESTED_ON])]
        row["accuracy"] = accuracy(pipeline, *sets)
        if run == args.runs[0]:
            blind = ([[one | {"candidates": []} for one in batch] for batch in own] for own in sets)
            row["without candidates"] = accuracy(pipeline, *blind)
        table.append(row)
    print(tabulate(table, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
