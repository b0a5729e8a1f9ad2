"""A finished run: immutable files, and a manifest that is written last."""

from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel, ValidationError

from reg.config import Config
from reg.errors import InputError, first_problem
from reg.storage import Location, PathLike

FORMAT = 1
MANIFEST = "manifest.json"
WORK = "work"


class Manifest(BaseModel):
    format: int
    run_id: str
    prompt_version: int
    config: Config
    data_fingerprint: str
    taggers: list[str]
    """The taggers that made the training pairs' levels."""
    terms: dict[str, str]
    """Credit and terms of the data and the models that the run came from."""
    index_version: int
    shards: list[str]
    """The index's folders, relative to the run."""
    files: dict[str, int]
    """The size in bytes of each file that replying needs, to notice an incomplete copy."""


@dataclass(frozen=True)
class Run:
    folder: Location
    manifest: Manifest

    @classmethod
    def open(cls, where: PathLike | Location) -> Self:
        folder = where if isinstance(where, Location) else Location.of(where)
        if not (folder / MANIFEST).exists():
            if (folder / WORK / "job.json").exists():
                raise InputError(f"{where}: this run is not finished; repeat its `reg train` command to resume it")
            raise InputError(f"{where}: not a run, as it has no {MANIFEST}; give the --out folder of `reg train`")
        try:
            stored = (folder / MANIFEST).read_json()
            newer = stored["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{where}: {MANIFEST} is not that of a run; give the --out folder of `reg train`"
            ) from None
        if newer:
            raise InputError(f"{where}: made by a newer REG (format {stored['format']}); upgrade reg-dialogue")
        try:
            manifest = Manifest.model_validate(stored)
        except ValidationError as error:
            raise InputError(
                f"{where}: {MANIFEST} is damaged ({first_problem(error)}); restore it from a copy"
            ) from None
        for name, size in manifest.files.items():
            if (folder / name).size() != size:
                raise InputError(f"{where}: {name} is missing or incomplete; copy the whole run again")
        return cls(folder, manifest)

    @property
    def shards(self) -> list[Location]:
        return [self.folder / name for name in self.manifest.shards]
