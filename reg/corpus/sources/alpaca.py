"""Alpaca's instruction, input and output, and the history that LLaMA-Factory adds to them."""

from collections.abc import Iterator

from reg.config.reading import folded
from reg.corpus.cells import as_text, is_rejected, nested
from reg.corpus.rows import Fields
from reg.corpus.said import Record, Said, others
from reg.messages import SIDES

NAME = "Alpaca"


def recognises(row: Fields) -> bool:
    names = set(map(folded, row))
    return names >= {"instruction", "output"} and (len(names) == 2 or bool(names & {"input", "history"}))


def records(row: Fields) -> Iterator[Record]:
    known = {name: folded(name) for name in row if folded(name) in ("instruction", "input", "output", "history", "id")}
    cells = {field: row[name] for name, field in known.items()}
    history = nested(cells.get("history")) or ()
    messages = [Said(side, text) for turn in history for side, text in zip(SIDES, turn, strict=True)]
    message = "\n".join(filter(None, (as_text(cells.get(name), name).strip() for name in ("instruction", "input"))))
    messages += [Said("user", message), Said("assistant", cells["output"], is_rejected=is_rejected(row))]
    yield Record("pair", cells.get("id"), messages, others(row, *known), turn=None if history else 0)
