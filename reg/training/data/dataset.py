"""The pairs that a run trains on. They stay in storage; only the validation pairs are loaded on the driver."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import pyarrow as pa

from reg.config.reading import Options, names_in
from reg.config.training import OWN_INDEX, Data
from reg.corpus.inputs import Source, find_files, total_bytes
from reg.corpus.pairs import PAIR
from reg.corpus.staging import reader_for, stage
from reg.corpus.tally import Tally
from reg.errors import InputError
from reg.retrieval.removed import filtered_columns
from reg.run.layout import EXEMPLARS
from reg.run.run import Run
from reg.runtime.executor import Executor
from reg.runtime.local import LocalExecutor
from reg.runtime.parts import Part, store_part
from reg.runtime.storage import Location
from reg.training.data.selection import FileGroup, PairKey, Selection, lowest_draws, pair_keys

_BYTES_PER_PAIR = 280


@dataclass(frozen=True)
class Dataset:
    """The stored training and validation pairs, and where they came from."""

    train: list[Part]
    valid: Part
    taggers: set[str | None]
    """The taggers that produced the pairs' existing tags. None stands for untagged pairs."""
    fingerprint: str
    terms: dict[str, str]
    summary: str
    removed: dict[str, list[str]]
    """The removed conversations. The new run's manifest inherits them, so that they stay out of that run too."""

    @property
    def pairs(self) -> int:
        return sum(part.pairs for part in self.train)

    @classmethod
    def read(
        cls, config: Data, seed: int, work: Location, executor: Executor | None = None, tuned: Run | None = None
    ) -> Self:
        """Read the inputs, and select and store the training and validation pairs.

        When tuning, conversations removed from the run `tuned` stay out, and `data.train` can name its exemplars.
        """
        earlier = [Run.open(run).manifest for run in config.exclude] + ([tuned.manifest] if tuned else [])
        make_group = partial(FileGroup, config, seed, earlier, work)
        removed_by = (name for manifest in earlier for columns in filtered_columns(manifest) for name in columns)
        reading = config.model_copy(update={"keep": names_in([*removed_by, *config.keep])})
        inputs = {"data.train": config.train} | ({"data.valid": config.valid} if config.valid else {})
        corpora = {
            key: _Corpus(names, reading, make_group, work / key, executor, tuned) for key, names in inputs.items()
        }
        if not all(corpus.pairs for corpus in corpora.values()):
            raise InputError("data.exclude: leaves data.train or data.valid with no pair; give other conversations")

        source = corpora["data.train"]
        valid_count = config.valid_pairs if config.valid else min(config.valid_pairs, max(source.pairs // 10, 1))
        valid_source = corpora.get("data.valid", source)
        valid_draws = lowest_draws(valid_source.groups, valid_count)
        tables = [part.file.read_table() for chosen in valid_source.choose(valid_draws) for part in chosen.parts]
        valid = pa.concat_tables(tables).slice(0, config.valid_pairs)
        draws = lowest_draws(source.groups, config.max_pairs, 0 if config.valid else valid_draws.stop)
        train = source.choose(draws, frozenset(pair_keys(valid) if config.valid else ()))
        for corpus in corpora.values():
            for group in corpus.groups:
                group.delete_unredacted()
        if len({name for chosen in train for name in chosen.two_ids}) < 2:
            raise InputError(
                f"data.train: too few conversations ({source.tally.line()}); "
                "training needs two, and one more to hold out unless data.valid is set"
            )

        parts = [part for chosen in train for part in chosen.parts]
        shared = len({pair for chosen in train for pair in chosen.also_in_valid})
        digests = " ".join(group.digest for corpus in corpora.values() for group in corpus.groups)
        return cls(
            parts,
            store_part(valid, work),
            {name for chosen in train for name in chosen.taggers},
            hashlib.sha256(digests.encode()).hexdigest(),
            {name: terms for corpus in corpora.values() for name, terms in corpus.terms.items()},
            _summary(corpora, sum(part.pairs for part in parts), len(valid), shared),
            {
                key: sorted({name for manifest in earlier for name in getattr(manifest, key)})
                for key in ("removed", "removed_digests")
            },
        )


def input_bytes(config: Data, tuned: Run | None = None) -> int:
    """Return the size of the training input, which decides where the job runs."""
    names = [name for name in config.train if not (tuned and name == OWN_INDEX)]
    size = total_bytes(find_files(names, Counter())) if names else 0
    if tuned and OWN_INDEX in config.train:
        size += sum(len(file.read_table(columns=["turn"])) for file in tuned.exemplar_files) * _BYTES_PER_PAIR
    return size


class _Corpus:
    """The inputs of `data.train` or `data.valid`, read and stored in groups of files."""

    def __init__(
        self,
        names: Sequence[str],
        config: Data,
        make_group: partial[FileGroup],
        work: Location,
        executor: Executor | None,
        tuned: Run | None,
    ) -> None:
        inputs = [
            source
            for name in names
            for source in (_export_exemplars(tuned, work) if tuned and name == OWN_INDEX else [name])
        ]
        found = Tally()
        files = find_files(inputs, found.passed_over)
        self._executor = reader_for(files, executor or LocalExecutor())
        options = Options.parse(None, None) if list(names) == [OWN_INDEX] else config.options
        staged = stage(files, options, work, make_group, self._executor)
        self.groups = staged.results
        self.tally = found + staged.tally
        self.terms = staged.terms
        if list(names) == [OWN_INDEX]:
            self.terms = {}  # the run's manifest already lists these terms
        self.pairs = sum(group.pairs for group in self.groups)

    def choose(self, draws: range, valid: frozenset[PairKey] = frozenset()) -> list[Selection]:
        return self._executor.map([partial(group.choose, draws, valid) for group in self.groups])


def _export_exemplars(run: Run, work: Location) -> list[Source]:
    """Write the run's exemplars to `work` as a corpus of plain pairs, and return its files."""
    files = []
    for shard in run.shards:
        if pairs := (shard / EXEMPLARS).read_table(columns=PAIR.names):
            file = work / f"{shard.name}.parquet"
            file.write_table(pairs.sort_by([("conversation_id", "ascending"), ("turn", "ascending")]))
            files.append(Source(file, OWN_INDEX, file.path))
    return files


def _summary(corpora: dict[str, _Corpus], train: int, valid: int, shared: int) -> str:
    usable = sum(corpus.pairs for corpus in corpora.values())
    notes = [f"{key}: {corpus.tally.line()}" for key, corpus in corpora.items()]
    notes.append(
        f"Using {train:,} pairs to train and {valid:,} to validate; "
        f"{usable - train - valid:,} are beyond data.max_pairs or data.valid_pairs"
    )
    if excluded := sum(corpus.tally.pairs for corpus in corpora.values()) - usable:
        notes.append(f"Leaving out {excluded:,} pairs of conversations that were removed from data.exclude")
    if shared:
        notes.append(
            f"{shared:,} of the validation pairs are in data.train too, so validation will look better than it is"
        )
    return "\n".join(notes)
