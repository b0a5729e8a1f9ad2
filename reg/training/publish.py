"""The last stage: the run is put together from the work folder, and its manifest is written last."""

from collections.abc import Mapping
from typing import Any

from reg.evaluation.report import write_report
from reg.generation import prompt
from reg.generation.engines import convert
from reg.lease import Claim
from reg.run import FORMAT, MANIFEST, Manifest, Run
from reg.storage import Location
from reg.training.loop import History


def publish(
    folder: Location,
    parts: Mapping[str, Location],
    facts: Mapping[str, Any],
    history: dict[str, History],
    valid: Location,
    claim: Claim,
    device: str,
) -> None:
    """`parts` are the folders to copy, by their place in the run, and `facts` the manifest's other fields."""
    for name, source in parts.items():
        source.copy_to(folder / name)
    if "generator" in parts:
        convert(parts["generator"], folder / "ctranslate2")
    files = [file for name in sorted({*parts, "ctranslate2"} - {"interlocutor"}) for file in (folder / name).files()]
    manifest = Manifest(
        format=FORMAT,
        prompt_version=prompt.VERSION,
        index_version=1,
        shards=[f"index/1/{shard.name}" for shard in parts["index/1"].children()],
        files={file.path.removeprefix(f"{folder.path}/"): file.size() or 0 for file in files},
        **facts,
    )
    (folder / "history.json").write_json(history)
    write_report(Run(folder, manifest), history, valid.read_table(), device)
    claim.check()
    (folder / MANIFEST).write_json(manifest.model_dump())
