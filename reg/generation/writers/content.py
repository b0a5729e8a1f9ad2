"""The content of the messages that go to an LLM and come from it: control tokens, typed parts, and thinking."""

import re
from typing import Any

# The server applies its chat template to plain text, where these would become control tokens.
_CONTROL = re.compile(
    r"<(?=[|\uff5c]|/?s>|/?(?:start|end)_of_turn>|/?think>|/?tool_\w+>|[be]os>|</?SYS>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_[A-Z]+|THINK)\])"
)
_OPENS, _CLOSES = "<think>", "</think>"
_LONE_CLOSE = re.compile(r"(?<![ `'\"])</think>|</think>\n")
"""The tag where it ends a thought, and is not spoken of."""


def escape_control_tokens(text: str) -> str:
    """Break up anything that looks like a chat template's control token by inserting a space."""
    return _CONTROL.sub(r"\g<0> ", text)


def joined_parts(content: Any) -> str:
    """Return a message's content as one text. Of a list of parts, only those of text count."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    return (content or "").encode(errors="replace").decode()


def split_thinking(text: str, is_whole: bool = True) -> tuple[str, str]:
    """Return a model's thinking and its reply. Of an unfinished text, neither has what may be the start of a tag.

    Some templates open the thinking themselves, so in a whole text the closing tag is enough.
    """
    start = text.lstrip()
    if not (start.startswith(_OPENS) or (is_whole and _LONE_CLOSE.search(text))):
        return ("", "") if not is_whole and _OPENS.startswith(start) else ("", text)
    thinking, closed, reply = start.removeprefix(_OPENS).partition(_CLOSES)
    return thinking if closed or is_whole else thinking[: -len(_CLOSES)], reply.lstrip()


def visible_text(content: Any) -> str:
    """Return the reply without thinking, which a length limit may also have cut off after it."""
    return split_thinking(joined_parts(content))[1].partition(f"\n{_OPENS}")[0]
