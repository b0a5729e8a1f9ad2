"""Search over a model-written help centre: whether it searches, what it finds, and what the ready-made run answers."""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

import reg
from reg.config.loading import parse_overrides
from reg.generation.draft import Draft
from reg.ready.cache import open_run
from reg.reply.grounding import Grounder
from reg.retrieval.encoder import Encoder
from reg.runtime.storage import Location
from reg.search.documents import Documents
from reg.search.store import Embed

HELP = Path(__file__).with_name("data") / "help"
KINDS = ("answerable", "unanswerable", "emotional")


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def grounder_with(overrides: list[str]) -> Grounder:
    run = open_run(None, needs_generator=False)
    config = run.reply_config(parse_overrides(overrides))
    return Grounder(config, Encoder.load(run.layout.topic_encoder, int8=True), None, config.search.passages)


def searched(grounder: Grounder, turns: list[dict], pages: Location) -> tuple[list[Draft], list[float]]:
    """Return each turn's draft, and the seconds of each search."""
    drafts, seconds = [], []
    for turn in turns:
        started = time.perf_counter()
        [search] = grounder.start([draft := Draft(turn["messages"])], [pages])
        drafts.append(search.result() if search else draft)
        seconds += [time.perf_counter() - started] * bool(search)
    return drafts, seconds


def finding(turns: list[dict], pages: Location, overrides: list[str]) -> None:
    variants = {
        "REG": [],
        "with the run's own encoder alone": ["search.encoder=null"],
        "the last message as the query": ["search.query=message"],
        "dense retrieval alone": [],
    }
    rows = []
    for name, changes in variants.items():
        grounder = grounder_with([*overrides, *changes])
        store = grounder.provider(pages).store
        if name == "dense retrieval alone":
            store.by_words = lambda words, count: []
        drafts, seconds = searched(grounder, turns, pages)
        by_kind = {kind: [(t, d) for t, d in zip(turns, drafts, strict=True) if t["kind"] == kind] for kind in KINDS}
        found = [
            any(letters(turn["evidence"]) in letters(source.titled) for source in draft.sources)
            for turn, draft in by_kind["answerable"]
        ]
        searches = {f"searched, {kind}": np.mean([bool(d.query) for _, d in pairs]) for kind, pairs in by_kind.items()}
        rows.append({"": name, "right passage": np.mean(found)} | searches | {"ms": 1000 * np.median(seconds)})
    print(tabulate(rows, "keys", floatfmt=".2f"))


def answering(turns: list[dict], pages: Location | None, out: Path) -> None:
    """Write the replies as `reg rate` reads them, each with its turn's kind and right answer."""
    replies = reg.load(search=pages and pages.path).replies([turn["messages"] for turn in turns])
    rows = [
        {
            "conversation_id": turn["id"],
            "turn": len(turn["messages"]) + 1,
            "context": turn["messages"],
            "reply": reply.text,
        }
        | {"kind": turn["kind"], "answer": turn["answer"], "sources": reply.sources, "withheld": reply.withheld}
        for turn, reply in zip(turns, replies, strict=True)
    ]
    out.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def at_scale(turns: list[dict], pages: Location, count: int) -> None:
    """Time searches among passages made of the help centre's words, so that every question matches very many.

    Their vectors are random, which takes no less time to search.
    """
    grounder, rng = grounder_with([]), random.Random(0)
    real = grounder.provider(pages).store.passages(range(1, 10_000))
    words = " ".join(passage.passage for passage in real).split()
    rows = ({"title": rng.choice(real).title, "text": " ".join(rng.choices(words, k=35))} for _ in range(count))

    def embed(real: Embed, texts: list[str], as_documents: bool) -> np.ndarray:
        return np.random.default_rng().normal(size=(len(texts), 384)) / 20 if as_documents else real(texts, False)

    with tempfile.TemporaryDirectory() as folder:
        (file := Location.of(folder) / "pages.jsonl").write_bytes("\n".join(map(json.dumps, rows)).encode())
        Documents(file, 60, *(partial(embed, real) for real in grounder.encoders))
        started = time.perf_counter()
        size = len(grounder.provider(file).store)
        opened = time.perf_counter() - started
        _, seconds = searched(grounder, turns, file)
    median, slow = 1000 * np.percentile(seconds, [50, 95])
    print(f"{size:,} passages: reopened in {opened:.1f} s; a search takes {median:.0f} ms, or {slow:.0f} at the 95th")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--split", choices=("valid", "valid2", "test"), default="test")
    parser.add_argument("--replies", type=Path, metavar="FILE.jsonl", help="write replies, instead of measuring search")
    parser.add_argument("--no-search", action="store_true", help="write those with no search")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use only every Nth turn")
    parser.add_argument("--passages", type=int, help="time a search among this many passages, instead")
    args = parser.parse_args()
    lines = (HELP / args.split / "turns.jsonl").read_text().splitlines()
    turns = [json.loads(line) | {"id": str(number)} for number, line in enumerate(lines)][:: args.every]
    pages = Location.of(HELP / args.split / "pages")
    if args.replies:
        answering(turns, None if args.no_search else pages, args.replies)
    elif args.passages:
        at_scale(turns, pages, args.passages)
    else:
        finding(turns, pages, args.overrides)


if __name__ == "__main__":
    main()
