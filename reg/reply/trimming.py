"""Takes out of a reply the sentences that a small generator should not have written."""

import re
from itertools import pairwise

from reg.attributes.passages import sentence_ends
from reg.attributes.sentiment import NEUTRAL_BAND, sentiment_score
from reg.generation.draft import Draft
from reg.generation.words import copied_share
from reg.messages import Dialogue

MAX_CHARACTERS = 1000
"""Each message and exemplar is cut to this length, so that a long one takes no more time."""
_RECENT_MESSAGES = 16
_REPEATED_SHARE = 0.7
_ASCRIBES_JOY = re.compile(
    r"\s*You must (?:be|feel|have (?:been|felt)) (?:\w+ )?"
    r"(?:glad|happy|relieved|pleased|proud|thrilled|excited|grateful)"
)
_KIN = "(?:wife|husband|kid|child|children|son|daughter|mom|mum|mother|dad|father|parent|sister|brother|dog|cat)s?"
_CLAIMS_A_LIFE = re.compile(
    rf"\b(?:[Mm]y (?:own )?{_KIN}|I(?:'m| am| have|'ve got) (?:an?|two|three) (?:{_KIN}|male|female|man|woman)"
    r"|I used to|[Ww]hen I was|I grew up|I live in)(?![\w-])"
)
_QUOTATION = re.compile(r'"[^"]*"?|“[^”]*”?')
_WRAPPED = re.compile(r'^"([^".!?]*[.!?][^"]*)"?')
"""A reply in quotation marks, as a chat model may write it after seeing quoted examples."""


def trimmed(text: str, draft: Draft, is_whole: bool = True) -> str:
    """Drop sentences that nearly repeat the assistant's earlier ones, ask unwanted, presume joy or claim a life.

    Reranking cannot avoid repeats: once a sentence is in the dialogue, it appears in every candidate. A whole reply
    is kept if nothing would be left. An unfinished one keeps its unfinished sentence, which may yet go.
    """
    text = _WRAPPED.sub(r"\1", text)
    earlier_replies = recent_texts(draft.dialogue, "assistant")
    may_ask = draft.requested_levels.get("exploration") != "low"
    message = draft.dialogue[-1]["content"][-MAX_CHARACTERS:]
    ends = [0, *sentence_ends(text), *[len(text)] * is_whole]
    kept = "".join(
        sentence
        for sentence in (text[start:end] for start, end in pairwise(ends))
        if copied_share(sentence, earlier_replies, 2) < _REPEATED_SHARE
        and (may_ask or "?" not in sentence)
        and not _presumes_joy(sentence, message)
        and not _CLAIMS_A_LIFE.search(_QUOTATION.sub("", sentence))
    )
    return (kept.strip() or text) if is_whole else f"{kept}{text[ends[-1] :]}".lstrip()


def _presumes_joy(sentence: str, message: str) -> bool:
    """Return whether a sentence tells the user that they must be glad, when their message shows no sign of it."""
    return bool(_ASCRIBES_JOY.match(sentence)) and "!" not in message and sentiment_score(message) < NEUTRAL_BAND


def recent_texts(dialogue: Dialogue, *roles: str) -> list[str]:
    messages = dialogue[-_RECENT_MESSAGES:]
    return [message["content"][-MAX_CHARACTERS:] for message in messages if message["role"] in roles]
