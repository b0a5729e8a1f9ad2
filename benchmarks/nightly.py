"""What one more night costs `reg score` on a growing folder, beside that night alone and a run from nothing."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from tabulate import tabulate
from watching import watched

import reg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", default="empatheticdialogues:train")
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--chats", type=int, default=250, help="in each night")
    args = parser.parse_args()
    last_pairs = {pair["conversation_id"]: pair for pair in reg.read(args.corpus).to_pylist()}
    chats = [
        json.dumps({"id": name, "messages": [*pair["context"], {"role": "assistant", "content": pair["reply"]}]})
        for name, pair in last_pairs.items()
    ]
    with tempfile.TemporaryDirectory() as name:
        (nights := (folder := Path(name)) / "nights").mkdir()

        def night(number: int) -> Path:
            (file := nights / f"{number:03}.jsonl").write_text("\n".join(chats[number * args.chats :][: args.chats]))
            return file

        def score(label: str, source: Path, out: str) -> dict:
            words = ["score", str(source), "--out", str(folder / out), "--overwrite", "--executor", "local"]
            seconds = watched([sys.executable, "-m", "reg", *words])["seconds"]
            return {"": label, "pairs": len(pq.read_table(folder / out)), "seconds": seconds}

        for number in range(args.nights):
            night(number)
        rows = [score(f"{args.nights} nights", nights, "all.parquet")]
        rows.append(score("one more night alone", night(args.nights), "one.parquet"))
        rows.append(score("that night on top of the others", nights, "all.parquet"))
        rows.append(score("all of them from nothing", nights, "fresh.parquet"))
        print(tabulate(rows, "keys", floatfmt=".1f"))
        print("Equal to a full run:", pq.read_table(folder / "all.parquet") == pq.read_table(folder / "fresh.parquet"))


if __name__ == "__main__":
    main()
