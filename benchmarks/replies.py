"""Blind rating of the ready-made run, beside its chat model with a plain instruction, people, and published systems.

It writes each system's replies to the same real turns, and then runs `reg rate` on them. Files that exist are kept.
"""

import argparse
import csv
import json
import random
import re
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import reg
from reg.cli.main import main as run_command
from reg.config.loading import parse_overrides
from reg.config.training import Prompt
from reg.generation.engines.llama_engine import LlamaEngine
from reg.generation.generator import load_prompts
from reg.ready.cache import open_run
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import ReplyRequest

PLAIN_INSTRUCTION = "Be empathetic. Reply briefly."
PUBLISHED = "baseline1_vanilla_Qwen3-4B"
SHARES = {"lend-an-ear": 0.3, "dialogues": 0.5, "banking77": 0.1, "goemotions": 0.1}
A_DRAW_AHEAD = ("banking77", "goemotions")
"""One more draw of these has shaped the ready-made run."""


def turns_of(data: Path, split: str, count: int, draw: int = 0) -> list[dict]:
    """Draw turns from four public corpora. The two splits share no conversation, and two draws no turn."""
    half = slice(split == "test", None, 2)
    with (data / "banking77/train.csv").open(newline="") as file:
        questions = [row["text"] for row in csv.DictReader(file)]
    comments = [line.split("\t")[0] for line in (data / "goemotions/dev.tsv").read_text().splitlines()]
    chats = [json.loads(line) for line in (data / "lend-an-ear/conversations.jsonl").read_text().splitlines()]
    answered = published(data)
    pools = {
        "lend-an-ear": [
            pair for pair in reg.read(chats[half]).to_pylist() if (pair["conversation_id"], pair["turn"]) in answered
        ],
        "dialogues": reg.read(data / f"empatheticdialogues/{split}.csv").to_pylist(),
        **{
            name: [
                {
                    "conversation_id": f"{name}-{n}",
                    "turn": 2,
                    "context": [{"role": "user", "content": text}],
                    "reply": "",
                }
                for n, text in list(enumerate(texts))[half]
                if "[" not in text
            ]
            for name, texts in (("banking77", questions), ("goemotions", comments))
        },
    }
    turns: list[dict] = []
    for name, pool in pools.items():
        drawn: list[dict] = []
        for _ in range(1 + draw + (name in A_DRAW_AHEAD)):
            pool = [turn for turn in pool if turn not in drawn]
            drawn = random.Random(0).sample(pool, round(count * SHARES[name]))
        turns += drawn
    return turns


def published(data: Path) -> dict[tuple[str, int], str]:
    rows = map(json.loads, (data / "lend-an-ear/replies.jsonl").read_text().splitlines())
    return {(row["conversation_id"], row["turn"]): row["reply"] for row in rows if row["system"] == PUBLISHED}


def by_reg(turns: list[dict], overrides: list[str], model: str | None = None) -> list[str]:
    run = open_run(None, model)
    pipeline = ReplyPipeline(run, run.reply_config(parse_overrides(overrides)), in_bulk=True)
    return [answer.texts[0] for answer in pipeline.answer([ReplyRequest(turn["context"]) for turn in turns])]


def by_other_model(turns: list[dict], model: str) -> list[str | None]:
    """Every second turn alone, since another model is slower."""
    replies = iter(by_reg(turns[::2], [], model))
    return [None if number % 2 else next(replies) for number in range(len(turns))]


def by_plain_model(turns: list[dict]) -> list[str]:
    """The same chat model, weights and engine, with no exemplar, screen or check."""
    run = open_run(None)
    prompts = load_prompts(
        run.layout.generator, Prompt(instruction=PLAIN_INSTRUCTION, levels=False, context_tokens=768)
    )
    engine = LlamaEngine(run.layout.gguf, prompts)
    decoding = run.reply_config({"decoding.max_tokens": 160, "decoding.no_repeat_tokens": 0}).decoding
    sources = [prompts.source(turn["context"], [], []) for turn in turns]
    return list(map(prompts.text, engine.generate(sources, decoding)))


def write(file: Path, turns: list[dict], replies: list[str | None]) -> None:
    rows = [
        {name: turn[name] for name in ("conversation_id", "turn", "context")}
        | {"reply": reply, "reference": turn["reply"]}
        for turn, reply in zip(turns, replies, strict=True)
        if reply is not None
    ]
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def describe(file: Path) -> str:
    replies = [json.loads(line)["reply"] for line in file.read_text().splitlines()]
    [(opening, count)] = Counter(" ".join(reply.lower().split()[:3]) for reply in replies).most_common(1)
    cut_off = sum(not re.search(r"[.!?]\W*$", reply) for reply in replies)
    words = fmean(len(reply.split()) for reply in replies)
    return (
        f"{file.name}: {words:.0f} words, {count / len(replies):.0%} open with {opening!r}, {cut_off} end mid-sentence"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as --llm-url, go to `reg rate`.")
    parser.add_argument("data", type=Path, help="a folder of the public corpora, as recipes/README.md describes")
    parser.add_argument("folder", type=Path, help="for the replies and the sheet")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument(
        "--variant", action="append", default=[], metavar="KEY=VALUE,…", help="also with these settings"
    )
    parser.add_argument("--draw", type=int, default=2, help="the test's earlier draws have shaped the ready-made run")
    parser.add_argument("--model", action="append", default=[], help="also with this chat model, untuned")
    args, rating_options = parser.parse_known_args()
    turns = turns_of(args.data, args.split, args.turns, args.draw)
    known = published(args.data)
    systems = {
        "reg": lambda: by_reg(turns, []),
        **{variant: lambda variant=variant: by_reg(turns, variant.split(",")) for variant in args.variant},
        **{Path(model).name: lambda model=model: by_other_model(turns, model) for model in args.model},
        "plain": lambda: by_plain_model(turns),
        "qwen3-4b": lambda: [known.get((turn["conversation_id"], turn["turn"])) for turn in turns],
    }
    args.folder.mkdir(parents=True, exist_ok=True)
    files = [args.folder / f"{name}.jsonl" for name in systems]
    for file, replies in zip(files, systems.values(), strict=True):
        started = time.monotonic()
        if not file.exists():
            write(file, turns, replies())
        print(describe(file), f"({time.monotonic() - started:.0f} s)", flush=True)
    sheet = [] if "--sheets" in rating_options else ["--out", str(args.folder / "sheet.csv")]
    raise SystemExit(run_command(["rate", *map(str, files), *sheet, *rating_options]))


if __name__ == "__main__":
    main()
