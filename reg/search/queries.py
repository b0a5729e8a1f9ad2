"""Redacting search queries, which may leave the process, and the messages that they are written from."""

import re

from reg.config.replying import Crisis
from reg.messages import Dialogue
from reg.safety.crisis import is_crisis_reply
from reg.safety.redaction import PLACEHOLDER, redact

MESSAGES = 3
_RECENT_MESSAGES = 5
QUERY_WORDS = 32
_CHARACTERS = 2000


def as_query(text: str) -> str:
    """Redact a text and keep only its words, since SearXNG would treat !bang, :language and <timeout as commands."""
    redacted = PLACEHOLDER.sub(" ", redact(text, keep_public_names=True))
    words = re.findall(r"\w+(?:['’.-]\w+)*", redacted)
    # Redact again: with the punctuation gone, digits can form a number that the first pass did not see.
    redacted = PLACEHOLDER.sub(" ", redact(" ".join(words), keep_public_names=True))
    return " ".join(redacted.split()[-QUERY_WORDS:])[:_CHARACTERS]


def recent_context(dialogue: Dialogue, crisis: Crisis) -> Dialogue:
    """Return the recent messages that a search is for, leaving out everything up to the last crisis reply."""
    recent = dialogue[-_RECENT_MESSAGES:]
    start = max((n + 1 for n, message in enumerate(recent) if is_crisis_reply(crisis, message)), default=0)
    return [message | {"content": message["content"][-2 * _CHARACTERS :]} for message in recent[start:]]


def redacted_context(dialogue: Dialogue) -> Dialogue:
    """Return the messages that a model writes a query from.

    They are redacted here, before it can respell personal data in a form that redaction would miss.
    """
    return [
        message | {"content": redact(message["content"][-2 * _CHARACTERS :], keep_public_names=True)[-_CHARACTERS:]}
        for message in dialogue[-MESSAGES:]
    ]
