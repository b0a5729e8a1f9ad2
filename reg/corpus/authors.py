"""Tells apart the replies of different authors who write one after another."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from reg.config.reading import folded
from reg.corpus.rows import Fields, is_blank

_AUTHOR = re.compile(
    r"(message)?"
    r"((agent|author|sender|from|speaker|user|admin|operator|assignee|staff|employee|rep|advis[eo]r|counsell?or)"
    r"(id|name|email)?|name|(handled|sent|created|written|answered)by)"
)
_TIME = re.compile(r"\d:\d\d")


def author_starts(messages: Sequence[Fields], speakers: Sequence[str], more_columns: Collection[str] = ()) -> list[int]:
    """Return the index of each message whose author differs from the last named one, and 0.

    A message's author is its speaker, and in its columns that have a usual name for one, and in
    `more_columns` unless they hold times.
    """
    starts = [0]
    author: Fields = {}
    for number, fields in enumerate(messages):
        named = {
            column: value.strip() if isinstance(value, str) else value
            for column, value in fields.items()
            if (_names_author(column) or (column in more_columns and not _TIME.search(str(value))))
            and not is_blank(value)
            and value == value
        }
        named[""] = speakers[number]
        if any(author.get(column, value) != value for column, value in named.items()):
            starts.append(number)
            author = {}
        author |= named
    return starts


@lru_cache(maxsize=1024)
def _names_author(column: str) -> bool:
    return bool(_AUTHOR.fullmatch(folded(column)))
