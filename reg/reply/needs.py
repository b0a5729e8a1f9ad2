"""Whether a turn calls for empathy. A writer that is told to name a feeling where there is none makes one up."""

from collections.abc import Sequence

from reg.attributes.scorer import LoadedScorer
from reg.attributes.scores import THRESHOLD
from reg.messages import Dialogue
from reg.reply.trimming import recent_texts

_ANY_REPLY = "I see."
"""The scorer needs a reply, although whether a turn calls for empathy does not depend on it."""
_QUESTION_WORDS = 30
"""A longer message with a question mark tells more than it asks."""


def need_empathy(scorer: LoadedScorer, dialogues: Sequence[Dialogue]) -> list[bool]:
    rows = scorer.score(dialogues, [_ANY_REPLY] * len(dialogues))
    return [row["needs_empathy"] >= THRESHOLD for row in rows]


def has_confided(scorer: LoadedScorer, dialogue: Dialogue) -> bool:
    """Return whether any recent message of the user's shows a feeling or a trouble, and is not mainly a question.

    Earlier ones count so that "ok" is still listened to, and so that the start of a chat's prompt seldom changes.
    """
    told = [text for text in recent_texts(dialogue, "user") if "?" not in text or len(text.split()) > _QUESTION_WORDS]
    return bool(told) and any(need_empathy(scorer, [[{"role": "user", "content": text}] for text in told]))
