"""The errors that are shown to the user as one line, without a traceback."""

import errno
import os
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class InputError(ValueError):
    """A file, option or argument is wrong. The message says what, where, and what to do."""


class JobError(RuntimeError):
    """Work on the cluster failed although its input was accepted."""


class UpstreamError(JobError):
    """The LLM server that writes the replies failed or took too long."""

    def __init__(
        self, message: str, timed_out: bool = False, retry_after: str = "", status: int = 0, body: object = None
    ) -> None:
        super().__init__(message)
        self.timed_out = timed_out
        self.retry_after = retry_after
        self.status = status
        self.body = body
        """The server's own answer, which may quote the prompt."""


def exhausted_resource(error_text: str) -> JobError | None:
    """Return the error for a full disk or a lack of memory, which each library words differently, or None."""
    if any(os.strerror(code) in error_text for code in (errno.ENOSPC, errno.EDQUOT)):
        return JobError("a disk is full; make room in the output and in TMPDIR, then repeat the command to resume")
    if any(words in error_text for words in ("MemoryError", "out of memory", "can't allocate memory")):
        return JobError(
            "a worker ran out of memory; repeat the command with more of it, or see docs/training.md#memory"
        )
    return None


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for an unknown name, which suggests the closest known name or else lists them all."""
    known = list(known)
    close = get_close_matches(str(name), known, n=1, cutoff=0.8)
    advice = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
    return InputError(f"unknown {kind} {name!r}: {advice}")


def first_problem(error: "ValidationError") -> str:
    """Name the first invalid field without quoting its value, which may be someone's words."""
    problem = error.errors(include_input=False)[0]
    message = problem["msg"].removeprefix("Value error, ")
    field = ".".join(map(str, problem["loc"]))
    return f"{field}: {message}" if field else message
