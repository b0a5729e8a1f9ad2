"""Tells a conversation that goes on in the next file from another one that merely has the same id."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from reg.corpus.items import Item
from reg.corpus.order import PLACEHOLDER_DATE

_SAME_SITTING = timedelta(hours=6)
_EPOCH_SECONDS = 10**9
"""A larger number is a time since 1970, in seconds or thousandths, and not a turn's number."""


def continues(first: Sequence[Item], second: Sequence[Item], ids_recur: bool) -> bool | None:
    """Return whether two files' items of one id are one conversation, or None if the files do not tell.

    `ids_recur` says that the files have most of their ids in common, as when each numbers its conversations from 1.
    """
    parts = [[message for item in items for message in item.messages] for items in (first, second)]
    if not all(parts):
        return True
    with suppress(TypeError, ValueError, OverflowError, OSError):  # unless they have no order, or two kinds of it
        spans = [sorted((_moment(message.position), n) for n, message in enumerate(part)) for part in parts]
        if spans[1][0][0] < spans[0][0][0]:
            spans, parts = spans[::-1], parts[::-1]
        gap = spans[1][0][0] - spans[0][-1][0]
        if isinstance(gap, timedelta) and timedelta(0) <= gap <= _SAME_SITTING:
            return True
        if not isinstance(gap, timedelta) or gap < timedelta(0):
            return bool(not isinstance(gap, timedelta) and gap > 0)
        opens_alike = parts[0][spans[0][0][1]].side == parts[1][spans[1][0][1]].side
        return False if ids_recur else None if opens_alike else True
    is_unanswered = parts[0][-1].side == "user" and not ids_recur
    return False if parts[0][0].side == parts[1][0].side and not is_unanswered else None


def _moment(position: Any) -> Any:
    key = position[0]
    if isinstance(key, datetime) and key.date() == PLACEHOLDER_DATE.date():
        raise ValueError
    if isinstance(key, int | float) and key > _EPOCH_SECONDS:
        return PLACEHOLDER_DATE + timedelta(seconds=key / 1000 if key > 100 * _EPOCH_SECONDS else key)
    return key
