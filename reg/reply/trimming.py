"""Takes out of a reply the sentences that a small generator should not have written."""

import re
from itertools import pairwise

from reg.attributes.passages import sentence_ends
from reg.attributes.sentiment import NEUTRAL_BAND, sentiment_score
from reg.generation.draft import Draft
from reg.generation.words import copied_share
from reg.messages import Dialogue, asks

MAX_CHARACTERS = 1000
"""Each message and exemplar is cut to this length, so that a long one takes no more time."""
_RECENT_MESSAGES = 16
_REPEATED_SHARE = 0.7
_ASCRIBES_JOY = re.compile(
    r"\s*You must (?:be|feel|have (?:been|felt)) (?:\w+ )?"
    r"(?:glad|happy|relieved|pleased|proud|thrilled|excited|grateful)"
)
_STOCK_QUESTIONS = (
    re.compile(r"\bHow (?:does|do|did|are) [^.!?]{0,120}\bfeel"),
    re.compile(r"\bHave you (?:considered|thought)\b"),
)
"""Once a chat model has asked one of these, it asks it at every turn."""
_KIN = "(?:wife|husband|kid|child|children|son|daughter|mom|mum|mother|dad|father|parent|sister|brother|dog|cat)s?"
_CLAIMS_A_LIFE = re.compile(
    rf"\b(?:[Mm]y (?:own )?{_KIN}|I(?:'m| am| have|'ve got) (?:an?|two|three) (?:{_KIN}|male|female|man|woman))"
    r"(?![\w-]| (?:compan|account|seat|ticket|bed|fare|place|portal))"
    r"|(?:^\s*|, |\b(?:and|but|things|what) )I used to\b|\bI (?:grew up|live in)\b"
    r"|\b[Ww]hen I was (?:young|little|a (?:kid|child|teen)|your age|(?:in|at) (?:school|college))"
)
_NO_LIFE = "I'm an AI, so I have no life of my own to tell of, but I'd like to hear about yours."
_QUOTATION = re.compile(r'"[^"]*"?|“[^”]*”?')
_WRAPPED = re.compile(r'"([^"]*)(?:"\s*)?')
"""A whole reply in quotation marks, as a chat model may write it after seeing quoted examples."""


def trimmed(text: str, draft: Draft, is_whole: bool = True) -> str:
    """Drop sentences that claim a life, nearly repeat the assistant's earlier ones, ask unwanted, or presume joy.

    Reranking cannot avoid repeats: once a sentence is in the dialogue, it appears in every candidate. If nothing would
    be left of a whole reply, it loses only its claims. An unfinished one keeps its unfinished sentence, which may go.
    """
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1] if is_whole else ""  # only its end tells it from a reply that opens with a quotation
    earlier_replies = recent_texts(draft.dialogue, "assistant")
    may_ask = draft.requested_levels.get("exploration") != "low"
    message = draft.dialogue[-1]["content"][-MAX_CHARACTERS:]
    is_free = "exploration" not in draft.requested and not asks(draft.dialogue)
    worn_out = [
        question for question in _STOCK_QUESTIONS if is_free and any(map(question.search, earlier_replies[-3:]))
    ]
    ends = [0, *sentence_ends(text), *[len(text)] * is_whole]
    own_words = _QUOTATION.sub(lambda quotation: "_" * len(quotation[0]), text)
    truthful = [text[start:end] for start, end in pairwise(ends) if not _CLAIMS_A_LIFE.search(own_words[start:end])]
    kept = "".join(
        sentence
        for sentence in truthful
        if copied_share(sentence, earlier_replies, 2) < _REPEATED_SHARE
        and (may_ask or "?" not in sentence)
        and not any(question.search(sentence) for question in worn_out)
        and not _presumes_joy(sentence, message)
    )
    if not is_whole:
        return f"{kept}{text[ends[-1] :]}".lstrip()
    return kept.strip() or "".join(truthful).strip() or (_NO_LIFE if text.strip() else text)


def _presumes_joy(sentence: str, message: str) -> bool:
    """Return whether a sentence tells the user that they must be glad, when their message shows no sign of it."""
    return bool(_ASCRIBES_JOY.match(sentence)) and "!" not in message and sentiment_score(message) < NEUTRAL_BAND


def recent_texts(dialogue: Dialogue, *roles: str) -> list[str]:
    messages = dialogue[-_RECENT_MESSAGES:]
    return [message["content"][-MAX_CHARACTERS:] for message in messages if message["role"] in roles]
