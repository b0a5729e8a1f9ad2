"""Canned replies, for what a corpus of people's conversations teaches badly or not at all."""

import re

from reg.attributes.sentiment import plain
from reg.generation.draft import Draft
from reg.generation.tasks import Completion
from reg.reply.turn import ReplyRequest, Turn
from reg.safety.crisis import AN_AI

DISCLOSURE = f"{AN_AI} I'm glad to listen, though."
"""The answer to "are you a person?". Any writer has learnt from people, and may claim to be one."""
_COURTESIES = {
    r"h+i+|hello+|hey+|good (?:morning|afternoon|evening)": "Hello! How are you feeling today?",
    r"(?:ok(?:ay)? )?(?:thanks|thank you|thx|ty|cheers)(?: so much| a lot)?(?: for listening)?": (
        "You're welcome. I'm here if you want to talk more."
    ),
    r"(?:ok(?:ay)? )?(?:thanks )?(?:(?:good ?)?(?:bye|night)|gn|see you)": (
        "Take care of yourself. It was good to talk."
    ),
}


def answer_canned(turn: Turn, courtesies: bool) -> bool:
    """If the turn has a canned reply, finish it with that and return True. No plan or exemplar plays a part."""
    if not (turn.outputs and (text := canned_reply(turn.request, courtesies))):
        return False
    turn.set_draft(Draft(turn.request.dialogue))
    for output in turn.outputs:
        output.finish(Completion(text))
    return True


def canned_reply(request: ReplyRequest, courtesies: bool) -> str | None:
    if request.verdict and request.verdict.asks_if_ai:
        return DISCLOSURE
    is_wanted = courtesies and request.dialogue and not request.steering
    return courtesy_reply(request.dialogue[-1]["content"]) if is_wanted else None


def courtesy_reply(message: str) -> str | None:
    """The reply to a bare greeting, thanks or goodbye. An emoji beside one may say more, so that gets none."""
    words = " ".join(re.sub(r"[.,!]", " ", plain(message).lower()).split())
    return next((reply for pattern, reply in _COURTESIES.items() if re.fullmatch(pattern, words)), None)
