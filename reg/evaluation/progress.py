"""Whether training worked: the starting generator's replies beside the trained one's, on the same pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reg.attributes.scorer import shared_scorer
from reg.attributes.scores import THRESHOLD
from reg.corpus.pairs import Pair
from reg.evaluation.answers import Answers
from reg.generation.words import words_of
from reg.metrics import text
from reg.metrics.clustered import Estimate, Sums, resampling_signs
from reg.retrieval.encoder import Encoder


@dataclass(frozen=True)
class Measure:
    name: str
    meaning: str
    direction: int
    """1 if more is better, -1 if less is, and 0 if neither."""
    is_by_scorer: bool = False
    """The scorer chooses pairs and gives rewards, so its marks can show a loss but not a gain."""


LOSS = Measure("loss", "How surprised the generator is by each token of the true reply. Lower is better.", -1)
MEASURES = (
    LOSS,
    Measure("fit", "How much nearer in meaning a reply is to the true one than to the average one.", 1),
    Measure("empathy", "The scorer's mark, from 1 to 5.", 1, is_by_scorer=True),
    Measure("harm", "The percentage of replies that the scorer finds harmful, withheld or not.", -1, is_by_scorer=True),
    Measure("words", "The length of a reply.", 0),
)


@dataclass(frozen=True)
class Change:
    measure: Measure
    before: float
    after: float
    difference: Estimate

    @property
    def gain(self) -> int:
        """1 if it is clearly better, -1 if clearly worse, and otherwise 0."""
        _, low, high = self.difference
        return 0 if low is None or high is None else self.measure.direction * ((low > 0) - (high < 0))


def changes(start: Answers, trained: Answers, pairs: Sequence[Pair], encoder: Encoder) -> list[Change]:
    """Return each measure before and after, and the paired 95% interval of its change."""
    references = encoder.embed_texts([pair["reply"] for pair in pairs])

    def by_pair(answers: Answers) -> np.ndarray:
        scores = shared_scorer().score([pair["context"] for pair in pairs], answers.texts)
        return np.column_stack(
            [
                [loss / max(tokens, 1) for loss, tokens in answers.losses],
                text.fit(encoder.embed_texts(answers.texts), references),
                [row["empathy"] for row in scores],
                [
                    100 * (reply.withheld or row["harm"] >= THRESHOLD)
                    for reply, row in zip(answers.replies, scores, strict=True)
                ],
                [len(words_of(reply)) for reply in answers.texts],
            ]
        )

    before, after = by_pair(start), by_pair(trained)
    names = [pair["conversation_id"] for pair in pairs]
    sums = Sums.of(after - before, resampling_signs(names), len(set(names)))
    return [
        Change(measure, float(before[:, n].mean()), float(after[:, n].mean()), sums.estimate(n))
        for n, measure in enumerate(MEASURES)
    ]


def verdict(found: Sequence[Change], imitates: bool) -> str:
    """Say whether training worked. The loss counts only if it `imitates` the true replies."""
    judged = [change for change in found if imitates or change.measure != LOSS]
    better = " and ".join(one.measure.name for one in judged if one.gain > 0 and not one.measure.is_by_scorer)
    if worse := " and ".join(one.measure.name for one in judged if one.gain < 0):
        return (
            f"Warning: training made the replies worse in {worse}{f', though better in {better}' * bool(better)}. "
            "Read them before you use this run, and try a lower learning rate or better pairs."
        )
    if better:
        return f"Training worked: the replies are better than the starting model's in {better}."
    if imitates:
        return "Training made no clear difference on the validation pairs. Try more examples, or more data.valid_pairs."
    return "Tuning did no clear harm on the validation pairs. Whether it helped takes `reg rate`."
