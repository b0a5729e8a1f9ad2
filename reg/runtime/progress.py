"""Progress messages and bars. They go to stderr, even while all other output is diverted to a log."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import IO, TypeVar

from tqdm import tqdm

T = TypeVar("T")
_STDERR = 2
_original_stderrs: list[IO[str]] = []


@contextmanager
def diverting_output(log: IO[str]) -> Iterator[None]:
    """Send everything but progress to `log`, including what compiled code and child processes write."""
    with os.fdopen(os.dup(_STDERR), "w") as terminal, redirect_stdout(log), redirect_stderr(log):
        os.dup2(log.fileno(), _STDERR)
        _original_stderrs.append(terminal)
        try:
            yield
        finally:
            os.dup2(_original_stderrs.pop().fileno(), _STDERR)


def _stream() -> IO[str]:
    return _original_stderrs[0] if _original_stderrs else sys.stderr


def say(message: str) -> None:
    print(message, file=_stream(), flush=True)


def printable(text: str, width: int = 200) -> str:
    """Return untrusted text as one short line, without control characters that could affect the terminal."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 2 * width]).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def bar(label: str, total: int, unit: str, done: int = 0, is_shown: bool = True) -> tqdm:
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        disable=not is_shown,
        unit=f" {unit}",
        file=_stream(),
        mininterval=0.2 if _stream().isatty() else 30,
        maxinterval=60,
        smoothing=0.02,
        bar_format="{desc:<22} {percentage:3.0f}% {bar:20} {n}/{total}{unit}, {elapsed} gone, {remaining} left",
    )


def in_slices(items: Sequence[T], size: int, label: str) -> Iterator[Sequence[T]]:
    """Yield the items in slices of `size`, while showing a progress bar."""
    with bar(label, len(items), "pairs") as progress:
        for start in range(0, len(items), size):
            yield items[start : start + size]
            progress.update(min(size, len(items) - start))
