"""Finds the numbers and names in a reply that stand in none of the texts that it was written from."""

import re
from collections.abc import Iterable

_UNITS = "two three four five six seven eight nine ten eleven twelve"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {
    word: str(n * step) for words, step in ((_UNITS, 1), (_TENS, 10)) for n, word in enumerate(words.split(), 2)
}
_NUMBER = re.compile(rf"\d+(?:,\d\d\d)*(?:\.\d+)?|\b(?:{'|'.join(_NUMBER_WORDS)})\b", re.IGNORECASE)
_LIST_MARK = re.compile(r"^\W{0,4}\d\d?[.)](?=\s|$)", re.MULTILINE)
_NAME = re.compile(r"(?<=[a-z,] )(?!I\b|AI\b|OK\b)[A-Z][A-Za-z]+")
"""A capitalised word within a sentence."""


class Facts:
    def __init__(self, texts: Iterable[str]) -> None:
        known = "\n".join(texts)
        self._numbers = _numbers(known)
        hours = (int(hour) for hour in re.findall(r"\b(1[3-9]|2[0-3]):\d\d", known))
        self._numbers |= {"0", *(str(hour - 12) for hour in hours)}
        self._words = {word.removesuffix("s") for word in re.findall(r"[a-z]+", known.lower())}

    def unsupported(self, reply: str) -> set[str]:
        names = {name for name in _NAME.findall(reply) if name.lower().removesuffix("s") not in self._words}
        return names | (_numbers(_LIST_MARK.sub("", reply)) - self._numbers)


def _numbers(text: str) -> set[str]:
    """Return the numbers in one spelling, so that 1,200.50 is 1200.5, 09 is 9, and three is 3."""
    spellings = (_NUMBER_WORDS.get(number.lower(), number).replace(",", "") for number in _NUMBER.findall(text))
    return {(n.rstrip("0").rstrip(".") if "." in n else n).lstrip("0") or "0" for n in spellings}
