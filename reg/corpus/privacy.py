"""Tells a private note from a message that the customer saw, by the fields that help desks mark it with."""

import re
from functools import lru_cache

from reg.config.reading import folded
from reg.corpus.cells import as_key, is_false, is_true
from reg.corpus.rows import Ambiguous, Fields

_PUBLIC_FLAG = re.compile(r"(?:is)?public")
_PRIVATE_FLAG = re.compile(r"(?:is)?(?:private|internal)(?:note|comment)?|isnote")
_KIND = re.compile(r"visibility|(?:part|message|comment)?type")
_NOTE = re.compile(r"(?:private|internal)(?:note|comment)?|note(?:and\w+)?")


@lru_cache(maxsize=256)
def marking_columns(names: tuple[str, ...]) -> dict[str, bool | None]:
    """Return the columns that can mark a note, each with the truth value that does so, or None if it names a kind."""
    patterns = ((_PUBLIC_FLAG, False), (_PRIVATE_FLAG, True), (_KIND, None))
    return {name: mark for name in names for pattern, mark in patterns if pattern.fullmatch(folded(str(name)))}


def names_a_note(text: str) -> bool:
    return bool(_NOTE.fullmatch(folded(text[:40])))


def is_private(row: Fields) -> bool:
    for name, mark in marking_columns(tuple(row)).items():
        text = as_key(row[name]) or ""
        if names_a_note(text) or (mark is not None and (is_true if mark else is_false)(text)):
            return True
        if mark is not None and text and not (is_true(text) or is_false(text) or folded(text[:40]) == "public"):
            raise Ambiguous(f"{name} holds {text[:40]!r}, so notes cannot be told from replies; write true or false")
    return False
