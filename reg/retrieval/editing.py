"""`reg index`: adds and removes conversations. New shards are written, then one write of the manifest adopts them."""

import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reg.config.reading import Options, folded, names_in
from reg.config.training import READY
from reg.corpus.kept import each_value
from reg.corpus.outline import RESERVED_COLUMNS
from reg.corpus.pairs import PAIR
from reg.corpus.reader import Inputs, open_corpus
from reg.errors import InputError
from reg.retrieval import vectors
from reg.retrieval.adding import BATCH_SIZE, by_topic, prepare_exemplars, worth_adding
from reg.retrieval.filters import Where, check_columns, matching_rows
from reg.retrieval.index import Shard, kept_among, kept_columns, shard_of
from reg.retrieval.removed import (
    Exchanges,
    aliases,
    conversation_digests,
    copies_among,
    digest,
    exchanges_by_conversation,
    filter_marks,
    meeting,
    removed_among,
)
from reg.run.layout import shard_folder
from reg.run.run import Run
from reg.runtime.lease import Lease, leased
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.safety.pseudonyms import PREFIX, shown_id, stored_id, with_stored_ids
from reg.safety.redaction import redact_pairs

_LOCK_TIMEOUT_SECONDS = 60


def add(
    run: Run, inputs: Inputs, options: Options, keep: Sequence[str] = (), even_poor: bool = False
) -> dict[str, int]:
    """Add conversations, and return their counts and the index's new version.

    The columns that the index keeps already are kept for these too, so that whoever is deleted is deleted whole.
    """
    kept = names_in([*keep, *kept_columns(run)])
    with open_corpus(inputs, replace(options, keep=tuple(kept))) as corpus:
        columns = [name for name in corpus.schema.names if name in (*RESERVED_COLUMNS, *kept)]
        corpus.may_be_empty = True
        batches = [batch.select(columns) for batch in corpus.batches(BATCH_SIZE)]
    say(f"Read {corpus.tally.line()}")
    if not batches:
        return {"added": 0, "replaced": 0, "left out": 0, "poor pairs": 0, "version": run.manifest.index_version}
    pairs = pa.concat_tables(batches)
    may_continue = options.same_id != "apart" and any(o.parser.has_partial_rows for o in corpus.scanner.origins)
    for name in kept:
        if pairs[name].null_count == len(pairs) and folded(name) in map(folded, names_in(keep)):
            raise InputError(f"--keep {name}: the input has no such column, or no value in it")
        if lacking := pairs[name].null_count:
            say(f"{lacking:,} pairs have no {name}, so no filter on it will find them")
    stored_pairs = with_stored_ids(redact_pairs(pairs)) if run.config.data.redact else pairs
    exemplars, keys, taggers = prepare_exemplars(run, stored_pairs, kept)
    is_good = worth_adding(stored_pairs, None if even_poor else run.config.data.min_empathy)

    with _editing_index(run) as edit:
        removed = removed_among(pairs, edit.run.manifest, corpus.terms)
        given_ids, stored_ids = (table["conversation_id"].to_pylist() for table in (pairs, exemplars))
        rows = [row for row, name in enumerate(given_ids) if name not in removed and is_good[row]]
        shard_numbers = np.array([shard_of(stored_ids[row], len(run.shards)) for row in rows])
        # An older run stores ids as they were given, even personal ones, so both forms are replaced.
        successors = {ids[row]: stored_ids[row] for ids in (given_ids, stored_ids) for row in rows}
        if len(corpus.terms) == 1:  # the file may have been given with others before, and its ids prefixed
            prefixed = {f"{file}:{given_ids[row]}": stored_ids[row] for file in corpus.terms for row in rows}
            successors |= prefixed | {stored_id(name): successor for name, successor in prefixed.items()}
        outdated = set(successors)
        _refuse_to_lose(edit.run, exemplars, successors, may_continue)
        replaced = 0
        held = {name for file in edit.run.exemplar_files for name in _ids_in(file) if name in outdated}
        for number in sorted({*shard_numbers.tolist(), *(shard_of(name, len(run.shards)) for name in held)}):
            new_rows = np.array(rows)[shard_numbers == number]
            dropped = edit.rewrite(number, outdated, exemplars.take(new_rows), keys[new_rows])
            replaced += len(dropped["conversation_id"].unique())
        if rows:
            edit.manifest.terms |= corpus.terms
            edit.manifest.taggers = sorted({*edit.manifest.taggers, *taggers})
            if run.manifest.data_fingerprint == READY:
                edit.set_retriever(**by_topic())
    count = len({given_ids[row] for row in rows})
    return {
        "added": max(count - replaced, 0),
        "replaced": replaced,
        "left out": corpus.tally.conversations - count,
        "poor pairs": int((~is_good).sum()),
        "version": edit.manifest.index_version,
    }


def _refuse_to_lose(run: Run, exemplars: pa.Table, successors: Mapping[str, str], may_continue: bool) -> None:
    """Refuse to replace a conversation by another tenant's of the same id, or by the part of it after midnight."""
    new = _outlines(exemplars)
    for file in run.exemplar_files:
        held = file.read_table(columns=[*PAIR.names, *kept_among(file.read_schema().names)])
        held = held.filter(pc.is_in(held["conversation_id"], pa.array(list(successors), pa.string())))
        for name, (owner, texts) in _outlines(held).items():
            new_owner, new_texts = new[successors[name]]
            for column, value in owner.items():
                if not set(each_value(value)) <= set(each_value(new_owner.get(column))):
                    raise InputError(
                        f"conversation {name} is in the index with another {column}; give each conversation its "
                        f"{column} and its own id, such as {column}-id"
                    )
            if may_continue and texts.isdisjoint(new_texts):
                raise InputError(
                    f"conversation {name} is in the index with other messages; if these continue it, give the "
                    "earlier file too, and if they replace it, add --same-id apart"
                )


def _outlines(exemplars: pa.Table) -> dict[str, tuple[dict[str, str | None], set[str]]]:
    """Return each conversation's kept values, and the texts of its replies and of the messages that they answer."""
    kept = kept_among(exemplars.column_names)
    outlines: dict[str, tuple[dict[str, str | None], set[str]]] = {}
    for row in exemplars.select([*PAIR.names, *kept]).to_pylist():
        _, texts = outlines.setdefault(row["conversation_id"], ({name: row[name] for name in kept}, set()))
        texts.update((row["reply"], row["context"][-1]["content"]))
    return outlines


def _ids_in(file: Location) -> list[str]:
    return list(file.read_table(columns=["conversation_id"])[0].unique().to_pylist())


class Removal(NamedTuple):
    """The result of removing conversations from the index."""

    matches: dict[str, set[str]]
    """For each id that was asked for, the stored ids of the conversations that it matches."""
    copies: set[str]
    """Conversations under other ids that were also removed, because they held the same text."""
    version: int


def remove(run: Run, names: Collection[str], where: Where = ()) -> Removal:
    """Remove the conversations that have these ids and meet a filter, and their copies, and keep them out."""
    if not (names or where):
        raise InputError("no conversation to remove; give ids, or a filter such as --where user_id=u10")
    with _editing_index(run) as edit:
        run = edit.run
        manifest = edit.manifest
        exchanges = dict[str, Exchanges]()
        by_alias = defaultdict(set)
        check_columns(where, kept_columns(run))
        marks = filter_marks(where) if where else set()
        filtered = set[str]()
        for file in run.exemplar_files:
            kept = kept_among(file.read_schema().names)
            pairs = file.read_table(columns=[*PAIR.names, *kept])
            exchanges |= exchanges_by_conversation(pairs)
            for owner in pairs.select(["conversation_id", *kept]).to_pylist():
                if (name := owner.pop("conversation_id")) in exchanges:
                    exchanges[name].owner = owner
            filtered |= meeting(pairs, marks, sorted(column for column, _ in where)) if where else set()
            for stored in pairs["conversation_id"].unique().to_pylist():
                shown = {shown_id(run, stored)} if any(name.startswith(PREFIX) for name in names) else set()
                for alias in aliases(stored, manifest.terms) | shown:
                    by_alias[alias].add(stored)
        matches = {name: by_alias[name] | by_alias[stored_id(name)] for name in names}
        if where:
            matches = {name: found & filtered for name, found in matches.items()} or {name: {name} for name in filtered}
        asked_for = set[str]().union(*matches.values())
        removed_exchanges = [exchanges.pop(name) for name in asked_for if name in exchanges]
        copies = copies_among(removed_exchanges, exchanges)
        removed_exchanges += map(exchanges.pop, copies)

        # Skip exchanges that remaining conversations also contain, or their digests would block those too.
        digests = {key for conversation in removed_exchanges for key in conversation.distinctive}
        digests.difference_update(*(conversation.distinctive for conversation in exchanges.values()))
        for number in sorted({shard_of(name, len(run.shards)) for name in asked_for | copies}):
            digests |= conversation_digests(edit.rewrite(number, asked_for | copies))
        # The id or the filter may also be that of a held-out conversation, which retraining must not bring back.
        digests.update(digest(stored_id(name)) for name in names if not where or matches[name])
        digests.update(() if names else marks)
        manifest.removed = sorted({*manifest.removed, *map(stored_id, asked_for | copies)})
        manifest.removed_digests = sorted(digests.union(manifest.removed_digests))
        if asked_for:
            _drop_sample_replies(run)
    return Removal(matches, copies, manifest.index_version)


def conversations_in(run: Run, where: Where) -> Counter[str]:
    """Return the number of exemplars of each conversation that meets a filter."""
    check_columns(where, kept_columns(run))
    found = Counter[str]()
    for file in run.exemplar_files:
        table = file.read_table(columns=["conversation_id", *kept_among(file.read_schema().names)])
        found.update(table["conversation_id"].take(matching_rows(table, where)).to_pylist())
    return found


def split(run: Run, count: int) -> int:
    """Divide the index into `count` shards, holding one old and one new one at a time. Return its new version."""
    with _editing_index(run) as edit:
        old = edit.run.shards
        edit.set_shard_count(count)
        for number in range(count):
            tables, keys = [], []
            for shard in (Shard.load(folder, whole=True) for folder in old):
                rows = np.flatnonzero([shard_of(name, count) == number for name in shard.conversations])
                tables.append(shard.exemplars.take(rows))
                keys.append(shard.keys.reconstruct_batch(rows))
            table = pa.concat_tables(tables, promote_options="default")
            edit.write(number, Shard.build(table, np.vstack(keys), run.config.retriever))
    return edit.manifest.index_version


def _drop_sample_replies(run: Run) -> None:
    """Delete the report's sample replies, because they name their exemplars and may repeat their words."""
    if run.layout.report.exists():
        page = run.layout.report.read_bytes()
        run.layout.report.write_bytes(re.sub(rb"(?s)<h2>Sample replies</h2>.*?</div>", b"", page, count=1))


class _IndexEdit:
    """An uncommitted edit: new shards are written beside the old ones, and listed in a copy of the manifest."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.manifest = run.manifest.model_copy(deep=True)
        self._folder = run.layout.index / f"{run.manifest.index_version + 1}-{uuid.uuid4().hex[:8]}"

    def rewrite(
        self, number: int, drop: set[str], exemplars: pa.Table | None = None, keys: np.ndarray | None = None
    ) -> pa.Table:
        """Rewrite a shard without the conversations in `drop` and with any new exemplars. Return the dropped rows."""
        shard = Shard.load(self.run.shards[number], whole=True)
        dropped = np.array([name in drop for name in shard.conversations], dtype=bool)
        table = shard.exemplars.filter(~dropped)
        matrix = vectors.all_of(shard.keys)[~dropped]
        if keys is not None:
            table = pa.concat_tables([table, exemplars], promote_options="default")
            matrix = np.vstack([matrix, keys])
        self.write(number, Shard(table, vectors.build(matrix, self.run.config.retriever, shard.keys)))
        return shard.exemplars.filter(dropped)

    def set_shard_count(self, count: int) -> None:
        """Forget the old shards. Each of the new ones must then be written."""
        manifest = self.manifest
        old_prefixes = tuple(f"{name}/" for name in manifest.shards)
        manifest.files = {name: size for name, size in manifest.files.items() if not name.startswith(old_prefixes)}
        manifest.shards = [""] * count
        self.set_retriever(shards=count)

    def set_retriever(self, **settings: float) -> None:
        config = self.manifest.config
        self.manifest.config = config.model_copy(update={"retriever": config.retriever.model_copy(update=settings)})

    def write(self, number: int, shard: Shard) -> None:
        shard.save(folder := shard_folder(self._folder, number))
        manifest = self.manifest
        old_prefix = f"{self.manifest.shards[number]}/"
        manifest.files = {name: size for name, size in manifest.files.items() if not name.startswith(old_prefix)}
        manifest.files |= self.run.layout.sizes(folder)
        manifest.shards[number] = self.run.layout.name_of(folder)
        manifest.index_version = self.run.manifest.index_version + 1


@contextmanager
def _editing_index(run: Run) -> Iterator[_IndexEdit]:
    """Lock the run and yield an edit. Commit its manifest on success, and always delete stale files."""
    with leased(run.folder, _LOCK_TIMEOUT_SECONDS) as lease:
        try:
            edit = _IndexEdit(Run.open(run.folder))
            yield edit
            if edit.manifest != edit.run.manifest:
                lease.check()
                Run(run.folder, edit.manifest).write_manifest()
        finally:
            _delete_stale_files(run, lease)


def _delete_stale_files(run: Run, lease: Lease) -> None:
    """Delete all text that the manifest does not list: the old shards, and whatever a killed command left."""
    lease.check()
    current = Run.open(run.folder).shards
    for version in run.layout.index.children():
        shards = version.children(hidden=True)
        stale = [shard for shard in shards if shard not in current]
        for folder in [version] if stale == shards else stale:
            folder.delete()
    run.layout.report.delete_partial_writes()
    if run.layout.job.exists():
        run.layout.work.delete()
