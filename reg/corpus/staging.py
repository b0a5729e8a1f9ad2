"""Reads a corpus on many workers, with the same result as a single reader.

Files are read in groups. If there are several groups, each is surveyed first, because a column's type and whether an id
clashes depend on all the files. Groups are merged where a conversation's rows may span them.
The groups depend on the files alone, so a job can resume on another cluster.
"""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from shutil import copyfileobj
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from reg.config.reading import Options
from reg.corpus import tagged
from reg.corpus.inputs import Source
from reg.corpus.outline import Outline
from reg.corpus.reader import Corpus, scanned
from reg.corpus.tally import Tally
from reg.runtime.executor import Executor
from reg.runtime.local import LocalExecutor
from reg.runtime.parts import part
from reg.runtime.progress import say
from reg.runtime.storage import Location

GROUP_BYTES = 2**25
MAX_GROUPS = 64

T = TypeVar("T")


@dataclass(frozen=True)
class Staged(Generic[T]):
    """The outcome of reading one or more groups of files."""

    results: list[T]
    """The value that `keep` returned for each group."""
    schema: pa.Schema
    tally: Tally
    terms: dict[str, str]
    layouts: dict[str, str]
    rejects: list[Location]


def reader_for(files: Sequence[Source], executor: Executor) -> Executor:
    """Return the executor that should read the files.

    The driver reads them itself if the nodes cannot see them, or if they are too small to be worth starting Ray for.
    """
    if not executor.is_cluster and len(grouped(files)) == 1:
        return LocalExecutor()
    if executor.can_reach([source.file for source in files]):
        return executor
    say("The nodes cannot see the input, so it is read here; give a URI to have them read it")
    return LocalExecutor()


def grouped(files: Sequence[Source]) -> list[list[Source]]:
    """Split the files into consecutive groups by size."""
    sizes = [source.file.size() or 0 for source in files]
    target_bytes = max(GROUP_BYTES, sum(sizes) / MAX_GROUPS)
    remaining_bytes = sum(sizes)
    groups = [list[Source]()]
    group_bytes = 0
    for source, size in zip(files, sizes, strict=True):
        if min(group_bytes, remaining_bytes) >= target_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(source)
        group_bytes += size
        remaining_bytes -= size
    return groups


def _merged(groups: list[list[Source]], last_partners: list[int]) -> list[list[Source]]:
    """Merge each group with all up to the last one that may hold rows of its conversations."""
    merged: list[list[Source]] = []
    open_until = -1
    for number, (group, partner) in enumerate(zip(groups, last_partners, strict=True)):
        if number > open_until:
            merged.append([])
        merged[-1] += group
        open_until = max(open_until, partner)
    return merged


def stage(
    files: Sequence[Source],
    options: Options,
    work: Location,
    keep: Callable[[Corpus], T],
    executor: Executor,
    skip_bad_rows: bool = False,
) -> Staged[T]:
    """Read the files in groups and pass each group's corpus to `keep`, which must consume all of its batches."""
    groups = grouped(files)
    while True:
        full_outline = None
        readers = [
            _Reader(group, number, len(groups), options, work, skip_bad_rows) for number, group in enumerate(groups)
        ]
        if len(groups) > 1:
            say(f"Reading {len(files):,} files in {len(groups)} groups")
            full_outline, *later_outlines = executor.map([reader.survey for reader in readers])
            for outline in later_outlines:
                full_outline.merge(outline)
        partners = executor.map([reader.last_partner for reader in readers]) if len(groups) > 1 else [0]
        if (merged := _merged(groups, partners)) == groups:
            break
        groups = merged
    staged_groups: list[Staged[T]] = executor.map([partial(reader.read, full_outline, keep) for reader in readers])
    layouts: dict[str, str] = {}
    for staged in staged_groups:
        layouts |= staged.layouts | layouts  # keeps the first file that had each layout
    return replace(
        staged_groups[0],
        results=[result for staged in staged_groups for result in staged.results],
        tally=sum((staged.tally for staged in staged_groups), Tally()),
        terms={name: terms for staged in staged_groups for name, terms in staged.terms.items()},
        layouts=layouts,
        rejects=[file for staged in staged_groups for file in staged.rejects],
    )


@dataclass(frozen=True)
class _Reader:
    """Reads one group of files on a worker."""

    files: list[Source]
    number: int
    groups: int
    options: Options
    work: Location
    skip_bad_rows: bool

    def survey(self) -> Outline:
        """Scan the group, save the hashes of its ids for the other groups, and return its outline."""
        with scanned(self.files, self.options, (lambda row: None) if self.skip_bad_rows else None) as corpus:
            hashes = np.fromiter(
                ((_hashed(name), _hashed(f"{scope}/{name}")) for name, scope in corpus.scanner.ids()), "2i8"
            )
        part(self.work / "ids", self.number).write_table(pa.table({"id": hashes[:, 0], "scoped": hashes[:, 1]}))
        return corpus.outline

    def last_partner(self) -> int:
        """Return the number of the last group that may hold rows of one of this group's conversations."""
        ids = self._ids(self.number, "scoped")
        later = range(self.number + 1, self.groups)
        return max((n for n in later if np.intersect1d(ids, self._ids(n, "scoped")).size), default=self.number)

    def read(self, full_outline: Outline | None, keep: Callable[[Corpus], T]) -> Staged[T]:
        """Pass the group to `keep` and save its rejected rows. `full_outline` is None if it is the only group."""
        clashes = self._clashes() if full_outline else set()
        rejects = self.work / "rejects" / f"{self.number}.jsonl"
        with tempfile.TemporaryFile() as rejected_rows:
            reject = (lambda row: rejected_rows.write(tagged.json_line(row))) if self.skip_bad_rows else None
            with scanned(self.files, self.options, reject) as corpus:
                corpus.settle(full_outline or corpus.outline, lambda name: bool(clashes) and _hashed(name) in clashes)
                result = keep(corpus)
            if corpus.tally.rejected:
                rejected_rows.seek(0)
                with rejects.create() as stream:
                    copyfileobj(rejected_rows, stream)
        tally = corpus.tally
        reject_files = [rejects] if tally.rejected else []
        return Staged([result], corpus.schema, tally, corpus.terms, corpus.layouts, reject_files)

    def _clashes(self) -> set[int]:
        """Return the id hashes that this group shares with another."""
        group_ids = self._ids(self.number, "id")
        clashes = set[int]()
        for other in set(range(self.groups)) - {self.number}:
            clashes.update(np.intersect1d(group_ids, self._ids(other, "id")).tolist())
        return clashes

    def _ids(self, number: int, kind: str) -> np.ndarray:
        return np.asarray(part(self.work / "ids", number).read_table(columns=[kind])[0])


def _hashed(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)
