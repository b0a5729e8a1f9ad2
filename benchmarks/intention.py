"""What runs with an intention gain over the run that they started from, with their interlocutor and with a stranger."""

import argparse
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from judging import Quality, answered, pipeline_of, turns
from sacrebleu import BLEU
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

from reg.evaluation.answers import losses, perplexity
from reg.generation.generator import Generator
from reg.reply.turn import ReplyRequest
from reg.run.run import Run
from reg.runtime.pretrained import autocast
from reg.runtime.storage import Location
from reg.training.tuning.intention import reward_function
from reg.training.tuning.interlocutor import Interlocutor

STRANGER, LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "distilbert/distilgpt2"


def self_bleu(replies: Sequence[str]) -> float:
    """Each of the first 200 against the other 199."""
    bleu, some = BLEU(lowercase=True, effective_order=True), list(replies[:200])
    return float(np.mean([bleu.sentence_score(one, some[:n] + some[n + 1 :]).score for n, one in enumerate(some)]))


def independent_perplexity(replies: Sequence[str]) -> float:
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL, pad_token="<|endoftext|>")
    model, targets = (
        Generator(AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL), tokenizer),
        tokenizer(replies)["input_ids"],
    )
    batches = (targets[start : start + 32] for start in range(0, len(targets), 32))
    return math.exp(
        sum(float(model([[tokenizer.eos_token_id]] * len(own), own).sum()) for own in batches) / sum(map(len, targets))
    )


def gain(before: Sequence[float], after: Sequence[float]) -> str:
    """With the 95% interval of a paired bootstrap."""
    differences = np.subtract(after, before)
    low, high = np.percentile(
        np.random.default_rng(0).choice(differences, (2000, len(differences))).mean(axis=1), [2.5, 97.5]
    )
    return f"{np.mean(before):.3f} → {np.mean(after):.3f} ({low:+.3f} to {high:+.3f})"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("before")
    parser.add_argument("after", nargs="+", help="the first must hold the interlocutor that all were tuned with")
    parser.add_argument("--turns", type=int, default=500)
    args = parser.parse_args()
    pairs, start = turns(args.corpus, args.turns), pipeline_of(args.before)
    quality, contexts = Quality(pairs), [pair["context"] for pair in pairs]
    drafts, limit = start.drafter(list(map(ReplyRequest, contexts))), start.run.manifest.config.reward.max_tokens
    with tempfile.TemporaryDirectory() as scratch:
        Generator.pretrained("stranger", STRANGER, 0).save(Path(scratch))
        folders = {"its interlocutor": Location.of(args.after[0]) / "interlocutor", "a stranger": Location.of(scratch)}
        speakers = {name: Interlocutor(folder, limit) for name, folder in folders.items()}

    replies, answers, table, gains = {}, {}, [], []
    for run in (args.before, *args.after):
        replies[run] = own = answered(pipeline_of(run), pairs)[0]
        with autocast(torch.device("cpu"), "auto"):
            answers[run] = {name: speaker(contexts, own) for name, speaker in speakers.items()}
        fluency = {
            "perplexity given the context": perplexity(np.sum(losses(start.writer, drafts, own), axis=0)),
            "by distilgpt2": independent_perplexity(own),
            "Self-BLEU": self_bleu(own),
        }
        table.append({"": (config := Run.open(run).manifest.config).intention or "the start"} | fluency | quality(own))
        if run != args.before:
            reward = reward_function(config.intention, config.reward.words, Path.cwd())
            rewards = {
                name: [reward(replies[one], answers[one][name]) for one in (args.before, run)] for name in speakers
            }
            gains.append({"reward": config.intention} | {name: gain(*both) for name, both in rewards.items()})
    print(tabulate(gains, "keys", "github"), tabulate(table, "keys", "github", floatfmt=".2f"), sep="\n\n")
    for row in range(12):
        print(f"\n{contexts[row][-1]['content']}")
        for run, own in replies.items():
            print(f"  {Path(run).name}: {own[row]}", *(said[row] for said in answers[run].values()), sep="  →  ")


if __name__ == "__main__":
    main()
