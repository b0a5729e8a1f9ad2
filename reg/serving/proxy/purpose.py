"""Tells a turn that a person will read from one that a program asks for, such as a chat's title or a JSON object."""

import re
from typing import Any

from reg.messages import Dialogue

_READ_CHARACTERS = 2000
_ABOUT_A_CHAT = re.compile(
    r"\b(?:generate|write|create|suggest|provide|give|come up with|summari[sz]e|make|produce)\b[^.\n]{0,80}?"
    r"\b(?:title|label|tags|keywords|follow-up (?:questions|prompts)|search quer(?:y|ies))\b[^.\n]{0,100}?"
    r"\b(?:chat|conversation|dialogue|thread)\b"
    r"|\b(?:chat|conversation)\b[^.\n]{0,60}?\b(?:title|label)\b[^.\n]{0,20}\b(?:words|characters)\b"
    r"|\bsummari[sz]e (?:the|this|our) (?:chat|conversation)[^.\n]{0,40}\b(?:title|words or (?:less|fewer))"
    r"|\b(?:answer|respond|reply|output|return) (?:only )?(?:as|in|with|only) "
    r"(?:only )?(?:an? )?(?:valid |raw )?JSON\b",
    re.IGNORECASE,
)


def is_prose(body: dict[str, Any], dialogue: Dialogue, instructions: list[str]) -> bool:
    """Return whether a request's answer will be prose for a person. With tools on offer it may be, so it counts."""
    text_options = body.get("text") if isinstance(body.get("text"), dict) else {}
    shape = body.get("response_format") or (text_options or {}).get("format")
    is_structured = isinstance(shape, dict) and shape.get("type", "text") != "text"
    is_constrained = any(body.get(name) for name in ("grammar", "json_schema", "guided_json", "structured_outputs"))
    tool = body.get("tool_choice") or body.get("function_call")
    must_call = tool == "required" or (isinstance(tool, dict) and tool.get("mode") != "auto")
    if is_structured or is_constrained or must_call or not dialogue:
        return False
    # A long system prompt may mention titles among much else, so only its start says what the call is for.
    message = dialogue[-1]["content"]
    texts = [message[:_READ_CHARACTERS], message[-_READ_CHARACTERS:], *(text[:300] for text in instructions)]
    return not any(map(_ABOUT_A_CHAT.search, texts))
