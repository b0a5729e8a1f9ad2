"""Prompts for a chat model: what steers it is text in its system message, or a note after the last message."""

import re
from collections.abc import Iterable, Sequence
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from reg.attributes.levels import LEVELS
from reg.config.emotions import DIMENSIONS
from reg.config.training import Prompt
from reg.corpus.pairs import Pair
from reg.generation.orders import USE_SOURCES, orders_for
from reg.generation.prompt import PASSAGE_LEAD, STRAIGHT_QUOTES, Emotion, PromptBuilder
from reg.messages import Dialogue

_NOW = re.compile(r"""strftime_now\((["'][^"']*["'])\)""")
_TODAY = date(2025, 1, 1)
"""What a template takes for the date. It is fixed, or the prompt would differ each day."""
_SWITCHES = ("/think", "/no_think", "/system_override")
"""Plain text that some templates obey in a system message."""
_RECALLS = re.compile(r"\byou (?:remember|recall)\b[^.!?]{0,200}\?", re.IGNORECASE)
_LOOK_BACK = "The answer is in this chat, above. Find it, and say it."
"""Asked whether it remembers, a chat model tends to say that it has no memory."""
_MOST_MESSAGES = 64
"""The template's own tokens do not count towards the context, and would fill the prompt if messages were short."""


def steady_length(total: int, fitting: int) -> int:
    """Return how many of a chat's latest messages to show, so that the first of them changes only now and then.

    An engine that remembers a chat must read all of it again whenever its start moves. Over a third of those that fit
    are shown.
    """
    fitting -= 4 < fitting < total  # the earliest is cut, and would be cut otherwise next time
    fitting = min(fitting, _MOST_MESSAGES)
    step = 1 << max((2 * fitting // 3).bit_length() - 1, 0)
    return fitting - (fitting - total) % step


class ChatPrompts(PromptBuilder):
    """Prompts for a decoder-only model. They need no new tokens, so its vocabulary and template are unchanged."""

    def __init__(self, tokenizer: Any, limits: Prompt) -> None:
        tokenizer.clean_up_tokenization_spaces = False  # transformers would ignore it, with a warning
        added = tokenizer.added_tokens_decoder.values()
        # Markers such as <think> and <tool_call> steer a model too, although they are not flagged as special.
        controls = [token.content for token in added if token.special or token.content.startswith(("<", "["))]
        super().__init__(tokenizer, limits, controls)
        self._template = _NOW.sub(lambda call: _TODAY.strftime(call[1]), tokenizer.get_chat_template())
        self._switches = [switch for switch in _SWITCHES if switch in self._template]
        spellings = "|".join(map(re.escape, controls))
        self._control_pattern = re.compile(f"(?=(?:{spellings})).", re.IGNORECASE)

    def source(
        self,
        dialogue: Dialogue,
        levels: Iterable[int],
        requested: Iterable[bool],
        exemplars: Sequence[Pair] = (),
        emotion: Emotion = (),
        passages: Sequence[str] = (),
    ) -> list[int]:
        shown = [(name, LEVELS[level], is_order) for name, level, is_order in self._shown_levels(levels, requested)]
        felt = [(name, *setting) for name, setting in zip(DIMENSIONS, emotion, strict=False)]
        given = [f"Example: {self._exemplar_line(exemplar)}" for exemplar in exemplars]
        found = [self._single_line(passage, self.limits.passage_tokens) for passage in passages]
        orders = []
        if self.limits.plain_words:
            lines = given + ([USE_SOURCES, *found] if found else [])
            orders = orders_for(
                {name: level for name, level, is_order in shown if is_order},
                {name: value for name, value, is_order in felt if is_order},
            )
            if len(dialogue) > 1 and _RECALLS.search(dialogue[-1]["content"]):
                orders.insert(0, _LOOK_BACK)
        else:
            lines = self._conditions(shown, felt) + given + [f"{PASSAGE_LEAD} {passage}" for passage in found]
        instruction = "\n".join(filter(None, [self.limits.instruction, *lines]))
        return self._with_instruction(instruction, dialogue, "\n".join(orders))

    def _conditions(self, levels: list[tuple[str, str, bool]], emotion: list[tuple[str, float, bool]]) -> list[str]:
        conditions = [
            (f"{level} {name.replace('_', ' ')}", is_requested)
            for name, level, is_requested in levels
            if is_requested or self.limits.planned_levels
        ]
        conditions += [(f"{name} {value:.2f}", is_requested) for name, value, is_requested in emotion]
        return [
            f"{label}: {', '.join(phrases)}."
            for label, is_order in (("Required", True), ("Likely", False))
            if (phrases := [phrase for phrase, is_requested in conditions if is_requested == is_order])
        ]

    @cached_property
    def shared_start(self) -> list[int]:
        """The tokens that every reply's prompt starts with, which an engine need read only once."""
        instruction = self.limits.instruction
        first, second = (
            self._with_instruction(text, [{"role": "user", "content": message}])
            for text, message in ((instruction, "a"), (f"{instruction}\nExample:", "the"))
        )
        return [token for token, _ in takewhile(lambda both: both[0] == both[1], zip(first, second, strict=False))]

    def _exemplar_line(self, exemplar: Pair) -> str:
        reply = self._single_line(exemplar["reply"], self.limits.exemplar_tokens)
        if not (limit := self.limits.exemplar_message_tokens):
            return reply
        return f'another person said "{self._single_line(exemplar["context"][-1]["content"], limit)}" -> {reply}'

    def _single_line(self, text: str, limit: int) -> str:
        """Ready someone else's text for the system message."""
        line = " ".join(self.text(self._encode_prefix(text, limit)).split())
        for switch in self._switches:
            line = line.replace(switch, f"/ {switch[1:]}")
        return line

    def _with_instruction(self, instruction: str, dialogue: Dialogue, note: str = "") -> list[int]:
        history = [(role, self.text(tokens)) for role, tokens in self._history(dialogue)]
        if note:
            history[-1] = (history[-1][0], f"{history[-1][1]}\n\n({note})")
        # Many templates insist that the user speaks first.
        start = 0 if history[0][0] == "user" else 1
        (_, opening), *rest = history[start:]
        try:
            return self._render([("system", instruction), ("user", opening), *rest])
        except TemplateError:  # some, such as Gemma's, take no system message
            return self._render([("user", f"{instruction}\n\n{opening}"), *rest])

    def _render(self, messages: list[tuple[str, str]]) -> list[int]:
        text = self.tokenizer.apply_chat_template(
            [{"role": role, "content": self._escape_controls(content)} for role, content in messages],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=self._template,
            date_string="1 Jan 2025",  # Llama's name for the same
        )
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _encode(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode(self._escape_controls(text.translate(STRAIGHT_QUOTES)), add_special_tokens=False)
        return [token for token in tokens if token not in self._reserved]

    def _escape_controls(self, text: str) -> str:
        """Break up each control token in the text with a space after its first character."""
        return self._control_pattern.sub(r"\g<0> ", text)
