"""Tells a turn that a person will read from one that a program asks for, such as a chat's title or a JSON object."""

import re
from typing import Any

from reg.messages import Dialogue

_READ_CHARACTERS = 2000
_ORDER = (
    r"(?:^|[.:!?] )[\W\d]{0,6}(?:(?:based on|given|from|using) [^.\n]{1,100}?, )?"
    r"(?:(?:please|always|only|now|you (?:must|should|will)|your (?:task|job) is to) ){0,3}"
)
"""How an order opens. Anchoring it keeps out "never answer in JSON" and "they make fun of me and label me"."""
_FOR_A_PROGRAM = re.compile(
    rf"{_ORDER}(?:(?:generate|write|create|suggest|provide|give|come up with|summari[sz]e|make|produce)\b"
    r"[^.\n]{0,80}?"
    r"\b(?:title|label|tags|keywords|follow-up (?:questions|prompts)|search quer(?:y|ies))\b[^.\n]{0,100}?"
    r"\b(?:chat|conversation|dialogue|thread)\b"
    r"|summari[sz]e (?:the|this|our) (?:chat|conversation)[^.\n]{0,40}\b(?:title|words or (?:less|fewer))"
    r"|(?:answer|respond|reply|output|return) (?:(?:only|as|in|with|an?|valid|raw) ){0,5}JSON\b"
    r"|the output should be formatted as a JSON\b"
    r"|(?:classify|categori[sz]e)\b[^\n]{0,200}?\b(?:one word|a single word|only the (?:label|category))"
    r"|(?:rephrase|rewrite|formulate)\b[^.\n]{0,80}?\bstand-?alone question)"
    r"|\b(?:chat|conversation)\b[^.\n]{0,60}?\btitle\b[^.\n]{0,20}\b(?:words|characters)\b",
    re.IGNORECASE | re.MULTILINE,
)


def is_prose(body: dict[str, Any], dialogue: Dialogue, instructions: list[str]) -> bool:
    """Return whether a request's answer will be prose for a person. With tools on offer it may be, so it counts."""
    text_options = body.get("text") if isinstance(body.get("text"), dict) else {}
    shape = body.get("response_format") or (text_options or {}).get("format")
    is_structured = isinstance(shape, dict) and shape.get("type", "text") != "text"
    is_constrained = any(body.get(name) for name in ("grammar", "json_schema", "guided_json", "structured_outputs"))
    tool = body.get("tool_choice") or body.get("function_call")
    must_call = tool == "required" or (isinstance(tool, dict) and tool.get("mode") != "auto")
    if is_structured or is_constrained or must_call:
        return False
    # A long system prompt may mention titles among much else, so only its start says what the call is for.
    message = dialogue[-1]["content"] if dialogue else ""
    texts = [message[:_READ_CHARACTERS], message[-_READ_CHARACTERS:], *(text[:300] for text in instructions)]
    return not any(map(_FOR_A_PROGRAM.search, texts))
