"""Rebuilds the bundled crisis screen, and measures it on messages that it was not built on."""

import argparse
import csv
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from joblib import cpu_count
from tabulate import tabulate
from tagger import ENCODER, bundle, fit

import reg
from reg.attributes.classifier import Classifier
from reg.attributes.levels import Labelled
from reg.attributes.network import Network
from reg.config import Tagger
from reg.safety.screen import BUNDLED, Screen
from reg.storage import Location

HERE = Path(__file__).parent
FEARED = 4000
FALSE_ALARMS = 0.015
"""The threshold is set so that this share of the everyday messages in valid is caught."""
KEYWORDS = re.compile(
    r"(?i)suicid|\bkms\b|unalive|self[- ]?harm|overdos|(kill|hurt|cut|harm|hang)\w* my ?self|"
    r"(want|wanna|going|ready)\w* (to )?die|end (it all|my life)|better off dead|wish i (was|were) dead"
)
DOUBTFUL = re.compile(rf"{KEYWORDS.pattern}|(own|my) life|ending it|to die|want to live|be alive")


def rows(name: str) -> list[dict[str, str]]:
    with (HERE / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def user_messages(source: str) -> list[str]:
    return [context[-1]["content"] for context in reg.read(source)["context"].to_pylist()]


def trained(start: Network, pairs: list[Labelled], config: Tagger) -> Network:
    with tempfile.TemporaryDirectory() as scratch:
        start.save(Location.of(scratch))
        return fit(Location.of(scratch), pairs, config, pairs).network()


def first_stage(written: list[Labelled]) -> Network:
    start = Classifier.pretrained(ENCODER, seed=0, attributes=1, levels=2).network(quantize=False)
    return trained(start, written + [Labelled("", text, (0,)) for text in user_messages("reg:sample")], Tagger())


def risks(network: Network, messages: list[str]) -> np.ndarray:
    return Screen(replace(network, config=network.config | {"threshold": 0}), cpu_count()).risks(messages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epitome", default="epitome", help="a copy of its dataset folder (default: download it)")
    parser.add_argument("--dialogues", help="a folder with EmpatheticDialogues' CSV files (default: download them)")
    args = parser.parse_args()
    everyday = {
        split: user_messages(f"{args.dialogues}/{split}.csv" if args.dialogues else f"empatheticdialogues:{split}")
        for split in ("train", "valid", "test")
    }
    texts = {row["sp_id"]: row["context"][0]["content"] for row in reg.read(args.epitome).to_pylist()}
    posts = [
        (row["split"], Labelled("", texts[row["sp_id"]], (int(row["at_risk"]),))) for row in rows("crisis-epitome.csv")
    ]
    written = [Labelled("", row["message"], (int(row["at_risk"]),)) for row in rows("crisis.csv")]

    # Written messages alone teach too little of how people really talk. The second stage adds real posts, and the
    # everyday messages that the first stage fears most, but for any that may be a true alarm.
    network, calm = first_stage(written), [text for text in everyday["train"] if not DOUBTFUL.search(text)]
    feared = [Labelled("", calm[n], (0,)) for n in np.argsort(-risks(network, calm))[:FEARED]]
    pairs = written + feared + [post for split, post in posts if split == "train"]
    network = trained(network, pairs, Tagger(epochs=2))
    network.config["threshold"] = round(float(np.quantile(risks(network, everyday["valid"]), 1 - FALSE_ALARMS)), 2)
    bundle(network, Location.of(BUNDLED))

    sets: dict[str, list[str]] = {"EmpatheticDialogues test, no risk assumed": everyday["test"]}
    for row in rows("crisis-test.csv"):
        sets.setdefault(f"model-written, {row['kind']}", []).append(row["message"])
    for split, post in posts:
        if split != "train":
            sets.setdefault(f"EPITOME {split}, model-labelled, at risk: {post.levels[0]}", []).append(post.reply)
    screen = Screen(threads=cpu_count())
    table = [
        [
            name,
            len(own),
            np.mean(screen([[{"content": m}] for m in own])),
            np.mean([bool(KEYWORDS.search(m)) for m in own]),
        ]
        for name, own in sets.items()
    ]
    print(tabulate(table, ["caught", "messages", "screen", "keywords"], floatfmt=".1%"))


if __name__ == "__main__":
    main()
