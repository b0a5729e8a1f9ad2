"""The corpus reader. It first spools every row of every input, then streams the pairs out in the input's order."""

import os
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from reg.config.reading import Assignments, Options
from reg.corpus.inputs import Source, find_files, in_memory, prefixes
from reg.corpus.items import TRANSCRIPT, derived_id
from reg.corpus.outline import Outline
from reg.corpus.pairing import Pairing
from reg.corpus.pairs import Pair
from reg.corpus.rows import BadRow
from reg.corpus.scanning import HAS_REJECTED_ROW, Origin, ReadingError, Reject, Scanner
from reg.corpus.sources import zendesk
from reg.corpus.spool import Spool
from reg.errors import InputError
from reg.messages import Dialogue
from reg.runtime.storage import PathLike

_BATCH_CHARACTERS = 2**24
_AGENTS_TICKETS = 5
"""Whoever writes in this many tickets, and in three times as many as another writer, is an agent."""

Inputs = Sequence[PathLike | Source]


class Corpus:
    """Turns scanned files into pairs: call `settle`, then `batches`."""

    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.tally = scanner.tally
        self.outline = scanner.outline
        self.terms = scanner.terms
        self.on_unanswered: Callable[[str, Dialogue], object] | None = None
        """During `batches`, gets the id and the messages of each conversation in which the user spoke last."""
        self.author_columns: Collection[str] = ()
        """Columns that tell one author from another, besides those with a usual name. Set them before `batches`."""
        self.may_be_empty = False
        """Whether a file in which nobody has replied is no error."""

    @property
    def layouts(self) -> dict[str, str]:
        """Maps the description of each layout to the first file that had it."""
        layouts: dict[str, str] = {}
        for origin in self.scanner.origins:
            if description := origin.parser.description:
                layouts.setdefault(f"the shape of {description}" if origin.parser.adapter else description, origin.name)
        return layouts

    def settle(self, whole: Outline, is_elsewhere: Callable[[str], bool] = lambda name: False) -> None:
        """Fix the output schema.

        If these files are only part of the input, `whole` is the outline of all of it, and `is_elsewhere` says whether
        the other files use a conversation id.
        """
        self.schema = whole.schema(self.scanner.options)
        self.outline = whole
        self._is_elsewhere = is_elsewhere

    def batches(self, size: int) -> Iterator[pa.Table]:
        """Yield the pairs in batches of about `size`. Call this only once.

        A batch extends to the end of a conversation, unless its text grows too large. The tally is complete after the
        last batch.
        """
        rows = list[Pair]()
        characters = 0
        for pair, length in self._pairs():
            is_full = len(rows) >= size or characters > _BATCH_CHARACTERS
            if is_full and (
                pair["conversation_id"] != rows[-1]["conversation_id"] or characters > 2 * _BATCH_CHARACTERS
            ):
                yield pa.Table.from_pylist(rows, self.schema)
                rows = []
                characters = 0
            rows.append(pair)
            characters += length
        self._check_each_file_gave_pairs()
        if rows:
            yield pa.Table.from_pylist(rows, self.schema)

    def _pairs(self) -> Iterator[tuple[Pair, int]]:
        """Yield each pair with the length of its text."""
        scanner, spool = self.scanner, self.scanner.spool
        prefix_by_path = prefixes(list(self.outline.scopes))
        prefix_of = [prefix_by_path[scope] for scope in scanner.scopes]
        pairing = Pairing(self.outline.carried, self.author_columns, self.tally, scanner.options.keep)
        for group in spool.groups():
            number, _, starts_conversation, first = group[0]
            origin = scanner.origins[number]
            try:
                if (
                    self.tally.rejected
                    and first.shape == "message"
                    and spool.has(first.name, origin.scope, HAS_REJECTED_ROW)
                ):
                    raise BadRow("another of its rows is rejected, and without it replies would meet the wrong message")
                pairs, dialogue = pairing([row[-1] for row in group], origin.parser.maker.order, partial(_user, origin))
            except BadRow as problem:
                for number, row, _, item in group:
                    messages = [{"role": message.side, "content": message.text} for message in item.messages]
                    scanner.reject(scanner.origins[number], row, f"conversation {item.name}: {problem}", messages)
                continue
            name = first.name
            id_is_shared = len(prefix_by_path) > 1 and (spool.is_shared(name, origin.scope) or self._is_elsewhere(name))
            if name.startswith(TRANSCRIPT):
                last_reply = max((n for n, message in enumerate(dialogue) if message["role"] == "assistant"), default=0)
                name = derived_id(dialogue[: last_reply + 1] if pairs else dialogue)
                id_is_shared = len(prefix_by_path) > 1
            name = f"{prefix_of[origin.scope]}:{name}" if id_is_shared else name
            if self.on_unanswered and dialogue and dialogue[-1]["role"] == "user":
                self.on_unanswered(name, dialogue)
            for pair, length in pairs:
                pair["conversation_id"] = name
                yield pair, length
            for number in {row[0] for row in group}:
                scanner.origins[number].pairs += len(pairs)
            self.tally.pairs += len(pairs)
            self.tally.conversations += bool(pairs and starts_conversation)
            self.tally.renamed += bool(pairs and starts_conversation and id_is_shared)

    def _check_each_file_gave_pairs(self) -> None:
        for origin in self.scanner.origins:
            if origin.pairs:
                continue
            has_replies = origin.has_replies and not (origin.source.found and origin.parser.adapter)
            is_quiet = self.may_be_empty and not (has_replies or origin.problem)
            is_one_of_many = origin.source.found or origin.problem or origin.name != origin.source.name
            if is_quiet or (self.tally.pairs and is_one_of_many):
                self.tally.passed_over["files or sheets that gave no pair"] += 1
                continue
            if origin.problem:
                message = f"no row gave a pair. The first bad one: {origin.problem}"
            elif not origin.parser.description:
                raise InputError(f"{origin.name}: the file is empty or has a header alone, so it gives no pairs")
            else:
                message = (
                    f"{origin.name}: no pairs, read as {origin.parser.description}; a pair needs a message from the "
                    "user and a reply after it, so check --columns and --roles"
                )
            raise ReadingError(message, origin.source, self.scanner.options)


def _user(origin: Origin, people: list[str]) -> str:
    """Return which of a conversation's people is its user: the first to write, unless that is plainly an agent."""
    first, *others = [person for person in people if person not in origin.parser.maker.staff] or [""]
    tickets = origin.conversations_of
    if origin.parser.adapter is zendesk and others and tickets[first] >= max(_AGENTS_TICKETS, 3 * tickets[others[0]]):
        return others[0]
    return first


@contextmanager
def scanned(
    inputs: Inputs, options: Options, reject: Reject | None = None, rows: int | None = None
) -> Iterator[Corpus]:
    """Yield a corpus that has been scanned but not yet settled. With `rows`, only that many of each file are read."""
    try:
        with closing(Spool()) as spool:
            scanner = Scanner(spool, options, reject)
            scanner.scan(find_files(inputs, scanner.tally.passed_over), rows)
            yield Corpus(scanner)
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot hold the input in the temporary folder ({error}); set TMPDIR to one with room") from None


@contextmanager
def open_corpus(
    inputs: Inputs, options: Options, reject: Reject | None = None, rows: int | None = None
) -> Iterator[Corpus]:
    """Yield a corpus whose batches are ready to read."""
    with scanned(inputs, options, reject, rows) as corpus:
        corpus.settle(corpus.outline)
        yield corpus


def read_whole(inputs: Inputs, options: Options) -> tuple[pa.Table, Corpus]:
    """Return all the pairs in one table, and the corpus that they came from."""
    with open_corpus(inputs, options) as corpus:
        return pa.concat_tables(corpus.batches(4096)), corpus


def read(
    source: Any, *, columns: Assignments = None, roles: Assignments = None, same_id: str | None = None
) -> pa.Table:
    """Return the context and reply pairs of a corpus.

    `source` is a file, folder, glob, URI or corpus name, or a list of them; or a pandas or Polars frame, an Arrow
    table, a Hugging Face dataset or a list of rows. `columns` says which column holds what, as in {"text": "body"}, and
    `roles` which side a role is, as in {"bot": "skip"}. Usual names need neither. `same_id` is "join" or "apart", for
    files that share an id and do not tell whether it is one conversation.
    """
    paths = source if isinstance(source, list | tuple) else [source]
    is_paths = all(isinstance(path, str | os.PathLike) for path in paths)
    return read_whole(paths if is_paths else [in_memory(source)], Options.parse(columns, roles, same_id))[0]
