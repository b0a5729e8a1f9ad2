"""Guesses the columns and roles of a file from its values, to suggest a command. Nothing is read by a guess."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from statistics import fmean

from reg.config.reading import USUAL_ROLES, Options, folded
from reg.corpus.formats.containers import opened
from reg.corpus.inputs import Source
from reg.corpus.reader import open_corpus
from reg.corpus.rows import Fields
from reg.corpus.scanning import ReadingError
from reg.errors import InputError

_ROWS = 500
_MAX_ROLES = 12


def working_options(source: Source, options: Options) -> Options | None:
    """Return other options with which the start of the file gives pairs, if any can be found."""
    with suppress(InputError):
        with opened(source, options.columns, Counter()) as tables:
            rows = [row for _, row in islice(tables[0].rows, _ROWS) if isinstance(row, dict)]
        for columns in (options.columns, *_column_guesses(rows)):
            if (found := _with_roles(source, replace(options, columns=columns))) and found != options:
                return found
    return None


def _with_roles(source: Source, options: Options) -> Options | None:
    """Add a side for each role that reading stumbles on: the first is the user's, unless a usual one is."""
    for _ in range(_MAX_ROLES):
        try:
            with open_corpus([source], options, rows=_ROWS) as corpus:
                return options if list(corpus.batches(_ROWS)) else None
        except ReadingError as error:
            if not error.role:
                return None
            options = replace(options, roles={**options.roles, error.role[0]: error.role[1]})
        except InputError:
            return None
    return None


def _column_guesses(rows: list[Fields]) -> Iterator[dict[str, str]]:
    """Yield readings as messages and as pairs. Texts are long, speakers few, and an id repeats on the next row."""
    cells = {name: [str(row.get(name) or "") for row in rows] for name in (rows[0] if rows else ())}
    texts = sorted(cells, key=lambda name: -fmean(cell.count(" ") + len(cell) / 50 for cell in cells[name]))
    if len(texts) < 2:
        return

    def changes(name: str) -> float:
        return fmean([before != after for before, after in pairwise(cells[name])] or [1])

    def usual_share(name: str) -> float:
        return fmean(folded(cell) in USUAL_ROLES for cell in cells[name])

    few = [name for name in texts[1:] if 1 < len(set(cells[name])) <= min(_MAX_ROLES, max(len(rows) - 1, 2))]
    for speaker in sorted(few, key=lambda name: -usual_share(name) - changes(name))[:2]:
        if changes(speaker) >= 0.4 and max(map(len, cells[speaker])) <= 30:
            ids = [name for name in texts[1:] if name != speaker and changes(name) <= 0.6 and all(cells[name])]
            conversation = max(ids, key=lambda name: len(set(cells[name])), default="")
            yield {"conversation": conversation, "speaker": speaker, "text": texts[0]}
    yield dict(zip(("context", "reply"), (name for name in cells if name in texts[:2]), strict=True))
    yield {"messages": texts[0]}
