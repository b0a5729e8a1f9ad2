"""Which emotion labels are pleasant and which are not."""

# EmpatheticDialogues' labels. Anticipating, nostalgic, sentimental and surprised are of neither polarity.
_POSITIVE = "caring confident content excited faithful grateful hopeful impressed joyful prepared proud trusting"
_NEGATIVE = (
    "afraid angry annoyed anxious apprehensive ashamed devastated disappointed disgusted embarrassed furious guilty "
    "jealous lonely sad terrified"
)
_POLARITY = dict.fromkeys(_POSITIVE.split(), 1) | dict.fromkeys(_NEGATIVE.split(), -1)


def polarity(label: str | None) -> int:
    """1, -1, or 0 for a label that is neither or unknown."""
    return _POLARITY.get((label or "").lower(), 0)
