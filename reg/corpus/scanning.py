"""The reader's first pass, which parses every row of every input into the spool."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from reg.config.reading import Options
from reg.corpus.continuing import continues
from reg.corpus.formats.containers import opened
from reg.corpus.inputs import Source, terms_of
from reg.corpus.items import PERSON, TRANSCRIPT, Item
from reg.corpus.kept import kept_value
from reg.corpus.outline import Outline
from reg.corpus.parsing import RowParser, UnknownLayout
from reg.corpus.rows import Ambiguous, BadRow, Broken, Fields, Table
from reg.corpus.sources import WITH_GLOBAL_IDS
from reg.corpus.spool import Spool
from reg.corpus.tally import Tally
from reg.errors import InputError

MAX_ROWS = 50_000
"""The most rows in one conversation, before consecutive messages from one speaker are merged."""
HAS_REJECTED_ROW = -1
"""Stored in the spool instead of a turn number, to mark a conversation that has a rejected row."""
_RECURRING_IDS = 3

Reject = Callable[[dict[str, Any]], object]


class ReadingError(InputError):
    """A file cannot be read with these options. Other columns or roles might do."""

    def __init__(
        self,
        message: str,
        source: Source | None = None,
        options: Options | None = None,
        role: tuple[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.source = source
        self.options = options
        self.role = role


@dataclass
class Origin:
    """One input table (a file or a sheet), and what reading it has found."""

    source: Source
    name: str
    format: str
    unit: str
    parser: RowParser
    scope: int = -1
    pairs: int = 0
    has_replies: bool = False
    problem: str = ""
    """The error message of the first rejected row."""
    conversations_of: Counter[str] = field(default_factory=Counter)
    """In how many conversations each named person writes."""


class Scanner:
    """A bad row is passed to `reject` if there is one, and otherwise raises `InputError`."""

    def __init__(self, spool: Spool, options: Options, reject: Reject | None) -> None:
        self.spool = spool
        self.options = options
        self.tally = Tally()
        self.outline = Outline()
        self.origins: list[Origin] = []
        self.scopes: dict[str, int] = {}
        """A number for each path within which an id means one conversation."""
        self.terms: dict[str, str] = {}
        """Credit and terms of use, by file name."""
        self._reject = reject
        self._position = 0
        self._run = ("", -1, 0, 0)

    def scan(self, files: Sequence[Source], rows: int | None = None) -> None:
        """Read the files into the spool, or only the first `rows` of each, and fill in the outline."""
        for source in files:
            with opened(source, self.options.columns, self.tally.passed_over) as tables:
                for table in tables:
                    sheet = f":{table.sheet}" if len(tables) > 1 else ""
                    parser = RowParser(self.options, self.tally.passed_over, table.is_delimited)
                    self.origins.append(Origin(source, source.name + sheet, table.format, table.unit, parser))
                    self._scan_table(table, self.origins[-1], sheet, rows)
        if self.options.same_id != "apart" and len(self.scopes) > 1:
            self._join_continued()
        self.outline.scopes.update(self.scopes)
        self.outline.used_columns.update(column for origin in self.origins for column in origin.parser.shapes.used)
        self.outline.has_rows = any(origin.parser.description for origin in self.origins)

    def ids(self) -> Iterator[tuple[str, str]]:
        """Yield each conversation id, and what it has in common with its rows in other files, if it can have any."""
        scopes = list(self.scopes)
        may_span = {o.scope for o in self.origins if o.parser.has_partial_rows and self.options.same_id != "apart"}
        return ((name, "" if scope in may_span else scopes[scope]) for name, scope in self.spool.names())

    def reject(
        self, origin: Origin, number: int, reason: str, content: Any, role: tuple[str, str] | None = None
    ) -> None:
        """Pass a bad row to the `reject` callback, or raise `InputError` if there is none."""
        problem = f"{origin.name}, {origin.unit} {number}: {reason}"
        if not self._reject:
            raise ReadingError(problem, origin.source, self.options, role) from None
        if isinstance(content, str):
            content = content.rstrip("\r\n").encode(errors="backslashreplace").decode()
        elif isinstance(content, list):
            content = [c.encode(errors="backslashreplace").decode() if isinstance(c, str) else c for c in content]
        self._reject({"file": origin.name, "row": number, "reason": reason, "content": content})
        self.tally.rejected += 1
        origin.problem = origin.problem or problem

    def _scan_table(self, table: Table, origin: Origin, sheet: str, rows: int | None) -> None:
        parser = origin.parser
        suspects = _Suspects()
        for number, row in islice(table.rows, rows):
            self.tally.rows += 1
            try:
                if isinstance(row, Broken):
                    raise BadRow(row.reason)
                items = parser.items(origin.source.partitions | row if origin.source.partitions else row)
                if origin.scope < 0 and items:
                    origin.scope = self._scope(origin, sheet)
                for item in items:
                    self._store(item, origin, number, table)
                    suspects.note_good_row(item.name, self._run[-1], self._position)
            except Ambiguous as problem:
                message = f"{origin.name}, {origin.unit} {number}: {problem}"
                raise ReadingError(message, origin.source, self.options, problem.role) from None
            except BadRow as problem:
                # With a header, a failure to find the first layout is an error in the whole file.
                if isinstance(problem, UnknownLayout) and table.has_header and not parser.description:
                    raise ReadingError(f"{origin.name}: {problem}", origin.source, self.options) from None
                self.reject(origin, number, str(problem), row.content if isinstance(row, Broken) else row, problem.role)
                suspects.note_bad_row(row.guesses if isinstance(row, Broken) else [row])
        if parser.has_partial_rows:
            for name in suspects.conversations(parser, lambda name: self.spool.has(name, origin.scope, 0)):
                self.spool.count(name, origin.scope, HAS_REJECTED_ROW, 0)
        order = self.options.columns.get("order")
        if (layout := parser.shapes.first) and order and layout.shape == "message" and "order" not in layout.columns:
            raise InputError(f"{origin.name}: has no column {order} to order its messages by; read it separately")
        if parser.description:
            self.terms[origin.source.file.name] = terms_of(origin.source, parser.description)

    def _scope(self, origin: Origin, sheet: str) -> int:
        path = origin.source.scope + sheet
        if origin.parser.adapter in WITH_GLOBAL_IDS and self.options.same_id != "apart":
            path = origin.source.file.parent.path
        return self.scopes.setdefault(path, len(self.scopes))

    def _store(self, item: Item, origin: Origin, number: int, table: Table) -> None:
        """Add an item to the spool, and record its columns in the outline."""
        carried = self.outline.carried
        carried.note(item.fields, table.types, of_message=item.shape == "message")
        for message in item.messages:
            if message.side == "user":
                continue
            origin.has_replies = True
            if message.side == PERSON:
                is_new = self.spool.is_new_writer(item.name, origin.scope, message.speaker)
                origin.conversations_of[message.speaker] += is_new
            if message.fields:
                for name in [name for name in message.fields if name in item.fields]:
                    message.fields[f"message_{name}"] = message.fields.pop(name)
                carried.note(message.fields, {}, of_message=not item.is_verbatim)

        scope = origin.scope
        self._position += 1
        position = self._position
        if item.name == TRANSCRIPT:
            item.name += f" {len(self.origins)}"
        if item.shape == "conversation":
            self._make_unique(item, scope, number, lambda first: f"id {item.name!r} is on {table.unit} {first} too")
            starts_conversation = True
        else:
            if item.turn:
                column = "utterance_idx" if origin.parser.adapter else "turn"
                self._make_unique(item, scope, position, lambda _: f"{item.name} has {column} {item.turn} twice")
            count, first = self._count(item, scope, position)
            starts_conversation = count == 1
            if item.shape == "pair":
                item.turn = item.turn or 2 * count
            elif count > MAX_ROWS:
                raise Ambiguous(
                    f"one conversation passes the limit of {MAX_ROWS:,} rows; check --columns conversation=…"
                )
            else:
                position = first
        self.outline.has_emotion |= bool(item.emotion)
        self.outline.has_tags |= bool(item.tags)
        self.spool.add(position, len(self.origins) - 1, number, starts_conversation, item)

    def _count(self, item: Item, scope: int, position: int) -> tuple[int, int]:
        """Return how many rows the item's conversation has with this one, and the position of its first.

        A conversation's messages mostly follow each other, and the spool counts such a run once.
        """
        name, known_scope, count, first = self._run
        if (name, known_scope) == (item.name, scope) and item.shape == "message":
            self._run = (name, scope, count + 1, first)
            return count + 1, first
        count, first = self.spool.count(item.name, scope, 0, position)
        self._run = (item.name, scope, count, first)
        return count, first

    def _make_unique(self, item: Item, scope: int, row: int, describe_clash: Callable[[int], str]) -> None:
        """Add a number to an item's id if it is repeated, or raise `BadRow` if the id must be unique."""
        while (seen := self.spool.count(item.name, scope, item.turn, row))[0] > 1:
            if item.must_be_unique:
                raise BadRow(f"{describe_clash(seen[1])}; remove one of the two, or give each its own id")
            item.name += f"-{seen[0]}"

    def _join_continued(self) -> None:
        """Make one conversation of the rows that several files have under one id, where they continue each other."""
        origin_of = {origin.scope: origin for origin in self.origins if origin.parser.has_partial_rows}
        ids, shared_ids = self.spool.id_counts()
        for name, parts in self.spool.shared_names():
            parts = [(scope, position) for scope, position in parts if scope in origin_of]
            for scope, position in parts[1:]:
                earlier_scope, earlier_position = parts[0]
                earlier, later = (self.spool.items_at(name, place) for place in (earlier_position, position))
                if not (earlier and later):
                    continue
                ids_recur = shared_ids[scope] >= max(ids[scope] / 2, _RECURRING_IDS)
                owners = ({kept_value(column, earlier), kept_value(column, later)} for column in self.options.keep)
                may_join = all(len(values - {None}) < 2 for values in owners)
                verdict = may_join and (self.options.same_id == "join" or continues(earlier, later, ids_recur))
                if verdict is None:
                    raise InputError(
                        f"{origin_of[earlier_scope].name} and {origin_of[scope].name} both have the id {name[:80]!r}; "
                        "add --same-id join if that is one conversation, or --same-id apart if ids are reused"
                    )
                if verdict:
                    self.spool.join(name, scope, position, earlier_scope, earlier_position)
                else:
                    parts[0] = (scope, position)


class _Suspects:
    """Works out which conversations the bad rows of a table belong to."""

    def __init__(self) -> None:
        self._bad_rows: list[tuple[Sequence[Fields], list[str], int]] = []
        self._waiting: list[list[str]] = []
        self._previous = ""
        self._position = 0
        self._spans: dict[str, tuple[int, int]] = {}
        """The first and the last position of each conversation that has rows on both sides of a bad one."""

    def note_good_row(self, name: str, first_position: int, position: int) -> None:
        self._previous = name
        self._position = position
        if self._bad_rows and first_position <= self._bad_rows[-1][-1]:
            self._spans[name] = first_position, position
        while self._waiting:
            self._waiting.pop().append(name)

    def note_bad_row(self, guesses: Sequence[Fields]) -> None:
        """`guesses` are the ways in which its fields may be read. Long texts are no ids, and are not kept."""
        short = [{name: value for name, value in row.items() if not _is_long(value)} for row in guesses]
        self._waiting.append([self._previous])
        self._bad_rows.append((short, self._waiting[-1], self._position))

    def conversations(self, parser: RowParser, is_known: Callable[[str], bool]) -> Iterator[str]:
        """Yield each bad row's conversation or, if its id cannot be read, those beside it and around it."""
        unplaced = []
        for guesses, neighbours, position in self._bad_rows:
            names = [name for row in guesses for name in parser.conversations_of(row)]
            is_whole = len(guesses) == 1 and names and TRANSCRIPT not in names
            is_placed = is_whole or any(map(is_known, names))
            yield from names if is_placed else neighbours
            unplaced += [position] * (not is_placed)
        for name, (first, last) in self._spans.items():
            if bisect_left(unplaced, first) < bisect_left(unplaced, last):
                yield name


def _is_long(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and len(value) > 200)
