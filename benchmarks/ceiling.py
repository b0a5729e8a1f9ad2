"""What retrieval could give at best: the best of 32 retrieved exemplars, against the best of 32 random ones.

The first table chooses by the true reply's likelihood, which no system can. The files are for `reg rate`: in them,
the scorer chooses among the replies that the run writes with each exemplar.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from judging import pipeline_of, turns
from replies import write
from tabulate import tabulate

import reg
from reg.evaluation.answers import losses, perplexity
from reg.reply.turn import ReplyRequest
from reg.retrieval.index import Hit

CANDIDATES = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("corpus")
    parser.add_argument("folder", type=Path, help="for retrieved.jsonl and random.jsonl")
    parser.add_argument("--turns", type=int, default=30)
    args = parser.parse_args()
    pipeline, pairs = pipeline_of(args.run), turns(args.corpus, args.turns)
    writer, scorer, random = pipeline.generator, reg.Scorer(), np.random.default_rng(0)
    decoding = pipeline.config.decoding.model_copy(update={"candidates": 1})
    drafts = pipeline.drafter([ReplyRequest(pair["context"], exemplars=CANDIDATES) for pair in pairs])
    everything = [Hit(0, shard, row) for shard in pipeline.index.shards for row in range(len(shard.conversations))]
    drawn = random.integers(len(everything), size=(len(pairs), CANDIDATES))
    pools = {
        "retrieved": [draft.exemplars for draft in drafts],
        "random": [[everything[n].exemplar() for n in row] for row in drawn],
    }
    args.folder.mkdir(parents=True, exist_ok=True)
    table = []
    for name, pool in pools.items():
        first, best, replies = [], [], []
        for pair, draft, exemplars in zip(pairs, drafts, pool, strict=True):
            each = [replace(draft, exemplars=[exemplar]) for exemplar in exemplars]
            scored = losses(writer, each, [pair["reply"]] * len(each))
            first.append(scored[0])
            best.append(min(scored))
            texts = list(map(writer.prompts.text, writer.engine.generate(list(map(writer.source, each)), decoding)))
            marks = [row["empathy"] for row in scorer.score([pair["context"]] * len(texts), texts)]
            replies.append(texts[int(np.argmax(marks))])
        table.append([name, *(perplexity(np.sum(chosen, axis=0)) for chosen in (first, best))])
        write(args.folder / f"{name}.jsonl", pairs, replies)
    print(tabulate(table, ["perplexity", "with the first", f"with the best of {CANDIDATES}"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
