"""Rebuilds the bundled `accurate` tagger, whose first third is `fast`, and prints its cross-validated scores."""

import argparse
import csv
import os
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from joblib import Parallel, delayed
from sklearn.model_selection import GroupKFold
from tabulate import tabulate

import reg
from reg.attributes.classifier import Classifier
from reg.attributes.levels import EMPATHY, Labelled
from reg.attributes.network import Network
from reg.attributes.ngrams import NGrams
from reg.attributes.tagger import LoadedTagger
from reg.attributes.tagger_model import BUNDLED, TaggerModel
from reg.config.reading import Options
from reg.config.training import Tagger
from reg.corpus.sources import epitome
from reg.runtime.memory import WORKER_ENVIRONMENT
from reg.runtime.storage import Location
from reg.training.data.labels import macro_f1, read_labels
from reg.training.loop import Loop, Schedule
from reg.training.objectives.levels import TaggerObjective, log_priors
from reg.training.stages.tagger import batches_of, predict_levels

HERE = Path(__file__).with_name("tagger")
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
REHEARSED = 900
"""Model-labelled pairs that stay in the mix while the network learns EPITOME."""
CARD = {
    "name": "accurate",
    "terms": f"Trained on {epitome.TERMS} Also on model-labelled EmpatheticDialogues (Rashkin et al. 2019, "
    f"CC BY-NC 4.0), from {ENCODER} (Apache 2.0).",
}


def everyday(split: str, folder: str | None) -> list[Labelled]:
    table = reg.read(f"{folder}/{split}.csv" if folder else f"empatheticdialogues:{split}")
    pairs = {(pair["conversation_id"], str(pair["turn"])): pair for pair in table.to_pylist()}
    with (HERE / "everyday.csv").open(newline="") as file:
        rows = [
            (pairs[row["conversation_id"], row["turn"]], row) for row in csv.DictReader(file) if row["split"] == split
        ]
    return [
        Labelled(pair["context"][-1]["content"], pair["reply"], tuple(int(row[name]) for name in EMPATHY))
        for pair, row in rows
    ]


def fit(start: Location, pairs: list[Labelled], config: Tagger, priors_from: list[Labelled]) -> Classifier:
    objective = TaggerObjective(start, config, log_priors(priors_from, Network.load(start).config["levels"]))
    batches = batches_of(pairs, objective.classifier.network(quantize=False), config, seed=0)
    schedule = Schedule(len(batches), len(batches), len(batches))
    Loop(objective, torch.device("cpu"), "auto").run(schedule, batches.__getitem__, [], lambda step, due: None)
    return objective.classifier


def bundle(network: Network, folder: Location) -> None:
    """As `with_bundled_embeddings` reads it."""
    layers = {name: value for name, value in network.weights.items() if not name.startswith("bert.embeddings.")}
    (folder / "layers.safetensors").write_bytes(safetensors.numpy.save(layers))
    (folder / "network.json").write_json(network.config)


def trained(start: Location, labelled: list[Labelled], others: list[Labelled]) -> TaggerModel:
    torch.set_num_threads(1)
    rehearsed = [others[n] for n in np.random.default_rng(0).permutation(len(others))[:REHEARSED]]
    network = fit(start, labelled + rehearsed, Tagger(), labelled).network()
    return TaggerModel(CARD, NGrams.fit(labelled + others), network)


def judged(baseline: TaggerModel, model: TaggerModel, pairs: list[Labelled]) -> dict[str, np.ndarray]:
    models = {"ngrams": baseline, "fast": model.fast_variant(), "accurate": model}
    return {name: predict_levels(LoadedTagger(one, threads=1), pairs) for name, one in models.items()}


def fold(
    start: Location, seen: list[Labelled], unseen: list[Labelled], others: list[Labelled]
) -> dict[str, np.ndarray]:
    return judged(TaggerModel(CARD, NGrams.fit(seen), None), trained(start, seen, others), unseen)


def final(start: Location, labelled: list[Labelled], others: list[Labelled], out: Location) -> None:
    trained(start, labelled, others).save(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epitome", default=epitome.NAME, help="a copy of its dataset folder (default: download it)")
    parser.add_argument("--dialogues", help="a folder with EmpatheticDialogues' CSV files (default: download them)")
    parser.add_argument("--out", default=BUNDLED / "accurate", help="default: over the bundled one")
    args = parser.parse_args()
    out = Location.of(args.out)
    os.environ.update(WORKER_ENVIRONMENT)
    labelled, _ = read_labels([args.epitome], Options())
    others = everyday("train", args.dialogues) + read_labels([str(HERE / "written.csv")], Options())[0]
    check = everyday("test", args.dialogues)
    folds = list(GroupKFold(5).split(labelled, groups=[pair.message for pair in labelled]))

    with tempfile.TemporaryDirectory() as scratch:
        start = Location.of(scratch)
        Classifier.pretrained(ENCODER, seed=0).network(quantize=False).save(start)
        # This stage sees no EPITOME, so all folds can share it.
        fit(start, others, Tagger(epochs=2, learning_rate=1.5e-4), others).network(quantize=False).save(start)
        jobs = [delayed(fold)(start, *([labelled[n] for n in rows] for rows in split), others) for split in folds]
        _, *results = Parallel(n_jobs=-1)([delayed(final)(start, labelled, others, out), *jobs])

    unseen = [labelled[n] for _, rows in folds for n in rows]
    by_fold = {name: np.vstack([found[name] for found in results]) for name in results[0]}
    for title, pairs, found in (
        ("EPITOME, five folds by post", unseen, by_fold),
        (
            "EmpatheticDialogues test, model-labelled",
            check,
            judged(TaggerModel.find("ngrams"), TaggerModel.load(out), check),
        ),
    ):
        table = [{title: name} | macro_f1(pairs, levels) for name, levels in found.items()]
        print(tabulate(table, "keys", floatfmt=".3f"), end="\n\n")


if __name__ == "__main__":
    main()
