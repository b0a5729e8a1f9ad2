"""A pass over data on Ray Data: a pool of actors makes numbered parts, and a repeated pass makes only the missing ones.

Each part is written under its own name by the actor that made it. Ray Data's writer would append to an earlier
attempt's output and lose the order.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from reg.cluster import Crew
from reg.progress import bar
from reg.storage import Location

PART_PAIRS = 2048
Maker = Callable[[int], object]


def part(folder: Location, number: int) -> Location:
    return folder / f"part-{number:05}.parquet"


def write_parts(pairs: pa.Table, folder: Location, first: int = 0) -> list[int]:
    """Split pairs into parts, and give their sizes."""
    tables = [pairs.slice(start, PART_PAIRS) for start in range(0, len(pairs), PART_PAIRS)]
    for number, table in enumerate(tables, first):
        part(folder, number).write_table(table)
    return [len(table) for table in tables]


class _Actor:
    def __init__(self, start: Callable[[], Maker], threads: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self._make = start()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        for number in batch["item"]:
            self._make(int(number))
        return batch


def run_pass(
    label: str, start: Callable[[], Maker], outputs: Sequence[Location], sizes: Sequence[int], crew: Crew
) -> None:
    """Have `outputs[n]` made by `maker(n)`, where each actor gets its maker from `start()`. `sizes` are in pairs."""
    import ray.data

    missing = [number for number, output in enumerate(outputs) if not output.exists()]
    if not missing:
        return
    made = ray.data.from_items(missing, override_num_blocks=len(missing)).map_batches(
        _Actor,
        fn_constructor_args=(start, crew.threads),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=min(crew.size, len(missing))),
        num_cpus=crew.threads,
        num_gpus=crew.gpus,
    )
    with bar(label, sum(sizes), "pairs", done=sum(sizes) - sum(sizes[number] for number in missing)) as progress:
        for batch in made.iter_batches(batch_size=None, prefetch_batches=0):
            progress.update(sum(sizes[number] for number in batch["item"]))
