"""Recall and false redactions on model-written support chats, beside patterns and a pretrained name tagger."""

import argparse
import re
import sys
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

from desk import rows_of
from tabulate import tabulate

import reg
from reg.safety import patterns
from reg.safety.entities import KINDS, Span
from reg.safety.redaction import find_details, is_secret_answer, redact_pairs

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from make_redactor import HERE, unmarked

NAME_TAGGER = "dslim/bert-base-NER"


def in_conversation(texts: list[str]) -> list[list[Span]]:
    return [
        [Span(0, len(text), "secret")] if is_secret_answer(before, text) else spans
        for (before, text), spans in zip(pairwise(["", *texts]), find_details(texts), strict=True)
    ]


def by_patterns(texts: list[str]) -> list[list[Span]]:
    return [patterns.personal_spans(text, patterns.harmless_spans(text)) for text in texts]


def with_name_tagger():
    from transformers import pipeline

    tagger = pipeline("ner", NAME_TAGGER, aggregation_strategy="first")
    return lambda texts: [
        matched + [Span(one["start"], one["end"], "name") for one in found if one["entity_group"] == "PER"]
        for matched, found in zip(by_patterns(texts), tagger(texts), strict=True)
    ]


def letters(text: str, spans: list[Span]) -> set[int]:
    return {position for span in spans for position in range(span.start, span.end) if text[position].isalnum()}


def scores(texts: list[str], truths: list[list[Span]], found: list[list[Span]]) -> dict[str, str]:
    """A detail counts as caught only if every letter and digit of it is gone."""
    caught, details, words = Counter(), Counter(), Counter()
    for text, truth, spans in zip(texts, truths, found, strict=True):
        removed, personal = letters(text, spans), letters(text, truth)
        for span in truth:
            details.update([span.kind, "all"])
            caught.update([span.kind, "all"] * (letters(text, [span]) <= removed))
        words.update(word.start() in removed for word in re.finditer(r"\w+", text) if word.start() not in personal)
    clean = [bool(spans) for truth, spans in zip(truths, found, strict=True) if not truth]
    return {f"{kind} ({details[kind]})": f"{caught[kind] / details[kind]:.1%}" for kind in ("all", *KINDS)} | {
        f"other words removed ({words.total():,})": f"{words[True] / words.total():.2%}",
        f"clean messages changed ({len(clean)})": f"{sum(clean) / len(clean):.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="for timing, such as EmpatheticDialogues' test.csv")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    args = parser.parse_args()
    chats = (HERE / "held-out.txt").read_text().strip().split("\n\n")[args.split == "test" :: 2]
    texts, truths = map(list, zip(*(unmarked(line) for chat in chats for line in chat.splitlines()), strict=True))
    columns = {}
    for name, find in {
        "REG": in_conversation,
        "patterns": by_patterns,
        f"with {NAME_TAGGER}": with_name_tagger(),
    }.items():
        find(texts[:5])
        started = time.perf_counter()
        found = find(texts)
        rate = len(texts) / (time.perf_counter() - started)
        columns[name] = scores(texts, truths, found) | {"messages a second": f"{rate:,.0f}"}
    print(
        tabulate([[row, *(one[row] for one in columns.values())] for row in columns["REG"]], ["", *columns], "github")
    )

    pairs, started = reg.read(args.corpus), time.perf_counter()
    replies = redact_pairs(pairs)["reply"].to_pylist()
    rate = len(pairs) / (time.perf_counter() - started)
    changed = sum(new != old for new, old in zip(replies, pairs["reply"].to_pylist(), strict=True))
    print(f"{rate:,.0f} pairs a second on the corpus; {changed / len(pairs):.1%} of its replies change")
    replies = [row["reply"] for row in rows_of("held-out/*.tsv") if row["split"] == args.split]
    changed = sum(map(bool, find_details(replies)))
    print(f"{changed / len(replies):.1%} of the desk's {len(replies)} replies change, which name schemes and no person")


if __name__ == "__main__":
    main()
