"""What search adds on Topical-Chat, beside other ways to find a passage; when a run searches; and how fresh it is."""

import argparse
import csv
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from judging import Quality, answered, replier_of, turns
from tabulate import tabulate

from reg.bot import Bot, Replier
from reg.corpus.pairs import Pair
from reg.evaluation import grounding
from reg.evaluation.answers import Answers
from reg.generation.jobs import Draft, Passage, Wishes
from reg.retrieval import vectors
from reg.retrieval.encoder import Encoder
from reg.search.grounding import KEPT, MESSAGES, seen_for_query
from reg.search.passages import passages_of
from reg.search.topical import TopicalChat
from reg.storage import Location

LABELS = Path(__file__).parents[1] / "labels"


def rows_of(name: str) -> list[dict[str, str]]:
    with (LABELS / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def said(message: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": message}]


def measured(
    replier: Replier, pairs: Sequence[Pair], found: Sequence[Sequence[Passage]] = ()
) -> dict[str, float | None]:
    """`found` stands in for the search."""
    drafts: list[Draft] = replier.draft([pair["context"] for pair in pairs], [{}] * len(pairs), [()] * len(pairs))
    for row, own in enumerate(found):
        drafts[row] = replace(drafts[row], query="", found=tuple(own), sources=tuple(own[:1]))
    (answers := Answers(replier, Wishes())).add(drafts, [pair["reply"] for pair in pairs])
    return {"perplexity": answers.perplexity} | grounding.measure(answers, pairs)


def on_topical_chat(run: str, corpus: TopicalChat, split: str, count: int, file: Path) -> str:
    pairs = list(corpus.pairs(split))
    pairs = [pairs[n] for n in np.random.default_rng(0).permutation(len(pairs))[:count]]
    documents = [one for name in (split, *corpus.training_splits) for one in corpus.documents(name).values()]
    documents = list(dict.fromkeys(documents))
    file.write_text("".join(json.dumps({"title": title, "text": text}) + "\n" for title, text in documents))
    passages, plain = [one for title, text in documents for one in passages_of(title, None, text)], replier_of(run)
    encoder = Encoder.load(plain.run.folder / "topic-encoder")
    index = vectors.build(encoder.embed_texts([f"{one.title}. {one.passage}" for one in passages]))
    nearest = index.search(encoder.embed([pair["context"][-MESSAGES:] for pair in pairs]), KEPT)[1]

    def searching(query: str) -> Replier:
        return Replier(
            plain.run, plain.run.config_with({"search.query": query}), search=Location.of(file), in_bulk=True
        )

    ways: dict[str, Callable[[], dict[str, float | None]]] = {
        "no search": lambda: measured(plain, pairs),
        "dense, by the context": lambda: measured(plain, pairs, [[passages[n] for n in own] for own in nearest]),
        "the last message": lambda: measured(searching("message"), pairs),
        "the learned query": lambda: measured(searching("written"), pairs),
        "the best passage": lambda: measured(plain, pairs, [[Passage("", None, pair["passage"])] for pair in pairs]),
    }
    table = tabulate([{"": name} | way() for name, way in ways.items()], "keys", "github", floatfmt=".1f")
    return f"{len(pairs)} turns, {len(documents)} documents, {len(passages)} passages\n{table}"


def freshness(bot: Bot, folder: Path) -> str:
    facts, shares = rows_of("facts.csv"), []
    for column in (None, "fact", "edited"):
        for fact in facts if column else ():
            (folder / f"{fact['title']}.txt").write_text(fact["text"].replace(fact["fact"], fact[column]))
        replies = bot.replies([said(fact["message"]) for fact in facts], search=folder if column else None)
        carried = (
            fact[column or "fact"].lower() in reply.text.lower() for fact, reply in zip(facts, replies, strict=True)
        )
        shares.append(fmean(carried))
    return "The reply has the fact: {:.0%} without search, {:.0%} with it, and {:.0%} once it is edited".format(*shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("before", "after", "topical_chat", "corpus"):
        parser.add_argument(name)
    parser.add_argument("--split", default="test_freq")
    parser.add_argument("--turns", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus, file = TopicalChat(Location.of(args.topical_chat)), Path(scratch, "wiki.jsonl")
        print(on_topical_chat(args.after, corpus, args.split, args.turns, file), end="\n\n", flush=True)

        replier, pairs, needs = replier_of(args.after), turns(args.corpus, args.turns), rows_of("needs.csv")
        sets = {
            kind: [said(row["message"]) for row in needs if row["kind"] == kind]
            for kind in dict.fromkeys(row["kind"] for row in needs)
        }
        for kind, dialogues in (sets | {"the corpus": [pair["context"] for pair in pairs]}).items():
            queries = replier.writer.queries(list(map(seen_for_query, dialogues)))
            print(f"Searches on {kind}: {fmean(map(bool, queries)):.1%}")
        print(freshness(Bot(replier), Path(scratch)))

        quality, with_search = Quality(pairs), Replier(replier.run, search=Location.of(file), in_bulk=True)
        cases = {"before tuning": replier_of(args.before), "with search": with_search}
        print(
            tabulate(
                [{"": name} | quality(answered(one, pairs)[0]) for name, one in cases.items()], "keys", floatfmt=".2f"
            )
        )


if __name__ == "__main__":
    main()
