"""The folder of a run in progress: whose it is, and which stages are done."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from reg.attributes.model import CARD, Model
from reg.config import Config, Memory
from reg.configuring import flatten
from reg.errors import InputError
from reg.lease import Claim, leased
from reg.progress import say
from reg.run import MANIFEST, WORK, Run
from reg.storage import Location

FORMAT = 2
"""Of the work folder. Format 1 ordered the pairs in another way, so its checkpoints cannot go on."""

# These change neither the batches nor, but for rounding, the result. Data is compared by content.
_FREE_KEYS = re.compile(
    r"workers|threads|device|precision|wait_seconds|checkpoint_steps|(decoding|rerank|search|crisis|llm|serve)\..*"
    rf"|data\.(train|valid|knowledge|columns|roles|exclude)|ratings\..*|(g1|joint|tune)\.({'|'.join(Memory.model_fields)})"
)


class Workspace:
    def __init__(self, out: str | Location) -> None:
        self.run = out if isinstance(out, Location) else Location.of(out)
        self.work, self.board = self.run / WORK, self.run / "tensorboard"
        self._job, self.read = self.work / "job.json", self.work / "read"

    def __truediv__(self, name: str) -> Location:
        return self.work / name

    @property
    def finished(self) -> bool:
        return (self.run / MANIFEST).exists() or (self.run / CARD).exists()

    def check(self, config: Config, fingerprint: str | None = None) -> None:
        """Refuse a folder that holds anything but this very job."""
        if (self.run / MANIFEST).exists():
            earlier = Run.open(self.run).manifest.model_dump()
        elif self.finished and "config" in (card := Model.load(self.run).card):
            earlier = card
        elif self._job.exists():
            earlier = self._job.read_json()
        elif self.run.exists() and (not self.run.is_folder() or self.run.files()):
            raise InputError(f"{self.run}: exists and is not a run; choose a new or empty folder for --out")
        else:
            return
        if "config" not in earlier:
            return
        before = flatten(Config().model_dump()) | flatten(earlier["config"])
        for key, value in flatten(config.model_dump()).items():
            if not _FREE_KEYS.fullmatch(key) and before[key] != value:
                raise InputError(
                    f"{self.run}: holds a run with {key}={before[key]}, not {value}; "
                    "repeat its config to resume it, or choose another --out"
                )
        if fingerprint and earlier["data_fingerprint"] != fingerprint:
            raise InputError(
                f"{self.run}: holds a run on other data (data.train, data.valid, a tuned run); choose another --out"
            )

    @contextmanager
    def held(self, tidy: bool = True) -> Iterator[Claim]:
        """For one job at a time. One that is refused before it has begun leaves nothing."""
        is_new = not self.run.exists()
        try:
            with leased(self.run) as claim:
                if self.finished:
                    raise InputError(f"{self.run}: another command has just completed a run here")
                if not self._job.exists():
                    self._job.write_json({"format": FORMAT})
                try:
                    yield claim
                except InputError:
                    if "config" not in self._job.read_json():
                        self.work.delete()
                    raise
                if tidy:
                    self.tidy()
        finally:
            if is_new and not self.run.children(hidden=True):
                self.run.delete()

    def begin(self, config: Config, fingerprint: str) -> str:
        """Bind the folder to this config and data, and give the run's id."""
        self.check(config, fingerprint)
        if (job := self._job.read_json()).get("format") != FORMAT:
            say(f"{self.run} was begun by an earlier REG, whose checkpoints cannot go on; starting over")
            for place in set(self.work.children()) - {self._job, self.read}:
                place.delete()
            job = {"format": FORMAT}
        if "config" not in job:
            job |= {"run_id": uuid.uuid4().hex[:12], "config": config.model_dump(), "data_fingerprint": fingerprint}
            self._job.write_json(job)
        return str(job["run_id"])

    def tidy(self) -> None:
        if self._job.exists():
            self.work.delete()

    def done(self, stage: str) -> bool:
        return self._record(stage).exists() and self._job.read_json().get("format") == FORMAT

    def result(self, stage: str) -> Any:
        return self._record(stage).read_json()

    def once(self, stage: str, do: Callable[[], Any]) -> Any:
        """Run a stage unless an earlier attempt completed it, and give its result, which must suit JSON."""
        if not self.done(stage):
            self._record(stage).write_json(do())
        return self.result(stage)

    def _record(self, stage: str) -> Location:
        return self.work / "done" / f"{stage}.json"
