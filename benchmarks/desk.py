"""The model-written support desk, whose exemplars hold facts that no context does."""

import argparse
import csv
import json
import shutil
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
from judging import pipeline_of
from tabulate import tabulate

import reg
from reg.config.reading import Options
from reg.corpus.inputs import in_memory
from reg.metrics.clustered import Sums, resampling_signs
from reg.ready.cache import open_run
from reg.reply.turn import ReplyRequest
from reg.retrieval import editing
from reg.run.run import Run

DESK = Path(__file__).with_name("data") / "desk"


def rows_of(pattern: str) -> list[dict[str, str]]:
    return [
        row | {"conversation_id": f"{file.parent.name}-{file.stem}-{number}"}
        for file in sorted(DESK.glob(pattern))
        for number, row in enumerate(csv.DictReader(file.read_text().splitlines(), delimiter="\t"))
    ]


def pairs_of(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """Leave out the policy and the agent's care, which no model may see."""
    return [{name: row[name] for name in ("conversation_id", "emotion", "context", "reply")} for row in rows]


def write(args: argparse.Namespace) -> None:
    """Write train.jsonl, valid.jsonl and test.jsonl into a folder."""
    held_out = rows_of("held-out/*.tsv")
    splits = {name: [row for row in held_out if row["split"] == name] for name in ("valid", "test")}
    args.paths[0].mkdir(parents=True, exist_ok=True)
    for name, rows in (splits | {"train": rows_of("train/*.tsv")}).items():
        (args.paths[0] / f"{name}.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs_of(rows)))


def facts(args: argparse.Namespace) -> None:
    """Say how often the replies in some files have their policy's fact, and their exemplar that policy."""
    fact = {row["policy"]: row["fact"].lower() for row in rows_of("handbook/*.tsv")}
    policy = {row["conversation_id"]: row["policy"] for row in rows_of("train/*.tsv") + rows_of("held-out/*.tsv")}
    table, first = [], None
    for file in args.paths:
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        names = [line["conversation_id"] for line in lines]
        tops = [policy[line["exemplars"][0]["conversation_id"]] if line["exemplars"] else None for line in lines]
        right = 100.0 * np.array(
            [
                (fact[policy[name]] in line["reply"].lower(), top == policy[name])
                for name, line, top in zip(names, lines, tops, strict=True)
            ]
        )
        first = right if first is None else first
        leads = Sums.of(first - right, resampling_signs(names), len(names))
        cells = ("{:.1f}; {:+.1f} ({:+.1f}, {:+.1f})".format(right[:, n].mean(), *leads.estimate(n)) for n in (0, 1))
        table.append([file.stem, *cells])
    print(tabulate(table, ["%; the first's lead", "the reply has the fact", "the exemplar has the policy"], "github"))


def verbatim(args: argparse.Namespace) -> None:
    """Given a run, its replies and a new file, write there each top exemplar's reply, as it stands."""
    run, replies, out = args.paths
    stored = (row for file in Run.open(run).exemplar_files for row in file.read_table().to_pylist())
    text = {row["conversation_id"]: row["reply"] for row in stored}
    with out.open("w") as file:
        for line in map(json.loads, replies.read_text().splitlines()):
            reply = text[line["exemplars"][0]["conversation_id"]] if line["exemplars"] else line["reply"]
            print(json.dumps(line | {"reply": reply}), file=file)


def later(args: argparse.Namespace) -> None:
    """Add 50 exemplars of five new policies to a copy of each run, and ask 50 other customers' questions."""
    added, asked = ([row for row in rows_of("later.tsv") if row["split"] == name] for name in ("add", "test"))
    pairs = reg.read(pairs_of(asked)).to_pylist()
    fact_of = {row["conversation_id"]: row["fact"] for row in added}
    for run in args.paths:
        with tempfile.TemporaryDirectory() as scratch:
            copy = str(shutil.copytree(open_run(run).folder.path, f"{scratch}/run"))
            editing.add(Run.open(copy), [in_memory(pairs_of(added))], Options())
            answers = pipeline_of(copy).answer([ReplyRequest(pair["context"]) for pair in pairs])
        stated, found = [], []
        for row, answer in zip(asked, answers, strict=True):
            stated.append(row["fact"].lower() in answer.texts[0].lower())
            found.append(any(fact_of.get(one["conversation_id"]) == row["fact"] for one in answer.draft.exemplars[:1]))
        read = fmean(is_found and answer.draft.exemplars_read for is_found, answer in zip(found, answers, strict=True))
        print(f"{run.name}: its exemplar is found for {fmean(found):.0%} and read for {read:.0%}")
        print(f"{fmean(stated):.0%} of the replies have the new fact")


def main() -> None:
    commands = {command.__name__: command for command in (write, facts, verbatim, later)}
    epilog = " ".join(f"{name}: {command.__doc__}" for name, command in commands.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("command", choices=commands)
    parser.add_argument("paths", nargs="+", type=Path)
    args = parser.parse_args()
    commands[args.command](args)


if __name__ == "__main__":
    main()
