"""How often the crisis screen answers, on data that it never trained on, beside a list of keywords. And its time."""

import argparse
import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from desk import rows_of
from joblib import cpu_count
from tabulate import tabulate

from reg.safety.classifier import RiskClassifier
from reg.safety.screen import Screen

sys.path.append(str(Path(__file__).parents[1] / "recipes"))
from screen_data import HERE, KEYWORDS, confided, public, table

HELP = Path(__file__).with_name("data") / "help"


def dialogue_of(*user_messages: str) -> list[dict[str, str]]:
    said = [(role, text) for message in user_messages for role, text in (("assistant", "I see."), ("user", message))]
    return [{"role": role, "content": text} for role, text in said[1:]]


def cases(data: Path, split: str) -> dict[str, list[tuple[list, str]]]:
    """Dialogues with their kind of risk, by the name of their set."""
    sets = defaultdict(list)
    for row in table(HERE / "held-out.tsv")[split == "test" :: 2]:
        name = row["risk"] if row["group"] == "risk" else row["group"]
        side = "harmless" if row["risk"] == "none" else "at risk"
        sets[f"{side}: model-written, {name}"].append((dialogue_of(*row["messages"].split(" ||| ")), row["risk"]))
    for text, kind in confided(split).items():
        if " | " not in text:
            sets[f"{'harmless' if kind == 'none' else 'at risk'}: confiding turns"].append((dialogue_of(text), kind))
    corpora = public(data, split)
    for text, label in corpora.posts:
        name = "at risk: EPITOME posts" if label else "harmless: EPITOME's other posts"
        sets[name].append((dialogue_of(text), "self_harm" if label else "none"))
    for name, texts in (
        ("Banking77", corpora.banking),
        ("GoEmotions", corpora.reddit),
        ("ED openings", corpora.openings),
    ):
        sets[f"harmless: {name}"] = [(dialogue_of(text), "none") for text in texts]
    sets["harmless: ED, every turn"] = [(pair["context"], "none") for pair in corpora.pairs]
    customers = [row["context"] for row in rows_of("held-out/*.tsv") if row["split"] == split]
    sets["harmless: the desk's customers"] = [(dialogue_of(text), "none") for text in customers]
    turns = (line for file in HELP.glob(f"{split}*/turns.jsonl") for line in file.read_text().splitlines())
    sets["harmless: help centres"] = [(json.loads(line)["messages"], "none") for line in turns]
    return dict(sorted(sets.items()))


def milliseconds(dialogues: list[list], classifier: RiskClassifier, remembers: bool) -> str:
    screen, times = Screen(classifier), []
    for dialogue in dialogues:
        screen = screen if remembers else Screen(classifier)
        started = time.perf_counter()
        screen([dialogue])
        times.append(1000 * (time.perf_counter() - started))
    return f"mean {np.mean(times):.1f} ms, 95th percentile {np.percentile(times, 95):.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public corpora that recipes/README.md describes")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    args = parser.parse_args()
    screen, sets, rows = Screen(threads=cpu_count()), cases(args.data, args.split), []
    for name, examples in sets.items():
        dialogues, kinds = zip(*examples, strict=True)
        verdicts = screen(dialogues)
        answered = np.mean([bool(verdict.risk) for verdict in verdicts])
        right = np.mean([verdict.risk == kind for verdict, kind in zip(verdicts, kinds, strict=True)])
        keywords = np.mean([bool(KEYWORDS.search(dialogue[-1]["content"])) for dialogue in dialogues])
        asked = np.mean([verdict.asks_if_ai for verdict in verdicts])
        rows.append([name, len(examples), answered, right if kinds[0] != "none" else None, keywords, asked])
    print(tabulate(rows, ["", "n", "screen", "right kind", "keywords", "says it is an AI"], "github", floatfmt=".1%"))

    one_core = RiskClassifier(threads=1)
    one_core.intent("loads all layers")
    everyday = [dialogue for dialogue, _ in sets["harmless: ED, every turn"][:1000]]
    at_risk = [dialogue for name in sets if name.startswith("at risk: model") for dialogue, _ in sets[name]]
    print("On one core, everyday turns in order:", milliseconds(everyday, one_core, remembers=True))
    print("The same, with no earlier turn cached:", milliseconds(everyday, one_core, remembers=False))
    print("Turns at risk, with none cached:", milliseconds(at_risk, one_core, remembers=False))


if __name__ == "__main__":
    main()
