"""A finished run: immutable files, and a manifest that is written last."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from reg.attributes.emotions import DIMENSIONS
from reg.config import AT_REPLY_TIME, Config, Method
from reg.configuring import flatten, validated
from reg.errors import InputError, first_problem
from reg.storage import Location, PathLike

FORMAT = 3
"""Each format has only added keys, whose defaults describe the earlier runs, so those open as they are."""
MANIFEST = "manifest.json"
WORK = "work"


class Tuning(BaseModel):
    method: Method
    of_run: str
    """The id of the run that it started from."""
    intention: str | None = None
    """What the replies were tuned to bring the user to. It is only ever shown, even if it names a function."""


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
    removed: list[str] = []
    """The ids of conversations that were taken out of the index, and must stay out."""
    removed_digests: list[str] = []
    """To know those conversations under other ids."""
    tunings: list[Tuning] = []
    """Each `reg tune` that led to this run, the earliest first."""

    @property
    def intention(self) -> str | None:
        return "; ".join(one.intention for one in self.tunings if one.intention) or None


@dataclass(frozen=True)
class Run:
    folder: Location
    manifest: Manifest

    @classmethod
    def open(cls, where: PathLike | Location) -> Self:
        folder = where if isinstance(where, Location) else Location.of(where)
        if not (folder / MANIFEST).exists():
            if (folder / WORK / "job.json").exists():
                raise InputError(
                    f"{where}: this run is not finished; repeat its `reg train` or `reg tune` command to resume it"
                )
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
                if (folder / MANIFEST).read_json() != stored:  # `reg index` has just replaced a shard
                    return cls.open(where)
                raise InputError(f"{where}: {name} is missing or incomplete; copy the whole run again")
        return cls(folder, manifest)

    def config_with(self, overrides: Mapping[str, Any]) -> Config:
        if other := next((key for key in overrides if not key.startswith(AT_REPLY_TIME)), None):
            raise InputError(
                f"{other}: a finished run takes only decoding keys, such as decoding.temperature=0.7, "
                "and those of rerank, search, crisis, llm and serve"
            )
        cap = {"llm.max_tokens": overrides["decoding.max_tokens"]} if "decoding.max_tokens" in overrides else {}
        config = validated(Config, flatten(self.manifest.config.model_dump()) | cap | dict(overrides))
        if config.rerank.reverse:
            self.check_was_tuned("affect", "rerank.reverse")
        return config

    @property
    def has_generator(self) -> bool:
        return self.manifest.config.task == "replies"

    def check_can_reply(self, has_llm: bool) -> None:
        if not (has_llm or self.has_generator):
            raise InputError(f"{self.folder}: has a retriever and no generator; add --llm-url and --llm-model")

    def was_tuned(self, method: Method) -> bool:
        return any(one.method == method for one in self.manifest.tunings)

    def check_was_tuned(self, method: Method, wish: str) -> None:
        """The message names no path, since the service passes it on."""
        if not self.was_tuned(method):
            raise InputError(f"{wish}: this run has no {method}; add it with `reg tune RUN {method} --out NEW_RUN`")

    def check_request(self, request: Mapping[str, Any], has_llm: bool) -> None:
        """An LLM needs no tuning to be asked for an emotion."""
        if not has_llm and request.keys() & set(DIMENSIONS):
            self.check_was_tuned("affect", "emotion")

    def check_can_search(self, has_llm: bool) -> None:
        if not has_llm:
            self.check_was_tuned("search", "search")

    @property
    def shards(self) -> list[Location]:
        return [self.folder / name for name in self.manifest.shards]
