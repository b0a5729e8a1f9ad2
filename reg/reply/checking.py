"""What is mended in a written reply before anyone sees it."""

import re
from dataclasses import replace

from reg.attributes.passages import sentence_ends
from reg.generation.draft import Draft
from reg.generation.tasks import Completion
from reg.safety.redaction import redact

_TITLE = r"(?:(?:Mr|Mrs|Ms|Miss|Dr)\.? )?"
_NAME = rf"{_TITLE}\[name\]"
_WITHOUT_NAMES = [
    (re.compile(rf"(?:(?:[Tt]his is|[Mm]y name is|I'm|I am) {_NAME})"), "I'm an AI"),
    (re.compile(rf"{_NAME}['’]s"), "their"),
    # What follows an article was the name of a thing, as in "an Acorn voucher".
    (re.compile(r"\b([Aa])n? \[name\] (?=[aeioAEIO]|u[mpr]|hour)"), r"\1n "),
    (re.compile(r"\b(?:([Aa])n?|([Tt]he|[Oo]ur|[Yy]our)) \[name\] "), r"\1\2 "),
    (
        re.compile(rf"(?i)\b(hi|hello|hey|dear|thanks|thank you|sorry|morning|afternoon|evening|welcome),? {_NAME}"),
        r"\1",
    ),
    (re.compile(rf"(?:,| [-\u2013\u2014]|\n) ?{_NAME}(?=[,.!?]|$)"), ""),
    (re.compile(rf"(?:^|(?<=[.!?] )){_NAME}(?:[,.!:] ?|$)"), ""),
    (re.compile(rf"(?:^|(?<=[.!?] )){_NAME}"), "Someone"),
    (re.compile(_NAME), "them"),
]
_MAY_PRECEDE_NAME = re.compile(
    r"(?:\b(?:[Tt]his(?: is)?|[Mm]y(?: name(?: is)?)?|I(?: am)?|[Aa]n?)|,| [-\u2013\u2014])?"
    r" ?(?:\b(?:Mrs?|Ms|Miss|Dr)\.?)?$"
)


def settled_part(text: str) -> str:
    """The start of an unfinished reply, without the last word and whatever `check_reply` may yet rewrite before it."""
    words = text.rpartition(" ")[0].rstrip()
    return (words[:-20] + _MAY_PRECEDE_NAME.sub("", words[-20:])).rstrip()


def check_reply(text: str, draft: Draft, may_leak: bool) -> str:
    """Take out other people's details, if the writer `may_leak` them, and the gaps that redacted names leave.

    A writer that has seen redacted text writes "Hi [name]", as that text does.
    """
    if may_leak:
        said = [message["content"] for message in draft.dialogue] + [" ".join(filter(None, s)) for s in draft.sources]
        text = redact(text, known=" ".join(said))
    if "[name]" in text and not any("[name]" in message["content"] for message in draft.dialogue):
        for pattern, replacement in _WITHOUT_NAMES:
            text = pattern.sub(replacement, text)
    return text


def whole_sentences(completion: Completion) -> Completion:
    """Drop the unfinished last sentence of a reply that reached the length limit, unless it is the only one."""
    if completion.finish_reason == "length" and (ends := sentence_ends(f"{completion.text} ")):
        return replace(completion, text=completion.text[: ends[-1]])
    return completion
