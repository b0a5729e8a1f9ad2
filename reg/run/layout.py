"""Where a run keeps each of its parts. The folders of a run in training are laid out in the same way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from reg.runtime.storage import Location

EXEMPLARS, KEYS = "exemplars.parquet", "keys.faiss"
"""The two files of a shard of the index."""
GGUF_MODEL = "model.gguf"


Folder = TypeVar("Folder", Location, Path)


@dataclass(frozen=True)
class _Part:
    name: str

    def __get__(self, layout: "Layout[Folder]", owner: type) -> Folder:
        return layout.folder / self.name


class Layout(Generic[Folder]):
    manifest = _Part("manifest.json")
    generator = _Part("generator")
    ctranslate2 = _Part("ctranslate2")
    gguf = _Part("gguf")
    """The ready-made run has this in the place of `ctranslate2`."""
    retriever = _Part("retriever")
    topic_encoder = _Part("topic-encoder")
    planner = _Part("planner")
    tagger = _Part("tagger")
    affect = _Part("affect")
    interlocutor = _Part("interlocutor")
    index = _Part("index")
    report = _Part("report.html")
    history = _Part("history.json")
    tensorboard = _Part("tensorboard")
    work = _Part("work")
    job = _Part("work/job.json")
    """Exists while the run is being trained."""

    def __init__(self, folder: Folder) -> None:
        self.folder: Folder = folder

    def name_of(self: "Layout[Location]", part: Location) -> str:
        """The path within the run, as the manifest has it."""
        return part.path.removeprefix(f"{self.folder.path}/")

    def sizes(self: "Layout[Location]", *parts: Location) -> dict[str, int]:
        """The size in bytes of each file in these folders, by its name within the run."""
        return {self.name_of(file): file.size() or 0 for part in parts for file in part.files()}


def shard_folder(index: Location, number: int) -> Location:
    return index / f"shard-{number:04}"
