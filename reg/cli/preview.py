"""`reg preview`: how a corpus will be read. It loads no model, and reads only the start of a few files."""

import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from reg.config.reading import FIELDS, Options
from reg.corpus.guessing import working_options
from reg.corpus.inputs import find_files
from reg.corpus.pairs import PAIR, Pair
from reg.corpus.reader import open_corpus
from reg.corpus.scanning import Origin, ReadingError
from reg.runtime.progress import printable

ROWS = 2000
_FILES = 3
_CONVERSATIONS = 3
_PAIRS = 3


def preview(args: Namespace) -> None:
    options = Options.parse(args.columns, args.roles, args.same_id)
    passed_over = Counter[str]()
    files = find_files(args.inputs, passed_over)
    rejects: list[dict[str, Any]] = []
    with open_corpus(files[:_FILES], options, rejects.append, ROWS) as corpus:
        corpus.may_be_empty = True
        pairs = [pair for batch in corpus.batches(ROWS) for pair in batch.to_pylist()]
    corpus.tally.passed_over += passed_over

    lines = [line for origin in corpus.scanner.origins for line in _reading(origin)]
    if kept := [name for name in corpus.schema.names if name not in PAIR.names]:
        lines.append(f"Columns kept: {', '.join(kept)}")
    for name, conversation in islice(groupby(pairs, itemgetter("conversation_id")), _CONVERSATIONS):
        lines += ["", f"Conversation {name}", *_exchanges(list(conversation))]
    is_whole = corpus.tally.rows < ROWS and len(files) <= _FILES
    extent = (
        "In all" if is_whole else f"In the first {ROWS:,} rows of {min(len(files), _FILES)} of {len(files):,} files"
    )
    lines += ["", f"{extent}: {corpus.tally.line()}"]
    if rejects:
        lines.append(f"{len(rejects):,} rows are bad. Other commands stop at the first, unless given --on-error skip:")
        lines += [f"  {row['file']}, row {row['row']}: {row['reason']}" for row in rejects[:3]]
    lines.append(f"To change this: --columns FIELD=COLUMN ({', '.join(FIELDS)}), --roles NAME=user, assistant or skip")
    print(*(" " * (len(line) - len(line.lstrip())) + printable(line, 500) for line in lines), sep="\n")


def _reading(origin: Origin) -> Iterator[str]:
    yield f"{origin.name}: {origin.format}, read as {origin.parser.description or 'empty'}"
    if sides := origin.parser.maker.sides:
        yield f"  roles: {', '.join(f'{role}={side}' for role, side in sides.items())}"
    if origin.conversations_of:
        people = ", ".join(islice(origin.conversations_of, 8))
        yield f"  people: {people}. Whoever opens a conversation is its user, and the others reply"


def _exchanges(pairs: Sequence[Pair]) -> Iterator[str]:
    for pair in pairs[:_PAIRS]:
        yield f"  user: {printable(pair['context'][-1]['content'], 160)}"
        yield f"  reply: {printable(pair['reply'], 160)}"
    if len(pairs) > _PAIRS:
        yield f"  and {len(pairs) - _PAIRS:,} more replies"


def working_command(words: Sequence[str], error: Exception) -> str | None:
    """Return the command line with columns and roles that read the file, if those can be guessed."""
    if not (isinstance(error, ReadingError) and error.source and error.options):
        return None
    if not (options := working_options(error.source, error.options)):
        return None
    flags = ("--columns", "--roles")
    kept = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if before not in flags and word.partition("=")[0] not in flags
    ]
    for flag, mapping in zip(flags, (options.columns, options.roles), strict=True):
        kept += [flag, ",".join(f"{name}={value}" for name, value in mapping.items())] if mapping else []
    command = shlex.join(["reg", *kept])
    return command if command.isprintable() else None
