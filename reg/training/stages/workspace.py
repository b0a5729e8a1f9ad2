"""The folder of a run in progress: which job it belongs to, and which stages are done."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from reg.attributes.tagger_model import CARD, TaggerModel
from reg.config.loading import flatten
from reg.config.replying import ReplyConfig
from reg.config.schema import Config, TrainingConfig
from reg.config.training import Memory
from reg.errors import InputError, JobError
from reg.run.layout import Layout
from reg.run.manifest import REDACTION
from reg.run.run import Run
from reg.runtime.lease import Lease, leased
from reg.runtime.storage import Location

FORMAT = 3
"""The version of the work folder's format."""

_REPLY_SECTIONS = ReplyConfig.model_fields.keys() - TrainingConfig.model_fields.keys()
# Config keys that may differ when a job resumes, since they change neither the batches nor, except for rounding, the
# result. The data keys are among them because data is compared by content.
_CHANGEABLE_KEYS = re.compile(
    rf"workers|threads|device|precision|wait_seconds|checkpoint_steps|({'|'.join(_REPLY_SECTIONS)})\..*"
    rf"|data\.(train|valid|knowledge|columns|roles|exclude)|ratings\..*|(g1|joint|tune)\.({'|'.join(Memory.model_fields)})"
)


class Workspace:
    """A run's folder and its work folder. `workspace / name` is a path in the work folder."""

    def __init__(self, out: str | Location) -> None:
        self.run = out if isinstance(out, Location) else Location.of(out)
        self.layout = Layout(self.run)
        self.work = self.layout.work
        self.read = self.work / "read"
        self._job_file = self.layout.job

    def __truediv__(self, name: str) -> Location:
        return self.work / name

    @property
    def finished(self) -> bool:
        """Whether the folder holds a complete run or tagger."""
        return self.layout.manifest.exists() or (self.run / CARD).exists()

    def check(self, config: Config, fingerprint: str | None = None) -> None:
        """Raise InputError if the folder holds anything but a job with this config and data fingerprint."""
        if self.layout.manifest.exists():
            earlier = Run.open(self.run).manifest.model_dump()
        elif self.finished and "config" in (card := TaggerModel.load(self.run).card):
            earlier = card
        elif self._job_file.exists():
            earlier = self._job_file.read_json()
            if earlier.get("format") != FORMAT:
                raise InputError(
                    f"{self.run}: another version of REG began this run; delete it, or choose another --out"
                )
        elif self.run.exists() and (not self.run.is_folder() or self.run.files()):
            raise InputError(f"{self.run}: exists and is not a run; choose a new or empty folder for --out")
        else:
            return
        if "config" not in earlier:
            return
        earlier_config = flatten(Config().model_dump()) | flatten(earlier["config"])
        for key, value in flatten(config.model_dump()).items():
            if not _CHANGEABLE_KEYS.fullmatch(key) and earlier_config[key] != value:
                raise InputError(
                    f"{self.run}: holds a run with {key}={earlier_config[key]}, not {value}; "
                    "repeat its config to resume it, or choose another --out"
                )
        if fingerprint and earlier["data_fingerprint"] != fingerprint:
            raise InputError(
                f"{self.run}: holds a run on other data (data.train, data.valid, a tuned run); choose another --out"
            )

    @contextmanager
    def locked(self, tidy: bool = True) -> Iterator[Lease]:
        """Lock the folder, so that one job uses it at a time. A job that is refused before `begin` leaves no files."""
        is_new = not self.run.exists()
        try:
            with leased(self.run) as lease:
                if self.finished:
                    raise InputError(f"{self.run}: another command has just completed a run here")
                if not self._job_file.exists():
                    self._job_file.write_json({"format": FORMAT})
                try:
                    yield lease
                except InputError:
                    if "config" not in self._job_file.read_json():
                        self.work.delete()
                    raise
                except JobError:
                    if tidy and self.finished:  # only the report failed
                        self.tidy()
                    raise
                if tidy:
                    self.tidy()
        finally:
            if is_new and not self.run.children(hidden=True):
                self.run.delete()

    def begin(self, config: Config, fingerprint: str) -> str:
        """Bind the folder to this config and data, and return the run's id."""
        self.check(config, fingerprint)
        job = self._job_file.read_json()
        if "config" not in job:
            job |= {"run_id": uuid.uuid4().hex[:12], "config": config.model_dump(), "data_fingerprint": fingerprint}
            job["redaction"] = REDACTION * config.data.redact
            self._job_file.write_json(job)
        return str(job["run_id"])

    @property
    def redaction(self) -> int:
        """The version of the redactor that this job began with, or 1 if the job file does not record it."""
        return int(self._job_file.read_json().get("redaction", 1))

    def tidy(self) -> None:
        """Delete the work folder, if a job created it."""
        if self._job_file.exists():
            self.work.delete()

    def done(self, stage: str) -> bool:
        return self._result_file(stage).exists()

    def result(self, stage: str) -> Any:
        return self._result_file(stage).read_json()

    def run_once(self, stage: str, do: Callable[[], Any]) -> Any:
        """Run a stage unless an earlier attempt completed it, and return its JSON-serialisable result."""
        if not self.done(stage):
            self._result_file(stage).write_json(do())
        return self.result(stage)

    def _result_file(self, stage: str) -> Location:
        return self.work / "done" / f"{stage}.json"
