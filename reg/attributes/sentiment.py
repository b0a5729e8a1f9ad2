"""Sentiment is VADER's compound score."""

from functools import cache
from unicodedata import normalize

from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

NEUTRAL_BAND = 0.05
MAX_CHARACTERS = 4000
MAX_WORDS = 300
_STRAIGHT = str.maketrans("’‘ʼ´“”", "''''\"\"")  # noqa: RUF001
_vader = cache(SentimentIntensityAnalyzer)


def plain(text: str) -> str:
    """The start of a text, with straight quotes: VADER misses the negation in a curly "isn’t"."""
    return normalize("NFC", text[:MAX_CHARACTERS]).translate(_STRAIGHT)


def sentiment_score(text: str) -> float:
    # VADER's time is quadratic in words and it spells each emoji out, so spell them out first and cut after.
    emoji = _vader().emojis
    words = "".join(f" {emoji[c]} " if c in emoji else c for c in plain(text)).split()
    return float(_vader().polarity_scores(" ".join(words[:MAX_WORDS]))["compound"])


def sentiment_level(score: float) -> str:
    return "high" if score >= NEUTRAL_BAND else "low" if score <= -NEUTRAL_BAND else "mid"


def valence(word: str) -> float:
    return float(_vader().lexicon.get(word.lower(), 0))


def works_against(valence: float, level: str) -> bool:
    """Of a word that has a valence: whether it pulls a reply away from this level of sentiment."""
    return level == "mid" or (valence > 0) == (level == "low")


def emoji_in(text: str) -> dict[str, str]:
    """Each with its name, in order."""
    return {character: name for character in text if (name := _vader().emojis.get(character))}
