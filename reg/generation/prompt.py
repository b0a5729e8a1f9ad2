"""Prompt building: turn levels, an emotion, exemplars or passages, and a dialogue into tokens.

It is `LEVELS EMOTION <exemplar> message -> reply … <user> message <assistant> message … <user> message </s>` for an
encoder-decoder model. Passages replace the exemplars. `chat_prompt.py` has a chat model's form.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from reg.attributes.levels import ATTRIBUTES, LEVELS
from reg.attributes.sentiment import emoji_in
from reg.config.emotions import DIMENSIONS
from reg.config.training import Prompt
from reg.corpus.pairs import Pair
from reg.messages import SIDES, Dialogue

EMOTION_STEPS = 20
NO_QUERY = "none"
Emotion = Sequence[tuple[float, bool]]
"""Each dimension's value, and whether it was requested."""
PASSAGE_LEAD = "Reply using this:"
_QUERY = f"Write a search query for the fact that the user needs, or {NO_QUERY}."
_REVERSE = "Guess the message that this answers."
_SPEAKER = "You are a person telling a friend what happened to you, and how you feel. Answer in a sentence or two."
_CHARACTERS_PER_TOKEN = 16
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_SPACE_MARKERS = "▁Ġ"
STRAIGHT_QUOTES = str.maketrans("’‘“”", "''\"\"")


def level_token(attribute: str, level: str, requested: bool) -> str:
    """Return the control token for an attribute's level.

    A requested level is an order and a planned level only a guess. If they shared a token, orders would be ignored.
    """
    return f"<{attribute}{'=' if requested else '~'}{level}>"


def emotion_token(dimension: str, value: float, requested: bool) -> str:
    """Return the control token for an emotion dimension, with its value rounded to the nearest step."""
    return f"<{dimension}{'=' if requested else '~'}{round(value * EMOTION_STEPS) / EMOTION_STEPS:.2f}>"


CONTROL_TOKENS = [
    *(level_token(name, level, requested) for requested in (True, False) for name in ATTRIBUTES for level in LEVELS),
    "<exemplar>",
    "<user>",
    "<assistant>",
]


class PromptBuilder(ABC):
    """Builds a generator's source and target tokens, and turns its output back into text."""

    def __init__(self, tokenizer: Any, limits: Prompt, controls: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        self.limits = limits
        self._control_ids = {token: tokenizer.convert_tokens_to_ids(token) for token in controls}
        special = (number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
        self._reserved = {*self._control_ids.values(), *tokenizer.all_special_ids, *special}

    @abstractmethod
    def source(
        self,
        dialogue: Dialogue,
        levels: Iterable[int],
        requested: Iterable[bool],
        exemplars: Sequence[Pair] = (),
        emotion: Emotion = (),
        passages: Sequence[str] = (),
    ) -> list[int]:
        """Build the prompt that asks for a reply to the dialogue."""

    @abstractmethod
    def _with_instruction(self, instruction: str, dialogue: Dialogue) -> list[int]:
        """Build a prompt from an instruction and the end of the dialogue."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]:
        """Tokenise text. The result never contains a control token, even if the text spells one out."""

    @property
    def banned_tokens(self) -> list[int]:
        """The tokens that must not appear in a reply."""
        return sorted(self._reserved - {self.tokenizer.eos_token_id})

    def target(self, reply: str, limit: int | None = None) -> list[int]:
        """Tokenise a reply. A truncated reply gets no end token, so the model does not learn to stop mid-sentence."""
        limit = limit or self.limits.reply_tokens
        return [*self._encode_prefix(reply, limit), self.tokenizer.eos_token_id][:limit]

    def for_query(self, dialogue: Dialogue) -> list[int]:
        """Build the prompt that asks for a search query."""
        return self._with_instruction(_QUERY, dialogue)

    def for_reverse_model(self, reply: str) -> list[int]:
        """Build the prompt that asks for the user's message, given a reply."""
        return self._with_instruction(_REVERSE, [{"role": "user", "content": reply}])

    def for_simulated_user(self, dialogue: Dialogue, reply: str) -> list[int]:
        """Build the prompt for a simulated user, with the roles swapped so that it continues the user's side."""
        opening = ["How are you?"] * (len(dialogue) % 2)
        texts = opening + [message["content"] for message in dialogue] + [reply]
        swapped = [{"role": SIDES[n % 2], "content": text} for n, text in enumerate(texts)]
        return self._with_instruction(_SPEAKER, swapped)

    def messages_that_fit(self, dialogue: Dialogue) -> int:
        """Count the latest messages that a prompt has room for. The earliest of them may be cut."""
        return len(self._history(dialogue))

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def words(self) -> dict[int, str]:
        """Return the text of each token that starts a word (after a space or with a capital): not "ill" in "grill"."""
        pieces = self.tokenizer.get_vocab().items()
        if not any(piece[0] in _SPACE_MARKERS for piece, _ in pieces):  # a vocabulary of whole words
            return {token: piece for piece, token in pieces}
        return {
            token: piece.lstrip(_SPACE_MARKERS)
            for piece, token in pieces
            if piece[0] in _SPACE_MARKERS or piece.istitle()
        }

    def _shown_levels(self, levels: Iterable[int], requested: Iterable[bool]) -> list[tuple[str, int, bool]]:
        """Return (attribute, level, requested) for each attribute, or nothing if prompts leave levels out."""
        return list(zip(ATTRIBUTES, levels, requested, strict=True)) if self.limits.levels else []

    def _history(self, dialogue: Dialogue) -> list[tuple[str, list[int]]]:
        """Return the role and tokens of the latest messages, as many as fit in the context."""
        messages: list[tuple[str, list[int]]] = []
        room = self.limits.context_tokens - 1
        for message in reversed(dialogue):
            if room <= 0:
                break
            tail = message["content"][-room * _CHARACTERS_PER_TOKEN :]
            tokens = self._encode_message(tail)[-room:]
            messages.insert(0, (message["role"], tokens))
            room -= len(tokens) + 1
        return messages

    def _encode_message(self, text: str) -> list[int]:
        return self._encode(text)

    def _encode_prefix(self, text: str, limit: int) -> list[int]:
        return self._encode(text[: limit * _CHARACTERS_PER_TOKEN])[:limit]


class TokenPrompts(PromptBuilder):
    """Prompts for an encoder-decoder model, whose vocabulary has been extended with the control tokens."""

    def __init__(self, tokenizer: Any, limits: Prompt) -> None:
        super().__init__(tokenizer, limits, CONTROL_TOKENS)

    def source(
        self,
        dialogue: Dialogue,
        levels: Iterable[int],
        requested: Iterable[bool],
        exemplars: Sequence[Pair] = (),
        emotion: Emotion = (),
        passages: Sequence[str] = (),
    ) -> list[int]:
        tokens = [
            self._control_ids[level_token(name, LEVELS[level], bool(is_requested))]
            for name, level, is_requested in self._shown_levels(levels, requested)
        ]
        for name, (value, is_requested) in zip(DIMENSIONS, emotion, strict=False):
            tokens.append(self.tokenizer.convert_tokens_to_ids(emotion_token(name, value, is_requested)))
        for exemplar in exemplars:
            tokens.append(self._control_ids["<exemplar>"])
            if limit := self.limits.exemplar_message_tokens:
                tokens += [*self._encode_prefix(exemplar["context"][-1]["content"], limit), *self._encode("->")]
            tokens += self._encode_prefix(exemplar["reply"], self.limits.exemplar_tokens)
        for passage in passages:
            tokens += [*self._encode(PASSAGE_LEAD), *self._encode_prefix(passage, self.limits.passage_tokens)]
        return self._with_history(tokens, dialogue)

    def _with_instruction(self, instruction: str, dialogue: Dialogue) -> list[int]:
        return self._with_history(self._encode(instruction), dialogue)

    def _with_history(self, tokens: list[int], dialogue: Dialogue) -> list[int]:
        for role, message_tokens in self._history(dialogue):
            tokens += [self._control_ids[f"<{role}>"], *message_tokens]
        return [*tokens, self.tokenizer.eos_token_id]

    def _encode(self, text: str) -> list[int]:
        text = _NOT_ASCII.sub(lambda match: self._encodable(match[0]), text.translate(STRAIGHT_QUOTES))
        tokens = self._tokenize(text)
        return [self.tokenizer.unk_token_id if token in self._reserved else token for token in tokens]

    def _encode_message(self, text: str) -> list[int]:
        """Tokenise a message, appending the names of its first two unknown emoji so that their emotion is not lost."""
        names = [name for emoji, name in emoji_in(text).items() if self._encodable(emoji) != emoji]
        return self._encode(" ".join([text, *(f"({name})" for name in names[:2])]))

    def _tokenize(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def _encodable(self, character: str) -> str:
        """Replace a character that the tokenizer lacks, since T5 knows few accents and no emoji.

        A letter loses its accent, and an emoji becomes a space.
        """
        if self.tokenizer.unk_token_id not in self._tokenize(character):
            return character
        if unicodedata.category(character) in ("So", "Sk", "Cf"):
            return " "
        return "".join(part for part in unicodedata.normalize("NFD", character) if unicodedata.category(part) != "Mn")
