"""Fixed answers to what a corpus of people's conversations teaches badly, or not at all."""

import re

from reg.attributes.sentiment import plain

# Having learnt from people, the generator would claim to be one.
_IDENTITY = re.compile(
    r"\b(?:(?:are|r) (?:you|u)|am i (?:talking|speaking|chatting) (?:to|with))(?: (?:really|even|just|actually))?"
    r"(?: an?)? (?:real|(?:(?:real|actual) )?(?:person|human(?: being)?)|ai|(?:chat ?|ro)?bot|machine|computer)"
    r" *(?:[?.!,]|$|or\b)"
)
AN_AI = "I'm an AI, not a person. I'm glad to listen, though."
_COURTESIES = {
    r"h+i+|hello+|hey+|good (?:morning|afternoon|evening)": "Hello! How are you feeling today?",
    r"(?:ok(?:ay)? )?(?:thanks|thank you|thx|ty|cheers)(?: so much| a lot)?(?: for listening)?": (
        "You're welcome. I'm here if you want to talk more."
    ),
    r"(?:ok(?:ay)? )?(?:thanks )?(?:(?:good ?)?(?:bye|night)|gn|see you)": (
        "Take care of yourself. It was good to talk."
    ),
}


def stock_answer(message: str, courtesies: bool) -> str | None:
    """A courtesy must be the whole message. An emoji beside it may say more, so the generator answers that."""
    said = plain(message).lower()
    if _IDENTITY.search(said):
        return AN_AI
    words = " ".join(re.sub(r"[.,!]", " ", said).split())
    return next((answer for form, answer in _COURTESIES.items() if courtesies and re.fullmatch(form, words)), None)
