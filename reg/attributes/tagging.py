"""Tagging a corpus on Ray Data."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from reg.attributes.levels import ATTRIBUTES
from reg.attributes.tagger import Tagger
from reg.cluster import Cluster, Crew, connect
from reg.corpus import tagged
from reg.corpus.reader import read_corpus
from reg.errors import InputError
from reg.parts import part, run_pass, write_parts
from reg.progress import say
from reg.storage import Location


def without_tags(pairs: pa.Table) -> pa.Table:
    return pairs.select([name for name in pairs.column_names if name not in tagged.TAGS.names])


def with_tags(pairs: pa.Table, tagger: Tagger) -> pa.Table:
    """Tag the pairs that have no tags yet."""
    rows = pairs.to_pylist()
    bare = [row for row in rows if not row.get("tagger")]
    for row, tags in zip(
        bare, tagger.tag([r["context"][-1]["content"] for r in bare], [r["reply"] for r in bare]), strict=True
    ):
        row.update(tags, tagger=tagger._name, reg_format=tagged.FORMAT)
    return pa.Table.from_pylist(rows, pa.schema([*without_tags(pairs).schema, *tagged.TAGS]))


class TagParts:
    def __init__(self, source: Location, target: Location) -> None:
        self._source, self._target, self._tagger = source, target, Tagger()

    def __call__(self, number: int) -> None:
        part(self._target, number).write_table(with_tags(part(self._source, number).read_table(), self._tagger))


def tag_parts(source: Location, target: Location, sizes: Sequence[int], cluster: Cluster) -> None:
    outputs = [part(target, number) for number in range(len(sizes))]
    run_pass("Tagging", partial(TagParts, source, target), outputs, sizes, Crew(max(sum(cluster.cores), 1), threads=1))


def tag_files(inputs: Sequence[str], out: str, overwrite: bool, address: str | None) -> dict[str, Counter[str]]:
    """`reg tag`: write the tagged pairs to `out`, and count each attribute's levels."""
    target = Location.of(out)
    one_file = target.name.lower().endswith(tagged.SUFFIXES)
    if target in map(Location.of, inputs):
        raise InputError(f"{out}: is an input; choose another --out")
    _check_output(target, one_file, overwrite)
    corpus = read_corpus(inputs)
    say(f"Read {corpus.summary()}")

    # Named after its content, so that a repeated command resumes and another input never meets stale parts.
    job = hashlib.sha256(f"{corpus.fingerprint()} {Tagger()._name}".encode()).hexdigest()[:16]
    scratch = target.parent / f".{target.name}.work"
    source, done = scratch / job / "pairs", scratch / job / "tagged"
    sizes = write_parts(without_tags(corpus.pairs), source)
    with connect(address) as cluster:
        tag_parts(source, done, sizes, cluster)

    files = [part(done, number) for number in range(len(sizes))]
    counts: dict[str, Counter[str]] = {name: Counter() for name in ATTRIBUTES}
    for file in files:
        for name, levels in file.read_table(columns=list(ATTRIBUTES)).to_pydict().items():
            counts[name].update(levels)
    if one_file:
        tagged.write((file.read_table() for file in files), files[0].read_table().schema, target)
    else:
        if target.exists():
            (scratch / "replaced").delete()
            target.move_to(scratch / "replaced")
        done.move_to(target)
    scratch.delete()
    return counts


def _check_output(target: Location, one_file: bool, overwrite: bool) -> None:
    if not one_file and target.name.lower().endswith((".json", ".tsv", ".txt", ".xlsx", ".gz")):
        raise InputError(
            f"{target}: cannot write this format; give a folder, or a file ending in {', '.join(tagged.SUFFIXES)}"
        )
    if not one_file and not target.can_be_renamed():
        raise InputError(f"{target}: a folder here cannot appear all at once; give a file, or a new local folder")
    if not target.exists():
        return
    if target.is_folder() == one_file:
        raise InputError(f"{target}: exists, and is not a {'file' if one_file else 'folder'}; choose another --out")
    if not one_file:
        held = target.children(hidden=True)
        if not held:
            return
        if held != [part(target, number) for number in range(len(held))]:
            raise InputError(f"{target}: holds files that `reg tag` did not write; choose another --out")
    if not overwrite:
        raise InputError(f"{target}: exists; add --overwrite to replace it, or choose another --out")
