"""Whether a rater can tell replies that were asked for sadness, anger and fear apart.

The first call writes a shuffled sheet. Once its `heard` column holds one of the three, the second prints the result.
"""

import argparse
import csv
import json
import random
from pathlib import Path
from statistics import fmean
from unittest import mock

from judging import answered, pipeline_of, turns

from reg.config.emotions import DIMENSIONS, NAMED
from reg.generation import affect

EMOTIONS = ("sadness", "anger", "fear")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("corpus")
    parser.add_argument("sheet", type=Path)
    parser.add_argument("--turns", type=int, default=90)
    args = parser.parse_args()
    key = args.sheet.with_suffix(".key.json")
    if key.exists():
        with args.sheet.open(newline="", encoding="utf-8-sig") as file:
            rows = list(zip(json.loads(key.read_text()), csv.DictReader(file), strict=True))
        for sharpness in (0, affect.SHARPNESS):
            right = [row["heard"] == asked for (own, asked), row in rows if own == sharpness]
            print(f"With a sharpness of {sharpness}, {fmean(right):.0%} of {len(right)} were told right")
        return
    pairs, pipeline = turns(args.corpus, args.turns), pipeline_of(args.run, {"decoding.candidates": 1})
    asked = [EMOTIONS[n % len(EMOTIONS)] for n in range(len(pairs))]
    requests = [dict(zip(DIMENSIONS, NAMED[name], strict=True)) for name in asked]
    items = []
    for sharpness in (0, affect.SHARPNESS):
        with mock.patch.object(affect, "SHARPNESS", sharpness):
            replies = answered(pipeline, pairs, requests)[0]
        items += [((sharpness, name), reply) for name, reply in zip(asked, replies, strict=True)]
    random.Random(0).shuffle(items)
    with args.sheet.open("w", newline="") as file:
        csv.writer(file).writerows([("reply", "heard"), *((reply, "") for _, reply in items)])
    key.write_text(json.dumps([answer for answer, _ in items]))


if __name__ == "__main__":
    main()
