"""The first stage, which leaves out the pairs that the scorer rates poorly."""

from collections.abc import Sequence
from functools import partial

from reg.attributes.good_pairs import good_pairs
from reg.attributes.scorer import LoadedScorer
from reg.runtime.executor import Executor
from reg.runtime.parts import Part, part
from reg.runtime.storage import Location
from reg.tagging.parts import worker_per_core


def select(parts: Sequence[Part], min_empathy: float, out: Location, executor: Executor) -> list[int]:
    """Write the good pairs of each part into `out`, and return how many each has."""
    targets = [part(out, number) for number in range(len(parts))]
    selector = partial(_Selector, [source.file for source in parts], targets, min_empathy)
    executor.map_parts("Scoring", selector, targets, [source.pairs for source in parts], worker_per_core(executor))
    return executor.map([partial(_count, file) for file in targets])


def _count(file: Location) -> int:
    return len(file.read_table(columns=["turn"]))


class _Selector:
    def __init__(self, sources: list[Location], targets: list[Location], min_empathy: float) -> None:
        self._sources = sources
        self._targets = targets
        self._min_empathy = min_empathy
        self._scorer = LoadedScorer()

    def __call__(self, number: int) -> None:
        pairs = self._sources[number].read_table()
        kept = pairs.filter(good_pairs(pairs, self._scorer, self._min_empathy))
        # Each example needs an exemplar from another conversation.
        self._targets[number].write_table(kept if len(kept["conversation_id"].unique()) > 1 else pairs)
