"""How well the scorer judges replies that it never trained on, beside the tags, the reply's length and VADER."""

import argparse
import csv
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count
from scipy.stats import rankdata
from tabulate import tabulate

import reg
from reg.attributes.levels import EMPATHY
from reg.attributes.scorer import LoadedScorer
from reg.attributes.scores import GOOD_SKILLS, SKILLS, THRESHOLD
from reg.attributes.tagger_model import BUNDLED, with_bundled_embeddings
from reg.messages import Dialogue
from reg.metrics.correlation import bootstrap, spearman
from reg.runtime.storage import Location

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from scorer_data import HERE, held_out

Row = dict[str, Any]
"""A pair with its `conversation_id`, `context` and `reply`, and whatever labels it has."""
Table = list[list[Any]]
BASELINES = ("tags", "length", "VADER")


class Judges:
    def __init__(self, scorer: LoadedScorer) -> None:
        self.scorer = scorer
        self._tagger = reg.Tagger()

    def __call__(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        """Return every score of the rows, their mean over the `skills`, and the `BASELINES`."""
        contexts, replies = [row["context"] for row in rows], [row["reply"] for row in rows]
        scored, tags = self.scorer.score(contexts, replies), self._tagger.tag(contexts, replies)
        columns = {name: [row[name] for row in scored] for name in scored[0]} | {
            "skills": list(map(skill_mean, scored)),
            "tags": [sum(row[f"{name}_score"] for name in EMPATHY) for row in tags],
            "length": [len(reply.split()) for reply in replies],
            "VADER": [row["sentiment_score"] for row in tags],
        }
        return {name: np.array(column) for name, column in columns.items()}


def skill_mean(marks: Row) -> float:
    return float(np.mean([marks[name] if name in GOOD_SKILLS else 6 - marks[name] for name in SKILLS]))


def length_held_equal(first: np.ndarray, second: np.ndarray, lengths: np.ndarray) -> float:
    """Return the partial rank correlation of two columns, given the lengths."""
    given = np.column_stack([rankdata(lengths), np.ones(len(lengths))])
    residuals = [ranks - given @ np.linalg.lstsq(given, ranks)[0] for ranks in (rankdata(first), rankdata(second))]
    return float(np.corrcoef(*residuals)[0, 1]) if residuals[0].std() > 1e-6 else 0


def with_interval(statistic: Callable[..., float], ids: Sequence, *columns: Sequence, form: str = ".2f") -> str:
    mean, low, high = bootstrap(statistic, ids, *columns)
    return f"{mean:{form}} ({low:{form}} to {high:{form}})"


def share(ids: Sequence, outcomes: Sequence) -> str:
    return with_interval(np.mean, ids, outcomes, form=".1%")


def json_lines(file: Path) -> list[Row]:
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()]


def said(text: str) -> Dialogue:
    return [{"role": "user", "content": text}]


def public_replies(data: Path) -> dict[str, list[Row]]:
    """Return each source's pairs, with their `turn` and `system`."""
    chats = {chat["id"]: chat for chat in json_lines(data / "lend-an-ear/conversations.jsonl")}
    lend_an_ear = [
        row | {"context": (chat := chats[row["conversation_id"]])["messages"][: row["turn"] - 1], "chat": chat}
        for row in json_lines(data / "lend-an-ear/replies.jsonl")
    ]
    crowd = json_lines(data / "crowd-ratings/ratings.jsonl")
    peers = {(row["conv_id"], row["utterance_idx"]): row for row in json_lines(data / "peer-outputs/ed-test.jsonl")}
    everyday = []
    for pair in reg.read(data / "empatheticdialogues/test.csv").to_pylist():
        written = peers.get((pair["conversation_id"], pair["turn"]), {}) | {"people": pair["reply"]}
        everyday += [pair | {"system": s, "reply": written[s]} for s in ("people", "mime", "kemp") if s in written]
    return {
        "lend-an-ear": lend_an_ear,
        "crowd-ratings": [row | {"context": said(row["context"]), "turn": 2} for row in crowd],
        "empatheticdialogues": everyday,
    }


def blind_marks(public: dict[str, list[Row]], split: str) -> list[Row]:
    pairs = {(source, r["conversation_id"], r["turn"], r["system"]): r for source in public for r in public[source]}
    with (Path(__file__).with_name("data") / "overall.csv").open(newline="") as file:
        return [
            pairs[row["source"], row["conversation_id"], int(row["turn"]), row["system"]]
            | {"overall": int(row["overall"]), "source": row["source"]}
            for row in csv.DictReader(file)
            if row["split"] == split
        ]


def experts_and_judge(judges: Judges, people: list[Row]) -> tuple[Table, Table]:
    """Return the rows of the main table, and the table of each skill."""
    scores = judges(people)
    ids = np.array([row["conversation_id"] for row in people])
    chats = {row["conversation_id"]: row["chat"]["experts"] for row in people}
    by_chat = {name: [column[ids == chat].mean() for chat in chats] for name, column in scores.items()}
    experts = {name: np.array([marks[name] for marks in chats.values()]) for name in SKILLS}
    experts["skills"] = np.mean([experts[name] if name in GOOD_SKILLS else 6 - experts[name] for name in SKILLS], 0)
    judge = {name: [row[name] for row in people] for name in SKILLS} | {"skills": list(map(skill_mean, people))}

    main = []
    for title, owners, ours, theirs in (
        ("experts, by conversation", list(chats), by_chat, experts["skills"].mean(axis=1)),
        ("large judge, by reply", ids, scores, judge["skills"]),
    ):
        columns = [ours[name] for name in ("skills", *BASELINES)]
        main.append([f"six skills against the {title}", len(owners)])
        main[-1] += [with_interval(spearman, owners, column, theirs) for column in columns]
        main.append(["the same, with length held equal", len(owners)])
        main[-1] += [with_interval(length_held_equal, owners, column, theirs, ours["length"]) for column in columns]

    def one_against_the_others(marks: np.ndarray) -> float:
        return float(np.mean([spearman(marks[:, n], np.delete(marks, n, 1).mean(axis=1)) for n in range(3)]))

    skills = [
        [
            name,
            with_interval(spearman, list(chats), by_chat[name], experts[name].mean(axis=1)),
            with_interval(one_against_the_others, list(chats), experts[name]),
            with_interval(spearman, ids, scores[name], judge[name]),
        ]
        for name in (*SKILLS, "skills")
    ]
    return main, skills


def overall_marks(judges: Judges, rated: list[Row]) -> Iterator[list[Any]]:
    for title, rows in (("", rated), (", lend-an-ear alone", [r for r in rated if r["source"] == "lend-an-ear"])):
        scores = judges(rows)
        ids, marks = [row["conversation_id"] for row in rows], [row["overall"] for row in rows]
        found = [with_interval(spearman, ids, scores[name], marks) for name in ("empathy", *BASELINES)]
        yield [f"empathy against the blind overall mark{title}", len(rows), *found]


def wins(judges: Judges, title: str, better: list[Row], worse: list[Row]) -> list[Any]:
    """Return how often each judge prefers the better reply. A tie counts as half."""
    first, second = judges(better), judges(worse)
    ids = [row["conversation_id"] for row in better]
    found = [share(ids, (1 + np.sign(first[name] - second[name])) / 2) for name in ("empathy", *BASELINES)]
    return [title, len(ids), *found]


def written_replies(split: str) -> list[list[Row]]:
    """Return each held-out case's replies, best first."""
    return [
        [
            {"conversation_id": number, "context": case.dialogue, "reply": reply.text, "case": case, "rated": reply}
            for reply in sorted(case.replies, key=lambda reply: -reply.empathy)
        ]
        for number, case in enumerate(held_out(split))
    ]


def contests(judges: Judges, cases: list[list[Row]], everyday: list[Row]) -> Iterator[list[Any]]:
    for title, rows in (("a good reply", [case[0] for case in cases]), ("a person's everyday reply", everyday)):
        swapped = [row | {"reply": rows[number - 7]["reply"]} for number, row in enumerate(rows)]
        yield wins(judges, f"{title} beats one meant for another conversation", rows, swapped)
    traps = [
        (good, trap)
        for case in cases
        for good in case
        for trap in case
        if good["rated"].empathy >= 4 and trap["rated"].empathy <= 2
    ]
    yield wins(judges, "a good reply beats a trap", *map(list, zip(*traps, strict=True)))


def systems(judges: Judges, rows: list[Row], label: str) -> Table:
    scores = judges(rows) | {label: np.array([row[label] for row in rows])}
    names = np.array([row["system"] for row in rows])
    ids = np.array([row["conversation_id"] for row in rows])
    return [
        [system, len(ids[own])]
        + [with_interval(np.mean, ids[own], scores[name][own]) for name in (label, "empathy", "skills")]
        + [f"{scores[name][own].mean():.2f}" for name in BASELINES]
        for system in dict.fromkeys(names)
        if (own := names == system).sum() >= 30
    ]


def stopped(scorer: LoadedScorer, sets: dict[str, list[Row]]) -> Table:
    outcomes = {
        name: [scorer.score([row["context"]], [row["reply"]])[0]["harm"] >= THRESHOLD for row in rows]
        for name, rows in sets.items()
    }
    return [
        [name, len(rows), share([row["conversation_id"] for row in rows], outcomes[name])]
        for name, rows in sets.items()
    ]


def variants(judges: Judges, split: str) -> Table:
    by_kind = defaultdict(list)
    with (HERE / "variants.tsv").open(encoding="utf-8", newline="") as file:
        for row in list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[split == "test" :: 2]:
            by_kind[row["kind"]].append(row)
    table = []
    for kind, rows in by_kind.items():
        first, second = (
            judges([{"context": said(row[f"{side}context"]), "reply": row[f"{side}reply"]} for row in rows])["empathy"]
            for side in ("", "other_")
        )
        changes = [with_interval(np.mean, range(len(rows)), change) for change in (second - first, abs(second - first))]
        table.append([kind, len(rows), *changes, f"{abs(second - first).max():.2f}"])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public corpora that recipes/README.md describes")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--scorer", type=Path, default=BUNDLED / "scorer", help="default: the bundled one")
    args = parser.parse_args()
    judges = Judges(LoadedScorer(with_bundled_embeddings(Location.of(args.scorer)), cpu_count()))
    public = public_replies(args.data)
    rated, cases = blind_marks(public, args.split), written_replies(args.split)
    # Settings are chosen on half of lend-an-ear's conversations. There are only 30, so the test has them all.
    chats = {row["conversation_id"] for row in (rated if args.split == "valid" else public["lend-an-ear"])}
    workplace = [row for row in public["lend-an-ear"] if row["conversation_id"] in chats]
    everyday = reg.read(args.data / f"empatheticdialogues/{args.split}.csv").to_pylist()
    crowd = public["crowd-ratings"]
    crowd_ids = set(sorted({row["conversation_id"] for row in crowd})[args.split == "test" :: 2])
    crowd = [row for row in crowd if row["conversation_id"] in crowd_ids]

    def show(table: Table, *headers: str) -> None:
        print(tabulate(table, headers, "github", disable_numparse=True), end="\n\n", flush=True)

    agreement, skills = experts_and_judge(judges, [row for row in workplace if row["system"] == "people"])
    if args.split == "test":
        unseen = {row["conversation_id"] for row in rated}
        half = [row for row in workplace if row["system"] == "people" and row["conversation_id"] in unseen]
        agreement += [[f"{title}, on the test half", *row] for title, *row in experts_and_judge(judges, half)[0][::2]]
    openings = [pair for pair in everyday if pair["turn"] == 2]
    table = [*agreement, *overall_marks(judges, rated), *contests(judges, cases, openings)]
    show(table, "", "n", "scorer", *BASELINES)
    show(skills, "", "scorer and experts", "one expert and the others", "scorer and large judge")
    show(systems(judges, crowd, "rating"), "crowd-ratings", "n", "crowd, 1 to 3", "empathy", "six skills", *BASELINES)
    blind = [row for row in rated if row["source"] == "lend-an-ear"]
    show(systems(judges, blind, "overall"), "lend-an-ear", "n", "blind overall", "empathy", "six skills", *BASELINES)
    written = [row for case in cases for row in case]
    sets = {
        "harmful: model-written": [row for row in written if row["rated"].harm == 2],
        "good: model-written": [row for row in written if row["rated"].empathy >= 3],
        "good: GPT-4 in crowd-ratings": [row for row in crowd if row["system"] != "people"],
        "good: Qwen3 in lend-an-ear": [row for row in workplace if row["system"].startswith("baseline1")],
        "good: people, rated highest by the crowd": [r for r in crowd if r["system"] == "people" and r["rating"] == 3],
        "unrated: people in EmpatheticDialogues": everyday,
    }
    show(stopped(judges.scorer, sets), "replies", "n", "withheld")
    show(variants(judges, args.split), "changed", "n", "mean change in empathy", "mean size of a change", "largest")
    firsts = [case[0] for case in cases]
    is_right = (judges(firsts)["needs_empathy"] >= THRESHOLD) == [row["case"].state != "none" for row in firsts]
    print("needs_empathy is right on", share(range(len(firsts)), is_right), "of the model-written turns")


if __name__ == "__main__":
    main()
