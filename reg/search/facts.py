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
_CURRENCIES = {
    "pounds": r"(?:£|GBP ?){0}|{0} ?(?:pounds?|quid|GBP)\b",
    "pence": r"{0} ?(?:pence|p)\b(?!\.m)",
    "dollars": r"(?:\$|USD ?){0}|{0} ?(?:dollars?|USD)\b",
    "euros": r"(?:€|EUR ?){0}|{0} ?(?:euros?\b|EUR\b|€)",
    "cents": r"{0} ?(?:cents?\b|¢)",
}
_AMOUNTS = {
    currency: re.compile(forms.format(rf"(?<![\d.,])(?<!ty[ -])(?:{_NUMBER.pattern})"), re.IGNORECASE)
    for currency, forms in _CURRENCIES.items()
}


class Facts:
    def __init__(self, texts: Iterable[str]) -> None:
        known = "\n".join(texts)
        self._numbers = _numbers(known)
        hours = (int(hour) for hour in re.findall(r"\b(1[3-9]|2[0-3]):\d\d", known))
        self._numbers |= {"0", *(str(hour - 12) for hour in hours)}
        self._amounts = _amounts(known)
        self._words = {word.removesuffix("s") for word in re.findall(r"[a-z]+", known.lower())}

    def unsupported(self, reply: str) -> set[str]:
        names = {name for name in _NAME.findall(reply) if name.lower().removesuffix("s") not in self._words}
        return names | (_numbers(_LIST_MARK.sub("", reply)) - self._numbers) | self.misquoted(reply)

    def misquoted(self, reply: str) -> set[str]:
        """Return the amounts that the texts have only in another currency or coin, such as £41 for 41p."""
        known = {number for number, _ in self._amounts}
        return {number for number, _ in _amounts(reply) - self._amounts if number in known}


def has_amount(text: str) -> bool:
    return bool(_amounts(text))


def _amounts(text: str) -> set[tuple[str, str]]:
    found = ((amount, currency) for currency, pattern in _AMOUNTS.items() for amount in pattern.findall(text))
    return {(number, currency) for amount, currency in found for number in _numbers(amount)}


def _numbers(text: str) -> set[str]:
    """Return the numbers in one spelling, so that 1,200.50 is 1200.5, 09 is 9, and three is 3."""
    spellings = (_NUMBER_WORDS.get(number.lower(), number).replace(",", "") for number in _NUMBER.findall(text))
    return {(n.rstrip("0").rstrip(".") if "." in n else n).lstrip("0") or "0" for n in spellings}
