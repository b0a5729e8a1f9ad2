"""Rebuilds the bundled tagger from EPITOME (Sharma et al. 2020)."""

import csv
import io
import json
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GroupKFold

from reg.attributes.tagger import FORMAT, vectorizer
from reg.corpus.download import fetch
from reg.errors import InputError
from reg.storage import Location

ORIGIN = (
    "https://raw.githubusercontent.com/behavioral-data/Empathy-Mental-Health/"
    "0e11f98901527550885dbf253bd2af92dbcec43b/dataset"
)
FILES = {
    "emotional_presence": (
        "emotional-reactions-reddit.csv",
        "225b28ffdc257f8a997d557eb937e78b68235e6203c87c7e2203d00fef8545cc",
    ),
    "interpretation": (
        "interpretations-reddit.csv",
        "2cedbe4252c919d22a6f46685afa16d3192a91e3306c2d4a386be12a30ad3f29",
    ),
    "exploration": ("explorations-reddit.csv", "9efa1af8e0537c16894379598f2076cb380ae18aacd9a8d26ebd381f5b7f9645"),
}
TERMS = (
    "Trained on EPITOME (Sharma et al. 2020), Copyright 2019-2020 University of Washington, labelled by the "
    "authors' crowd workers. Non-commercial use only, with credit."
)


@dataclass(frozen=True)
class Label:
    post_id: str
    post: str
    reply: str
    level: int
    rationale: str
    """The words of the reply that earned the level."""


def read_labels(folder: str | None) -> dict[str, list[Label]]:
    """Each attribute's labelled pairs, from a copy of EPITOME's `dataset` folder or else from its publisher."""
    labels = {}
    for attribute, (name, checksum) in FILES.items():
        file = Location.of(folder) / name if folder else Location.of(fetch(f"{ORIGIN}/{name}", checksum)[0])
        if not file.exists():
            raise InputError(f"{file}: no such file; give the folder that holds EPITOME's three Reddit files")
        try:
            labels[attribute] = [
                Label(r["sp_id"], r["seeker_post"], r["response_post"], int(r["level"]), r["rationales"])
                for r in csv.DictReader(io.StringIO(file.read_bytes().decode("utf-8-sig"), newline=""))
            ]
        except (KeyError, TypeError, ValueError, csv.Error):
            labels[attribute] = []
        if {label.level for label in labels[attribute]} != {0, 1, 2}:
            raise InputError(f"{file}: expected EPITOME's columns as published, with levels 0, 1 and 2")
    return labels


def fit(labels: dict[str, list[Label]]) -> tuple[list[str], dict[str, np.ndarray]]:
    """The vocabulary and the weights."""
    pairs = {(label.post, label.reply) for rows in labels.values() for label in rows}
    words = vectorizer(min_df=2).fit(sorted(pairs))
    weights = {"idf": words.idf_}
    for attribute, rows in labels.items():
        # Everyday talk is much shorter than a Reddit comment, so each level also gets short examples:
        # the rationales for mid and high, and first sentences for low.
        examples = [((row.post, row.reply), row.level) for row in rows]
        examples += [((row.post, row.rationale.replace("|", " ")), row.level) for row in rows if row.rationale]
        examples += [((row.post, row.reply.partition(". ")[0]), 0) for row in rows if row.level == 0]
        texts, levels = zip(*examples, strict=True)
        model = LogisticRegression(C=1, class_weight="balanced", max_iter=1000).fit(words.transform(texts), levels)
        weights |= {f"{attribute}.weight": model.coef_.T, f"{attribute}.bias": model.intercept_}
    return list(words.get_feature_names_out()), {k: np.ascontiguousarray(v, np.float32) for k, v in weights.items()}


def cross_validate(labels: dict[str, list[Label]], folds: int = 5) -> dict[str, dict[str, float]]:
    """Macro-F1 on unseen posts, beside that of always answering the most common level."""
    scores = {}
    for attribute, rows in labels.items():
        truth = np.array([row.level for row in rows])
        guesses = np.zeros_like(truth)
        for seen, unseen in GroupKFold(folds).split(truth, groups=[row.post_id for row in rows]):
            vocabulary, weights = fit({attribute: [rows[i] for i in seen]})
            words = vectorizer(vocabulary=vocabulary)
            words.idf_ = weights["idf"]
            matrix = words.transform((rows[i].post, rows[i].reply) for i in unseen)
            guesses[unseen] = (matrix @ weights[f"{attribute}.weight"] + weights[f"{attribute}.bias"]).argmax(1)
        constant = np.full_like(truth, np.bincount(truth).argmax())
        scores[attribute] = {
            "macro-F1": f1_score(truth, guesses, average="macro"),
            "most common level": f1_score(truth, constant, average="macro"),
        }
    return scores


def save(vocabulary: list[str], weights: dict[str, np.ndarray], out: Location) -> None:
    card = {"format": FORMAT, "name": "epitome-ngrams", "terms": TERMS, "vocabulary": vocabulary}
    (out / "weights.safetensors").write_bytes(safetensors.numpy.save(weights))
    (out / "tagger.json").write_bytes(json.dumps(card).encode())


if __name__ == "__main__":
    import argparse

    from tabulate import tabulate

    from reg.attributes.tagger import BUNDLED

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="a copy of EPITOME's dataset folder (default: download it)")
    parser.add_argument("--out", default=BUNDLED, help="where to write the tagger (default: over the bundled one)")
    arguments = parser.parse_args()
    try:
        epitome = read_labels(arguments.folder)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    table = [{"attribute": name} | row for name, row in cross_validate(epitome).items()]
    print(tabulate(table, headers="keys", floatfmt=".2f"))
    save(*fit(epitome), Location.of(arguments.out))
