"""A whole transcript in one cell, with a line such as "Customer: Hi" or "(10:00:05) Ann: Hi" for each message."""

import re
from collections.abc import Callable

from reg.config.reading import folded
from reg.corpus.privacy import names_a_note
from reg.corpus.said import EVENTS, PRIVATE, Said

_TIME = r"[\[(]?(?:[\d./-]{6,10}[T, ]{1,2})?\d\d?:\d\d(?::\d\d)?(?: ?[AaPp][Mm]|Z)?[\])]?"
_START = re.compile(
    rf"[ \t]*(?:(?P<before>{_TIME})[ \t-]*)?\**(?P<label>[^\W\d][\w.'’-]{{0,30}}(?: [\w.'’-]{{1,30}}){{0,2}})"
    rf"(?: ?(?P<after>{_TIME})| ?[\[(](?P<name>[^()\[\]\n]{{1,40}})[\])])?\**:\**(?:[ \t]|$)"
)
_EVENT = re.compile(rf"(?:{_TIME} )?\*\*\* .* \*\*\*")
_JOINED = re.compile(rf"\A\s*(?:{_TIME} )?\*\*\* (.{{1,60}}) joined the chat")
"""The first to join a live chat is its visitor, though an agent may speak first."""
_BOUNDARY = re.compile(
    r"(?:Chat|Conversation|Session) (?:started|ended|transcript)\b[^:!?]{0,60}(?::\d\d[^:]{0,12}){0,2}"
)
_HEADING = re.compile(
    r"note|nb|ps|tip|subject|re|order.*|ref.*|e?mail|phone|address|date|total|error|warning|important|(step|option)\d+"
)
"""Words that open a line within a message, and are nobody's name."""


def messages_in(text: str, is_role: Callable[[str], bool]) -> list[Said]:
    """Split a transcript into messages. It gives none unless its first line starts with a speaker."""
    messages: list[tuple[Said, list[str]]] = []
    names_people = False
    visitor = _JOINED.search(text[:1000])
    for line in text.strip().splitlines():
        start = _START.match(line)
        if _EVENT.fullmatch(line.strip()) or _BOUNDARY.fullmatch(line.strip()):
            messages.append((Said("", "", left_out=EVENTS), []))
        elif start and (message := _opened(start, is_role)):
            if all(earlier.left_out for earlier, _ in messages[:8]):
                names_people = not is_role(message.speaker)
            # Among roles, a name may be a third party or part of a text, so the user is asked.
            message.is_person = names_people or "sent_at" in message.fields
            message.is_user = bool(visitor and visitor[1] == message.speaker)
            messages.append((message, [line[start.end() :]]))
        elif messages:
            messages[-1][1].append(line)
        else:
            return []
    for message, lines in messages:
        message.content = "\n".join(lines)
    return [message for message, _ in messages]


def _opened(start: re.Match[str], is_role: Callable[[str], bool]) -> Said | None:
    """Return the message that a line opens, or None if its colon is only part of a text."""
    label, name, time = start["label"], start["name"], start["before"] or start["after"]
    first_word, _, rest = label.partition(" ")
    if not is_role(label) and is_role(first_word) and (rest.istitle() or rest.isdecimal()):  # as in "Agent Bob"
        label, name = first_word, rest
    is_name = all(word[0].isupper() or word.isdecimal() for word in label.split()) and not _HEADING.fullmatch(
        folded(label)
    )
    if not (is_role(label) or is_name or start["before"]):
        return None
    author = name or (None if is_role(label) else label)
    if name and names_a_note(name):
        return Said(label, "", left_out=PRIVATE)
    return Said(label, "", ({"author": author} if author else {}) | ({"sent_at": time.strip("[]()")} if time else {}))
