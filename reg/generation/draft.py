"""The draft: everything that is decided about a reply before its text is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from reg.messages import Dialogue
from reg.search.passages import Passage

Steering = Mapping[str, Any]
"""The attribute levels and the emotion dimensions that a caller requests, by name."""


@dataclass(frozen=True)
class Draft:
    """The dialogue, the planned attributes and the retrieved material from which a reply is written."""

    dialogue: Dialogue
    attributes: dict[str, str] = field(default_factory=dict)
    requested: frozenset[str] = frozenset()
    """The names of the attributes and emotion dimensions that the caller chose."""
    exemplars: list[dict[str, Any]] = field(default_factory=list)
    exemplars_read: bool = False
    """Whether the writer is shown exemplars."""
    degraded: bool = False
    """Whether a part of the index did not answer, or a search failed or found nothing."""
    neighbours: tuple[str, ...] = ()
    """Retrieved exemplars' replies, for reranking. There are more of them than the generator reads."""
    emotion: dict[str, float] = field(default_factory=dict)
    user_polarity: tuple[float, ...] = (0, 0)
    """The probabilities that the user feels something unpleasant, and something pleasant."""
    needs_empathy: bool = True
    """Whether the user has shown a feeling or a trouble, and has not only asked a plain question."""
    query: str | None = None
    found: tuple[Passage, ...] = ()
    """The search's best passages. The writer reads only the first few, which are the `sources`."""
    sources: tuple[Passage, ...] = ()
    found_nothing: bool = False
    """Whether a search was needed, and failed or found no passage."""
    notice: str = ""
    """Text that is shown before the reply."""
    risk: str | None = None
    """The kind of crisis, if any. In a crisis the reply is a fixed text, and no other field is filled in."""

    @property
    def requested_levels(self) -> dict[str, str]:
        return {name: level for name, level in self.attributes.items() if name in self.requested}

    @property
    def requested_emotion(self) -> dict[str, float]:
        return {name: value for name, value in self.emotion.items() if name in self.requested}

    def explanation(self) -> dict[str, Any]:
        """Return the details that a caller gets along with the reply's text."""
        names = ("attributes", "emotion", "exemplars", "exemplars_read", "degraded", "query", "risk")
        details = {name: getattr(self, name) for name in names}
        return details | {"crisis": self.risk is not None, "sources": [source._asdict() for source in self.sources]}
