"""Splits a messenger's chat, which can run for years, into conversations."""

from reg.corpus.said import Said

_ENOUGH_MESSAGES = 100


class Sittings:
    """Numbers the conversations of one chat. A long one ends when whoever opened it writes on a new day."""

    def __init__(self) -> None:
        self._number = 1
        self._messages = 0
        self._opener: object = None
        self._day = ""

    def number_of(self, message: Said, day: str) -> int:
        if not message.left_out:
            self._opener = self._opener or message.speaker
            if self._messages >= _ENOUGH_MESSAGES and message.speaker == self._opener and day != self._day:
                self._number += 1
                self._messages = 0
            self._messages += 1
            self._day = day
        return self._number
