"""Decides whether a command's work runs in its own process or on Ray."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from reg.errors import InputError
from reg.runtime.executor import Executor
from reg.runtime.local import LocalExecutor
from reg.runtime.ray_backend.connection import Connection
from reg.runtime.ray_backend.executor import RayExecutor

SMALL_INPUT_BYTES = 8 * 2**20
"""About 30,000 pairs of plain text. Below this, Ray takes longer to start than its extra processes save."""


@dataclass(frozen=True)
class Placement:
    """What the user asked for, with `--executor` and `--address`."""

    executor: Literal["auto", "local", "ray"] = "auto"
    address: str | None = None

    def __post_init__(self) -> None:
        if self.executor == "local" and self.address:
            raise InputError("--executor local uses no cluster; leave it out, or leave --address out")

    @property
    def cluster(self) -> str | None:
        """The address of the cluster to join, if there is one."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        return address if address and address != "local" else None

    def uses_ray(self, is_large: bool) -> bool:
        gains = is_large and find_spec("ray")  # an install for scoring alone has none
        return self.executor == "ray" or (self.executor == "auto" and bool(gains or self.address or self.cluster))

    @contextmanager
    def open(self, input_bytes: int, workers: int = 1, wait_seconds: float = 30) -> Iterator[Executor]:
        """Yield the Ray executor if the options or the size of the job call for it, and otherwise the local one."""
        if self.uses_ray(is_large=input_bytes > SMALL_INPUT_BYTES or workers > 1):
            with self.open_ray(workers, wait_seconds) as executor:
                yield executor
        else:
            yield LocalExecutor()

    @contextmanager
    def open_ray(self, workers: int = 1, wait_seconds: float = 30) -> Iterator[RayExecutor]:
        """Yield a Ray executor. A cluster is joined at once; a private Ray starts lazily, so bad input fails fast."""
        with ExitStack() as stack:
            connection = Connection(self.cluster, workers, stack)
            if self.cluster:
                connection.open()
            yield RayExecutor(connection, wait_seconds)
