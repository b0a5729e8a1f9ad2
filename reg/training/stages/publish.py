"""The last stage, which assembles the run from the work folder and writes its manifest last."""

from collections.abc import Callable, Mapping
from typing import Any

from reg.generation.engines.ctranslate2_engine import convert
from reg.run.layout import Layout
from reg.run.manifest import FORMAT, Manifest
from reg.run.run import Run
from reg.runtime.lease import Lease
from reg.runtime.storage import Location
from reg.training.loop import History

Reporter = Callable[[Location, Location, str, Location | None], str | None]
"""Writes a finished run's report, and returns its verdict if it has one.

It is given the run's folder, its validation pairs, a device, and the folder with the generator that it started from.
"""


def publish(
    layout: Layout[Location],
    parts: Mapping[Location, Location],
    index: Location,
    facts: Mapping[str, Any],
    history: dict[str, History],
    lease: Lease,
) -> None:
    """Copy the models and the index into the run, then write its history and manifest.

    `parts` maps each folder of the run to its source, and `facts` holds the manifest's other fields.
    """
    first_index = layout.index / "1"
    for target, source in {**parts, first_index: index}.items():
        source.copy_to(target)
    if layout.generator in parts:
        convert(parts[layout.generator], layout.ctranslate2)
    for_replying = [part for part in (*parts, first_index, layout.ctranslate2) if part != layout.interlocutor]
    manifest = Manifest(
        format=FORMAT,
        index_version=1,
        shards=[layout.name_of(first_index / shard.name) for shard in index.children()],
        files=layout.sizes(*for_replying),
        **facts,
    )
    layout.history.write_json(history)
    lease.check()
    Run(layout.folder, manifest).write_manifest()
