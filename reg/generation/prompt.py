"""The one prompt builder: levels, exemplars and a dialogue become tokens.

Version 1 is `LEVELS <exemplar> reply … <user> message <assistant> message … <user> message </s>`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from reg import config
from reg.attributes.levels import ATTRIBUTES, LEVELS
from reg.corpus.pairs import Dialogue

VERSION = 1
_CHARACTERS_PER_TOKEN = 16
_STRAIGHT = str.maketrans("’‘“”", "''\"\"")


def level_token(attribute: str, level: str, requested: bool) -> str:
    """A requested level is an order and a planned one a guess. With one token for both, orders would go unheeded."""
    return f"<{attribute}{'=' if requested else '~'}{level}>"


CONTROL_TOKENS = [
    *(level_token(name, level, requested) for requested in (True, False) for name in ATTRIBUTES for level in LEVELS),
    "<exemplar>",
    "<user>",
    "<assistant>",
]


class PromptBuilder:
    def __init__(self, tokenizer: Any, limits: config.Prompt) -> None:
        self.tokenizer, self.limits = tokenizer, limits
        self._id = dict(zip(CONTROL_TOKENS, tokenizer.convert_tokens_to_ids(CONTROL_TOKENS), strict=True))
        special = (number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
        self._reserved = {*self._id.values(), *tokenizer.all_special_ids, *special}

    @property
    def unspeakable(self) -> list[int]:
        """Tokens that no reply may hold."""
        return sorted(self._reserved - {self.tokenizer.eos_token_id})

    def source(
        self, dialogue: Dialogue, levels: Iterable[int], requested: Iterable[bool], exemplars: Sequence[str] = ()
    ) -> list[int]:
        tokens = [
            self._id[level_token(name, LEVELS[level], bool(asked))]
            for name, level, asked in zip(ATTRIBUTES, levels, requested, strict=True)
        ]
        for exemplar in exemplars:
            tokens += [self._id["<exemplar>"], *self._start(exemplar, self.limits.exemplar_tokens)]
        return [*tokens, *self._history(dialogue), self.tokenizer.eos_token_id]

    def target(self, reply: str, limit: int | None = None) -> list[int]:
        """A reply that is cut gets no end token, so that the model does not learn to stop in mid-sentence."""
        limit = limit or self.limits.reply_tokens
        return [*self._start(reply, limit), self.tokenizer.eos_token_id][:limit]

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def _history(self, dialogue: Dialogue) -> list[int]:
        """As much of the dialogue's end as fits."""
        tokens: list[int] = []
        for message in reversed(dialogue):
            room = self.limits.context_tokens - len(tokens) - 1
            if room <= 0:
                break
            words = self._encode(message["content"][-room * _CHARACTERS_PER_TOKEN :])[-room:]
            tokens = [self._id[f"<{message['role']}>"], *words, *tokens]
        return tokens

    def _start(self, text: str, limit: int) -> list[int]:
        return self._encode(text[: limit * _CHARACTERS_PER_TOKEN])[:limit]

    def _encode(self, text: str) -> list[int]:
        """Text never becomes a control token, even if it spells one."""
        tokens = self.tokenizer.encode(text.translate(_STRAIGHT), add_special_tokens=False, split_special_tokens=True)
        return [self.tokenizer.unk_token_id if token in self._reserved else token for token in tokens]
