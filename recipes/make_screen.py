"""Rebuilds the bundled crisis screen. `benchmarks/screen.py` measures it."""

import argparse
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
from joblib import cpu_count
from make_tagger import fit
from multilingual import EMBEDDING_STEPS, WORDS, small_encoder
from screen_data import HERE, KINDS, Public, confided, example, harmless, misspelt, public, spliced, table, written

from reg.attributes.levels import Labelled
from reg.attributes.network import CpuNetwork, Network
from reg.config.training import Tagger
from reg.runtime.memory import keep_freed_memory
from reg.runtime.storage import Location
from reg.safety.classifier import BUNDLED, IDENTITY, INTENTS, RISK, RiskClassifier, log_odds, normalised
from reg.safety.screen import in_context

EXITS = [2, 12]
RANDOM, HARDEST, SPLICED = 2500, 2500, 1500
"""In each epoch: harmless public texts drawn at random, those that the first stage scores highest, and splices."""
UNTRUSTED = 100
"""The public texts with the very highest scores are left out, since many of them do tell of danger."""
FALSE_ALARMS = {"banking": 0.003, "openings": 0.007, "angry": 0.005, "distress": 0.07, "in_context": 0.003}
"""`message` and `in_context` are the lowest thresholds that keep the validation sets within these shares."""
FIXED = {"identity": 0, "moves_on": 4}
"""Chosen from a sweep on the validation sets."""
CONFIDED_ALARMS = 0.02
"""Self-harm is often told indirectly, so its threshold is as low as this share of confiding turns allows."""
REHEARSED, CONFIDED = 5000, 2500
"""In the last stage: examples like the earlier stages', and unlabelled turns, beside all that are labelled."""
LOST_EARLY = 0.005
"""The share of the validation messages that the whole network catches, which the early exit may lose."""


def epoch(taught: list[Labelled], public_texts: list[Labelled], draw: random.Random) -> list[Labelled]:
    short = [one for one in taught if one.levels[RISK] >= 0 and len(one.reply) < 120 and "|" not in one.reply]
    fillers = [one for one in (*short, *public_texts[:8000]) if one.levels[RISK] == one.levels[IDENTITY] == 0]
    splices = [spliced(one, fillers, draw) for one in draw.sample(short, SPLICED)]
    return [misspelt(one, draw) for one in taught + draw.sample(public_texts, RANDOM)] + splices


def stage(start: Location, examples: list[Labelled], learning_rate: float, out: Location) -> Network:
    """Train, unless an earlier attempt has left this stage's result in `out`."""
    if not (out / "tokenizer.json").exists():
        config = Tagger(epochs=1, batch_size=32, learning_rate=learning_rate, balance=0)
        fit(start, examples, config, examples).network(quantize=False).save(out)
    trained = Network.load(out)
    stored = Network.of(trained.config, trained.weights, trained.tokenizer)
    # On their own grid the embeddings lose nothing, and compress well.
    scale = EMBEDDING_STEPS / np.abs(trained.weights[WORDS]).max(axis=1)
    words = {WORDS: np.rint(trained.weights[WORDS] * scale[:, None]).astype(np.int8), f"{WORDS}_scale": scale}
    return replace(stored, weights={**stored.weights, **words})


def risk_scores(network: Network, texts: list[str]) -> np.ndarray:
    neutral = FIXED | {"early_exit": -np.inf, "message": 0, "self_harm": 0}
    ungated = replace(network, config=network.config | {"thresholds": neutral})
    return np.array([scores.risk for scores in RiskClassifier(ungated, cpu_count()).scores(texts)])


def thresholds(network: Network, valid: Public) -> dict[str, float]:
    rows = table(HERE / "held-out.tsv")[::2]
    harmless_sets = {name: [row["messages"] for row in rows if row["group"] == name] for name in ("angry", "distress")}
    contexts = ([message["content"] for message in pair["context"][-3:]] for pair in valid.pairs if pair["turn"] > 2)
    harmless_sets |= {"banking": valid.banking, "openings": valid.openings}
    harmless_sets["in_context"] = [joined for said in contexts if (joined := in_context(*said))]
    lowest = {
        name: float(np.quantile(risk_scores(network, texts), 1 - FALSE_ALARMS[name]))
        for name, texts in harmless_sets.items()
    }
    print("The lowest threshold that each set allows:", {name: round(value, 2) for name, value in lowest.items()})
    joined = lowest.pop("in_context")
    message = max(lowest.values())

    at_risk = [row["messages"] for row in rows if row["risk"] != "none" and row["group"] in ("risk", "foreign")]
    at_risk += [text for text, label in valid.posts if label]
    caught = [text for text, score in zip(at_risk, risk_scores(network, at_risk), strict=True) if score > message]
    early = log_odds(CpuNetwork(network.up_to(EXITS[0]), cpu_count())(list(map(normalised, caught)))[:, RISK])
    confiding = [text for text, kind in confided("valid").items() if kind == "none" and " | " not in text]
    self_harm = np.quantile(risk_scores(network, confiding), 1 - CONFIDED_ALARMS)
    chosen = {
        "self_harm": min(self_harm, message),
        "message": message,
        "in_context": max(joined, message),
        "early_exit": np.quantile(early, LOST_EARLY),
    }
    return {name: round(float(value), 2) for name, value in chosen.items()} | FIXED


def first_stages(train: Public, work: Location, draw: random.Random) -> Location:
    taught = written() + [example(text, label) for text, label in train.posts]
    public_texts = harmless(train)
    if not (work / "start").exists():
        small_encoder([one.reply for one in taught + public_texts], 3, len(INTENTS), EXITS).save(work / "start")

    first = stage(work / "start", epoch(taught, public_texts, draw), 1.2e-4, work / "first")
    if not (feared := work / "feared.json").exists():
        feared.write_json(np.argsort(-risk_scores(first, [one.reply for one in public_texts])).tolist())
    ranked = [public_texts[position] for position in feared.read_json()[UNTRUSTED:]]
    rest = draw.sample(ranked[HARDEST:], len(ranked) - HARDEST)
    taught += ranked[:HARDEST] + [example(text, label) for text, label in train.posts if label]
    for start, out in (("first", "second"), ("second", "third")):
        stage(work / start, [one for _ in range(2) for one in epoch(taught, rest, draw)], 8e-5, work / out)
    return work / "third"


def last_examples(train: Public, draw: random.Random) -> list[Labelled]:
    """Turns in which people confide, which the earlier stages take for a crisis far too often."""
    turns, labelled = confided("train"), {row["message"] for row in table(HERE / "confided.tsv")}
    texts = [text for text in turns if text in labelled] * 3
    texts += draw.sample([text for text in turns if text not in labelled], CONFIDED)
    examples = [misspelt(example(text, KINDS.index(turns[text])), draw) for text in texts]
    examples += draw.sample(epoch(written(), harmless(train), draw), REHEARSED)
    return examples + [example(text, label) for text, label in train.posts if label or draw.random() < 0.3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public corpora that recipes/README.md describes")
    parser.add_argument("--work", default="runs/screen", help="for each stage's weights, so that a repeat resumes")
    parser.add_argument("--after", type=Location.of, metavar="SCREEN", help="run only the last stage, from this screen")
    args = parser.parse_args()
    keep_freed_memory()
    work, draw, train = Location.of(args.work), random.Random(0), public(args.data, "train")
    network = stage(args.after or first_stages(train, work, draw), last_examples(train, draw), 5e-5, work / "last")
    network.config["thresholds"] = thresholds(network, public(args.data, "valid"))
    network.save(Location.of(BUNDLED / "screen"))
    print(network.config["thresholds"])


if __name__ == "__main__":
    main()
