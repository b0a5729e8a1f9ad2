"""Labelled pairs, for training and checking a tagger."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from sklearn.metrics import f1_score

from reg.attributes.levels import EMPATHY, LEVELS, UNSET, Labelled
from reg.config.reading import Options, folded
from reg.corpus.inputs import Source, find_files
from reg.corpus.outline import RESERVED_COLUMNS
from reg.corpus.reader import read_whole
from reg.corpus.sources import epitome
from reg.errors import InputError
from reg.runtime.progress import printable, say
from reg.safety.redaction import redact_pairs

_CODES = {name: code for code, level in enumerate(LEVELS) for name in (level, str(code), f"{code}.0")}
_CODES |= {"medium": 1, "": UNSET, "nan": UNSET}


def read_labels(inputs: Sequence[str], options: Options, redact: bool = False) -> tuple[list[Labelled], list[str]]:
    """Return the labelled pairs and their terms of use.

    A pair that several files label, as in EPITOME, is returned once with all its labels.
    """
    pairs: dict[tuple[str, str, int], Labelled] = {}
    terms: dict[str, None] = {}
    for source in find_files(inputs, Counter()):
        table, corpus = read_whole([source], options)
        table = redact_pairs(table) if redact else table
        terms |= dict.fromkeys(corpus.terms.values())
        copies: Counter[tuple[str, str]] = Counter()
        for identity, pair in _labelled_pairs(table, source):
            copies[identity] += 1
            key = (*identity, copies[identity])
            pairs[key] = _merge_labels(pairs.get(key, pair), pair)
    return list(pairs.values()), list(terms)


def macro_f1(pairs: Sequence[Labelled], guesses: np.ndarray) -> dict[str, float]:
    """Return the macro F1 of `guesses` [pairs, 3] for each attribute that has labels."""
    truth = np.array([pair.levels for pair in pairs])
    return {
        name: float(f1_score(labels[labels != UNSET], predicted[labels != UNSET], average="macro"))
        for name, labels, predicted in zip(EMPATHY, truth.T, guesses.T, strict=True)
        if (labels != UNSET).any()
    }


def _labelled_pairs(table: pa.Table, source: Source) -> Iterator[tuple[tuple[str, str], Labelled]]:
    """Yield each labelled pair of a file, after a key that identifies the pair across files."""
    names = {folded(name): name for name in table.column_names}
    # The reader adds the prefix input_ to a user's column that has the same name as a tag.
    columns = {
        name: names.get(folded(f"input_{name}")) or names.get(folded(name)) or names.get(folded(stem))
        for stem, name in epitome.ATTRIBUTES.items()
    }
    # An EPITOME file labels a single attribute: the file's name says which, and the labels are in "level".
    file_attribute = next(
        (name for stem, name in epitome.ATTRIBUTES.items() if stem in source.file.name and "level" in names), None
    )
    if file_attribute:
        columns[file_attribute] = names["level"]
    if not any(columns.values()):
        raise InputError(f"{source.name}: no labels; add a column named {', or '.join(EMPATHY)}, with low, mid or high")

    used = {*columns.values(), *RESERVED_COLUMNS, "rationales"}
    for name in (name for name in table.column_names if name not in used and not name.endswith("_score")):
        values = {str(value).strip().lower() for value in table[name].drop_null().to_pylist()}
        if len(values - {""}) > 1 and values <= _CODES.keys():
            say(f"{source.name}: ignoring the labels in {printable(name)}; a tagger learns only {', '.join(EMPATHY)}")

    for row in table.to_pylist():
        levels = []
        for name, column in columns.items():
            value = "" if column is None or row[column] is None else str(row[column]).strip().lower()
            if value not in _CODES:
                raise InputError(
                    f"{source.name}, conversation {row['conversation_id']}, turn {row['turn']}: {name} is "
                    f"{value[:20]!r}; use low, mid or high, 0, 1 or 2, or leave it empty"
                )
            levels.append(_CODES[value])
        rationales = None
        if file_attribute:
            spans = [span.strip() for span in (row.get("rationales") or "").split("|") if span.strip()]
            rationales = tuple(tuple(spans) if name == file_attribute else () for name in EMPATHY)
        pair = Labelled(row["context"][-1]["content"], row["reply"], tuple(levels), rationales)
        # EPITOME's files spell some texts differently, so its ids decide which rows are the same pair.
        yield (str(row.get("sp_id") or pair.message), str(row.get("rp_id") or pair.reply)), pair


def _merge_labels(first: Labelled, second: Labelled) -> Labelled:
    levels = tuple(a if b == UNSET else b for a, b in zip(first.levels, second.levels, strict=True))
    if not (first.rationales and second.rationales):
        return replace(first, levels=levels)
    rationales = tuple(a or b for a, b in zip(first.rationales, second.rationales, strict=True))
    return replace(first, levels=levels, rationales=rationales)
