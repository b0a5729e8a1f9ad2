"""Statistics of a tagged or scored corpus, overall and by group, counted one part at a time."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from reg.attributes.levels import ATTRIBUTES, LEVELS
from reg.corpus.tally import Tally
from reg.metrics.clustered import Estimate, Sums, resampling_signs
from reg.runtime.storage import Location
from reg.tagging.groups import EMPTY, Breakdown
from reg.tagging.measures import Measures, Scores, Tags

COUNTED_GROUPS = 10_000
MIN_CONVERSATIONS = 10
"""A group with fewer conversations is marked as small, and is not ranked."""
OTHERS = "(all others)"
_TREND_PERIODS = 4
"""A group's trend shows at least this many of the latest periods."""
_KEPT_EXAMPLES, _KEPT_OVERALL, _KEPT_FOR_LEVEL = 3, 10, 2

Key = tuple[str, ...]


class Example(NamedTuple):
    """Where a pair is. Examples sort in reading order."""

    reading_order: float
    part: int
    row: int
    conversation_id: str


@dataclass(frozen=True)
class Group:
    pairs: int
    sums: Sums
    """Over the pairs that are ranked."""
    examples: list[Example]
    """The first pairs to read, each from another conversation."""

    def merged(self, other: Self, keep: int = _KEPT_EXAMPLES) -> Self:
        examples = _first_to_read(self.examples + other.examples, keep)
        return type(self)(self.pairs + other.pairs, self.sums + other.sums, examples)

    @property
    def is_small(self) -> bool:
        return self.sums.conversations < MIN_CONVERSATIONS


@dataclass
class Summary:
    tally: Tally
    input_names: list[str]
    judge: str
    """The name of the tagger or the scorer."""
    measures: Measures
    breakdowns: list[Breakdown]
    risks: Counter[str | None] | None = None
    unanswered: list[dict[str, Any]] = field(default_factory=list)
    """The conversations whose last message is at risk, and has no reply."""
    written: list[str] = field(default_factory=list)
    """Describes each file that the job wrote besides the output."""
    checks: dict[str, Any] = field(default_factory=dict)
    """The results of `--min`, `--baseline` and `--ratings`."""

    def __post_init__(self) -> None:
        self.groups: dict[Breakdown, dict[Key, Group]] = {breakdown: {} for breakdown in [(), *self.breakdowns]}
        self.level_examples: dict[tuple[str, str], list[Example]] = defaultdict(list)
        self.unscored = 0
        self._unranked: Group | None = None

    @property
    def is_scored(self) -> bool:
        return isinstance(self.measures, Scores)

    @property
    def overall(self) -> Group:
        return self.groups[()][()]

    @property
    def headline(self) -> Sums:
        """Return the sums of the ranked pairs or, if no turn called for empathy, of all that were scored."""
        return self.overall.sums if self.overall.sums.replies or not self._unranked else self._unranked.sums

    def add(self, number: int, file: Location) -> None:
        """Count one part."""
        dimensions = {dimension for breakdown in self.breakdowns for dimension in breakdown}
        columns = {"conversation_id", *self.measures.columns, *(dimension.column for dimension in dimensions)}
        pairs = file.read_table(columns=list(columns | ({"risk"} if self.risks is not None else set())))
        values, is_ranked, reading_order = self.measures.of(pairs)
        ids = pairs["conversation_id"].to_pylist()
        signs = resampling_signs(ids)

        def group_of(rows: np.ndarray, counts: np.ndarray, keep: int) -> Group:
            ranked = rows[counts[rows]]
            sums = Sums.of(values[ranked], signs[ranked], len({ids[row] for row in ranked}))
            readable = ranked if len(ranked) else rows[is_scored[rows]]
            # A pair that is not ranked is read only if its group has no other.
            examples = [Example(reading_order[row] + 9 * ~is_ranked[row], number, row, ids[row]) for row in readable]
            return Group(len(rows), sums, _first_to_read(examples, keep))

        is_scored = ~np.isnan(reading_order)
        self.unscored += int((~is_scored).sum())
        names = {dimension: dimension.groups(pairs) for dimension in dimensions}
        for breakdown, groups in self.groups.items():
            keep = _KEPT_EXAMPLES if breakdown else _KEPT_OVERALL
            rows_by_key = defaultdict(list)
            for row in range(len(pairs)):
                rows_by_key[tuple(names[dimension][row] for dimension in breakdown)].append(row)
            for key, rows in rows_by_key.items():
                group = group_of(np.array(rows), is_ranked, keep)
                counted_as = key if key in groups or len(groups) < COUNTED_GROUPS else (OTHERS,)
                groups[counted_as] = groups[counted_as].merged(group, keep) if counted_as in groups else group
        if not self.overall.sums.replies:
            group = group_of(np.arange(len(pairs)), is_scored, 0)
            self._unranked = self._unranked.merged(group) if self._unranked else group

        if self.risks is not None:
            self.risks.update(pairs["risk"].to_pylist())
        for name, level in _ATTRIBUTE_LEVELS if not self.is_scored else ():
            examples = self.level_examples[name, level]
            matching = np.flatnonzero(pairs[name].to_numpy() == level)[: _KEPT_FOR_LEVEL - len(examples)]
            examples += [Example(0, number, row, ids[row]) for row in matching]

    def rows(self, breakdown: Breakdown, limit: int = COUNTED_GROUPS) -> list[tuple[Key, Group]]:
        """Return the weakest groups first and the small ones last, or periods in order; then the rest as one."""
        groups = dict(self.groups[breakdown])
        rest = groups.pop((OTHERS,), None)
        if not breakdown[-1].periods:
            keys = sorted(groups, key=lambda key: (_rank(groups[key]), key))
        elif len(breakdown) == 1:
            keys = sorted(groups)
            keys = keys[-limit:] + keys[:-limit]  # the latest periods are the ones to show
        else:
            ranks = {key[0]: rank for rank, (key, _) in enumerate(self.rows(breakdown[:1]))}
            periods = sorted({key[1] for key in groups})
            latest = set(periods[-max(limit // max(len(ranks), 1), _TREND_PERIODS) :])
            keys = sorted(groups, key=lambda key: (key[1] not in latest, ranks.get(key[0], len(ranks)), key))
            limit = min(limit, sum(key[1] in latest for key in keys))
        for key in keys[limit:]:
            rest = rest.merged(groups[key]) if rest else groups[key]
        return [(key, groups[key]) for key in keys[:limit]] + ([((OTHERS,), rest)] if rest else [])

    def ranked(self, breakdown: Breakdown) -> list[tuple[Key, Group]]:
        """Return the rows that have a name and are large enough to be compared."""
        return [(key, group) for key, group in self.rows(breakdown) if not (group.is_small or {*key} & {OTHERS, EMPTY})]

    def estimates(self, sums: Sums) -> dict[str, dict[str, Any]]:
        """Return the mean and the interval of each shown measure, by name. Without replies there are none."""
        return {
            measure.name: rounded(sums.share(number) if measure.is_share else sums.estimate(number), measure.limits)
            for number, measure in enumerate(self.measures.shown)
            if sums.replies
        }

    def level_counts(self, group: Group) -> dict[tuple[str, str], int]:
        """Return the number of a tagged group's pairs at each attribute and level."""
        return dict(zip(_ATTRIBUTE_LEVELS, map(round, group.sums.totals[len(Tags.shown) : -1]), strict=True))

    def as_json(self) -> dict[str, Any]:
        def described(group: Group, sums: Sums) -> dict[str, Any]:
            counts = {"pairs": group.pairs, "ranked_pairs": group.sums.replies}
            return counts | {"ranked_conversations": group.sums.conversations} | self.estimates(sums)

        tables = [
            {
                "by": [dimension.title for dimension in breakdown],
                "groups": [
                    {"group": key, "small": group.is_small} | described(group, group.sums)
                    for key, group in self.rows(breakdown)
                ],
            }
            for breakdown in self.breakdowns
        ]
        about = {"inputs": self.input_names, "scorer": self.judge, "rejected_rows": self.tally.rejected}
        overall = described(self.overall, self.headline) if self.tally.pairs else {"pairs": 0}
        overall |= {"unscored_pairs": self.unscored}
        return about | overall | self.checks | {"breakdowns": tables}


_ATTRIBUTE_LEVELS = [(name, level) for name in ATTRIBUTES for level in LEVELS]


def rounded(estimate: Estimate, limits: tuple[int, int]) -> dict[str, Any]:
    """Return an estimate as a dict, kept within what the measure can be."""
    return {
        name: None if value is None else round(float(np.clip(value, *limits)), 3)
        for name, value in estimate._asdict().items()
    }


def _rank(group: Group) -> tuple[bool, float]:
    return (True, -group.pairs) if group.is_small else (False, group.sums.mean())


def _first_to_read(examples: list[Example], count: int) -> list[Example]:
    by_conversation = {example.conversation_id: example for example in sorted(examples, reverse=True)}
    return sorted(by_conversation.values())[:count]
