"""A finished run: files that never change, and a manifest that is written last."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic import ValidationError

from reg.config.emotions import DIMENSIONS
from reg.config.loading import load_reply_config
from reg.config.replying import ReplyConfig
from reg.config.schema import TrainingConfig
from reg.config.tuning import Method
from reg.errors import InputError, first_problem
from reg.run.layout import EXEMPLARS, Layout
from reg.run.manifest import FORMAT, REDACTION, Manifest
from reg.run.migrations import migrate_manifest
from reg.runtime.storage import Location, PathLike


@dataclass(frozen=True)
class Run:
    folder: Location
    manifest: Manifest

    @classmethod
    def open(cls, where: PathLike | Location) -> Self:
        """Open a run of any released format, and check that its files are all there."""
        folder = where if isinstance(where, Location) else Location.of(where)
        manifest = _read_manifest(Layout(folder), str(where))
        for name, size in manifest.files.items():
            if (folder / name).size() != size:
                if _read_manifest(Layout(folder), str(where)) != manifest:  # `reg index` has just replaced a shard
                    return cls.open(where)
                raise InputError(f"{where}: {name} is missing or incomplete; copy the whole run again")
        return cls(folder, manifest)

    def write_manifest(self) -> None:
        self.layout.manifest.write_json(self.manifest.model_dump())

    @property
    def layout(self) -> Layout[Location]:
        return Layout(self.folder)

    @property
    def shards(self) -> list[Location]:
        return [self.folder / name for name in self.manifest.shards]

    @property
    def exemplar_files(self) -> list[Location]:
        return [shard / EXEMPLARS for shard in self.shards]

    @property
    def index_bytes(self) -> int:
        return sum(self.layout.sizes(*self.shards).values())

    @property
    def generator_bytes(self) -> int:
        """The generator's size as it is stored for decoding, with a byte or less for each parameter."""
        return sum(self.layout.sizes(self.layout.ctranslate2, self.layout.gguf).values())

    @property
    def config(self) -> TrainingConfig:
        return self.manifest.config

    def reply_config(self, overrides: Mapping[str, Any] | None = None) -> ReplyConfig:
        config = load_reply_config(self.manifest.config, overrides or {})
        if config.rerank.reverse:
            self._check_was_tuned("affect", "rerank.reverse")
        return config

    @property
    def has_generator(self) -> bool:
        return self.config.task == "replies"

    @cached_property
    def has_chat_model(self) -> bool:
        return self.has_generator and not (self.layout.generator / "config.json").read_json().get("is_encoder_decoder")

    @property
    def needs_redaction(self) -> bool:
        """Whether its index and generator may hold personal details that today's redactor would have removed."""
        return self.config.data.redact and self.manifest.redaction < REDACTION

    def was_tuned(self, method: Method) -> bool:
        return any(tuning.method == method for tuning in self.manifest.tunings)

    def check_can_reply(self, has_llm: bool) -> None:
        if not (has_llm or self.has_generator):
            raise InputError(f"{self.folder}: has a retriever and no generator; add --llm-url and --llm-model")

    def check_can_steer(self, steering: Mapping[str, Any], has_llm: bool) -> None:
        """An LLM needs no tuning to be asked for an emotion."""
        if not has_llm and steering.keys() & set(DIMENSIONS):
            self._check_was_tuned("affect", "emotion")

    def check_can_search(self, has_llm: bool) -> None:
        """A chat model can read a passage as it is. An encoder-decoder must have learnt to."""
        if not (has_llm or self.has_chat_model):
            self._check_was_tuned("search", "search")

    def _check_was_tuned(self, method: Method, option: str) -> None:
        """The message names no path, since the service passes it on."""
        if not self.was_tuned(method):
            raise InputError(f"{option}: this run has no {method}; add it with `reg tune RUN {method} --out NEW_RUN`")


def _read_manifest(layout: Layout[Location], where: str) -> Manifest:
    name = layout.manifest.name
    if not layout.manifest.exists():
        if layout.job.exists():
            raise InputError(
                f"{where}: this run is not finished; repeat its `reg train` or `reg tune` command to resume it"
            )
        raise InputError(f"{where}: not a run, as it has no {name}; give the --out folder of `reg train`")
    try:
        stored = migrate_manifest(layout.manifest.read_json())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{where}: {name} is not that of a run; give the --out folder of `reg train`") from None
    if stored["format"] > FORMAT:
        raise InputError(f"{where}: made by a newer REG (format {stored['format']}); upgrade reg-dialogue")
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{where}: {name} is damaged ({first_problem(error)}); restore it from a copy") from None
