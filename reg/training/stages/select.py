"""The first stage, which leaves out the pairs that the scorer rates poorly."""

from collections.abc import Sequence
from functools import partial

from reg.attributes.good_pairs import good_rows, scores_of
from reg.attributes.scorer import LoadedScorer
from reg.errors import InputError
from reg.runtime.executor import Executor
from reg.runtime.parts import Part, part
from reg.runtime.storage import Location
from reg.tagging.parts import worker_per_core


def select(parts: Sequence[Part], min_empathy: float, out: Location, executor: Executor) -> list[int]:
    """Write the good pairs of each part into `out`, and return how many each has. The last is for validation."""
    targets = [part(out, number) for number in range(len(parts))]
    selector = partial(_Selector, [source.file for source in parts], targets, min_empathy)
    executor.map_parts("Scoring", selector, targets, [source.pairs for source in parts], worker_per_core(executor))
    counts = executor.map([partial(_count, file) for file in targets])
    if len({name for _, names in counts[:-1] for name in names}) < 2 or not counts[-1][0]:
        raise InputError(
            "data.min_empathy: the scorer finds too few good replies to train and validate on; "
            "give more conversations or data.min_empathy=null, with a new --out"
        )
    return [pairs for pairs, _ in counts]


def _count(file: Location) -> tuple[int, list[str]]:
    """Return the number of pairs, and two of their conversations."""
    names = file.read_table(columns=["conversation_id"])[0]
    return len(names), names.unique()[:2].to_pylist()


class _Selector:
    def __init__(self, sources: list[Location], targets: list[Location], min_empathy: float) -> None:
        self._sources = sources
        self._targets = targets
        self._min_empathy = min_empathy
        self._scorer = LoadedScorer()

    def __call__(self, number: int) -> None:
        pairs = self._sources[number].read_table()
        is_good = good_rows(scores_of(pairs, self._scorer), self._min_empathy)
        self._targets[number].write_table(pairs.filter(is_good))
