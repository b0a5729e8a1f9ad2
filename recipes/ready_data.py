"""Reads the model-written conversations in `ready/`, whose format `README.md` describes."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from reg.attributes.levels import EMPATHY, LEVELS
from reg.attributes.sentiment import sentiment_level, sentiment_score
from reg.corpus.pairs import Pair

FOLDER = Path(__file__).with_name("ready")
_LINE = re.compile(r"([UCSX]|A [012]{3}): (.+)")


@dataclass
class Conversation:
    subject: str
    """The name of its file."""
    pairs: list[Pair] = field(default_factory=list)
    """The replies, each with its context and levels."""


def read_conversations(folder: str) -> list[Conversation]:
    blocks = (
        (file.stem, number, block)
        for file in sorted((FOLDER / folder).glob("*.txt"))
        for number, block in enumerate(re.split(r"^# ", file.read_text(), flags=re.MULTILINE)[1:])
    )
    return [_conversation(*block) for block in blocks]


def _conversation(subject: str, number: int, block: str) -> Conversation:
    emotion, *lines = filter(None, map(str.strip, block.splitlines()))
    conversation = Conversation(subject)
    messages: list[dict[str, str]] = []
    for line in lines:
        if not (match := _LINE.fullmatch(line)):
            raise ValueError(f"{subject}, conversation {number}: cannot read {line!r}")
        kind, text = match.groups()
        if kind.startswith("A"):
            levels = {name: LEVELS[int(digit)] for name, digit in zip(EMPATHY, kind[2:], strict=True)}
            identity = {"conversation_id": f"{subject}-{number}", "turn": len(messages) + 1}
            levels["sentiment"] = sentiment_level(sentiment_score(text))
            texts = {"context": list(messages), "reply": text, "emotion": emotion}
            conversation.pairs.append(identity | texts | levels)
        if kind not in ("S", "X"):
            messages.append({"role": "user" if kind == "U" else "assistant", "content": text})
    return conversation
