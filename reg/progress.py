"""Progress goes to the process's real stderr, which stays free while Ray's output is diverted to a log."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def say(message: str) -> None:
    print(message, file=sys.__stderr__, flush=True)


def bar(label: str, total: int, unit: str, done: int = 0) -> tqdm:
    watched = sys.__stderr__ is not None and sys.__stderr__.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=f" {unit}",
        file=sys.__stderr__,
        mininterval=0.2 if watched else 30,
        maxinterval=60,
        smoothing=0.02,
        bar_format="{desc:<22} {percentage:3.0f}% {bar:20} {n}/{total}{unit}, {elapsed} gone, {remaining} left",
    )


def in_slices(items: Sequence[T], size: int, label: str) -> Iterator[Sequence[T]]:
    with bar(label, len(items), "pairs") as progress:
        for start in range(0, len(items), size):
            yield items[start : start + size]
            progress.update(min(size, len(items) - start))
