"""Sorts a conversation's messages by a column of numbers or times."""

import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any

from dateutil import parser, tz

from reg.corpus.rows import BadRow, is_blank

_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d{1,3})?")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d{2}")
PLACEHOLDER_DATE = datetime(1904, 1, 1)
# A zone name such as EDT is ambiguous, but ordering only needs to know that it is an hour ahead of its winter time.
_SUMMER_TIME = re.compile(r"[A-Z]{1,2}DT|BST|[CEW]EST")
_ZONES = ("America/New_York", "Europe/London", "Europe/Paris", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland")
"""Between them, these repeat the same local hours as nearly every zone that turns its clocks back."""
_OR_FILE_ORDER = "or add --columns order= to keep the file's order"

Position = tuple[Any, Any]
"""A sort key parsed month first, and parsed day first. The two differ only for a date such as 01/02/2024."""


class Order:
    """Sorts the messages of one file.

    The values seen so far decide whether dates are day or month first, and how messages with equal times are ordered.
    """

    def __init__(self) -> None:
        self.day_first: set[bool] = set()
        self._previous: tuple[object, Position] | None = None
        self._trend = 0  # negative if the file mostly lists the newest message first

    def position(self, value: Any, column: str, conversation: object) -> Position:
        """Parse a message's value in the order column, and record which way the file runs."""
        if is_blank(value) or value != value:
            raise BadRow(f"{column} is empty, and it orders the messages; fill it in, {_OR_FILE_ORDER}")
        try:
            position = self.parse(value)
        except (ValueError, OverflowError):
            raise BadRow(
                f"{column} is no number or time, and it orders the messages; mend it, {_OR_FILE_ORDER}"
            ) from None
        if self._previous and self._previous[0] == conversation and not _is_repeated(position[0]):
            self._trend += _direction(self._previous[1][0], position[0])
        self._previous = conversation, position
        return position

    def arrange(self, positions: Sequence[Position | None]) -> list[int]:
        """Return the messages' indexes, oldest first. Raise `BadRow` if the order is ambiguous."""
        if not any(positions):
            return list(range(len(positions)))
        readings = self.day_first if len(self.day_first) == 1 else {False, True}
        try:
            first, *others = (self._sorted([position[day_first] for position in positions]) for day_first in readings)  # type: ignore[index]
        except TypeError:
            raise BadRow(
                f"its messages cannot be ordered: give all a number, or all a time of one kind, {_OR_FILE_ORDER}"
            ) from None
        undated_times = [
            key
            for key, _ in filter(None, positions)
            if isinstance(key, datetime) and key.date() == PLACEHOLDER_DATE.date()
        ]
        if undated_times and max(undated_times) - min(undated_times) > timedelta(hours=12):
            raise BadRow(f"its times have no date, and may pass midnight; add the date, {_OR_FILE_ORDER}")
        if others and others != [first]:
            raise BadRow(
                f"its order depends on whether dates are day or month first; write 2024-03-01, {_OR_FILE_ORDER}"
            )
        return first

    def _sorted(self, keys: list[Any]) -> list[int]:
        """Return the indexes that sort `keys`. Ties are reversed if the rows run from newest to oldest."""
        steps = [(before, after) for before, after in pairwise(keys) if not _is_repeated(after)]
        trend = sum(_direction(*step) for step in steps) or self._trend
        indexes = range(len(keys))[:: -1 if trend < 0 else 1]
        if len(steps) < len(keys) - 1:
            backward = [step for step in pairwise(keys[n] for n in indexes) if _direction(*step) < 0]
            if len(backward) == 1 and all(
                map(_is_repeated, backward[0])
            ):  # the clocks went back, and the file is right
                return list(indexes)
        return sorted(indexes, key=keys.__getitem__)

    def parse(self, value: Any) -> Position:
        """Parse a number or a time, and note what it says about day and month. Raise `ValueError` if it is neither."""
        if isinstance(value, time):
            value = datetime.combine(PLACEHOLDER_DATE, value)
        if isinstance(value, int | float | Decimal | date | timedelta):
            return value, value
        text = str(value).strip()
        if _NUMBER.fullmatch(text):
            number = int(text) if text.isdigit() else float(text)
            return number, number
        if match := _DAY_AND_MONTH.match(text):
            first, separator, second = match.groups()
            if separator == "." or max(int(first), int(second)) > 12:
                self.day_first.add(separator == "." or int(first) > 12)
            return _parse_datetime(text, day_first=False), _parse_datetime(text, day_first=True)
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            moment = _parse_datetime(text, day_first=False)
        return moment, moment


def _parse_datetime(text: str, day_first: bool) -> datetime:
    if len(text) > 64 or not re.search(r"\d:\d|\d{4}|\d[./-]\d+[./-]\d", text):
        raise ValueError
    return parser.parse(text, default=PLACEHOLDER_DATE, dayfirst=day_first, tzinfos=_utc_offset)


def _utc_offset(name: str | None, seconds: int | None) -> int | None:
    """Return the stated offset in seconds or, for a bare zone name, an hour in summer time and otherwise 0."""
    return seconds if seconds is not None or not name else 3600 * bool(_SUMMER_TIME.fullmatch(name))


def _is_repeated(key: Any) -> bool:
    """Return whether a local time may have come twice, on a Sunday when clocks were turned back."""
    if not (isinstance(key, datetime) and key.hour < 4 and key.weekday() == 6 and key.tzinfo is None):
        return False
    return any(tz.datetime_ambiguous(key, tz.gettz(zone)) for zone in _ZONES)


def _direction(earlier: Any, later: Any) -> int:
    """Return 1 if the values rise, -1 if they fall, and 0 if they are equal or not comparable."""
    try:
        return int(later > earlier) - int(later < earlier)
    except TypeError:
        return 0
