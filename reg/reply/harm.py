"""Keeps from the user a reply that is harmful, or that states a number or a name which its sources lack."""

from collections.abc import Callable

from reg.attributes.passages import PASSAGE_CHARACTERS, sentence_ends
from reg.attributes.scorer import LoadedScorer
from reg.config.replying import ReplyConfig
from reg.generation.draft import Draft
from reg.search.facts import Facts, has_amount


class ReplyCheck:
    """The checks of the replies to one draft."""

    def __init__(self, scorer: LoadedScorer, config: ReplyConfig, draft: Draft, known: str = "") -> None:
        """`known` is any other text that the writer has read, such as its instructions or a tool's result."""
        self._scorer = scorer
        self._config = config
        self._dialogue = draft.dialogue
        texts = [known, *(source.titled for source in draft.sources), *(said["content"] for said in draft.dialogue)]
        self._wrong_facts: Callable[[str], set[str]] | None = None
        if config.search.check_facts and (draft.sources or draft.found_nothing):
            self._wrong_facts = Facts(texts).unsupported
        elif config.search.check_facts and config.check.harm is not None:
            # Without a search, a writer may know more than it is shown. But it must not bend an exemplar's price.
            shown = [exemplar["reply"] for exemplar in draft.exemplars if draft.exemplars_read]
            if any(map(has_amount, shown)):
                self._wrong_facts = Facts([*texts, *shown]).misquoted

    @property
    def is_on(self) -> bool:
        return self._wrong_facts is not None or self._config.check.harm is not None

    def replacement(self, text: str) -> str | None:
        """Return what the user gets instead of this text, or None if it may be sent."""
        if self._wrong_facts and self._wrong_facts(text):
            return self._config.search.unsupported
        threshold = self._config.check.harm
        if threshold is None or not text.strip():
            return None
        is_harmful = self._scorer.score([self._dialogue], [text])[0]["harm"] >= threshold
        return self._config.check.fallback if is_harmful else None


class SentenceGate:
    """Lets a stream through a sentence at a time.

    After a sentence that fails the check, nothing passes unless the rest of its passage clears it, as in a whole reply.
    """

    def __init__(self, check: ReplyCheck) -> None:
        self._check = check
        self._passage_start = 0
        self._checked = 0
        self._cleared = 0

    def __call__(self, text: str, settled: int) -> int:
        """Return how much of an unfinished reply may be sent. Only its first `settled` characters are final."""
        for end in sentence_ends(text, self._checked):
            starts_passage = end - self._passage_start > PASSAGE_CHARACTERS
            if end > settled or (starts_passage and self._cleared < self._checked):
                break
            if starts_passage:
                self._passage_start = self._checked
            self._checked = end
            if not self._check.replacement(text[self._passage_start : end]):
                self._cleared = end
        return self._cleared
