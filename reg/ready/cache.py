"""Finds the ready-made run in the user's cache, and has it built there on first use."""

import hashlib
import os
import re
from pathlib import Path

import pooch

from reg import samples
from reg.config.loading import load_config
from reg.config.schema import Config
from reg.config.training import READY
from reg.errors import InputError
from reg.run.layout import Layout
from reg.run.manifest import FORMAT
from reg.run.run import Run
from reg.runtime.lease import leased
from reg.runtime.storage import Location, PathLike

_PATIENCE_SECONDS = 3600
"""How long to wait for another process that is building the same run, download included."""
_UNTRAINED = [
    # A more distant exemplar takes seconds to read, and makes no reply better.
    "prompt.min_similarity=0.55",
    "prompt.plain_instruction=You are a warm, friendly AI with no body or past, and no access to accounts. Reply in "
    "two short, casual sentences. Answer any question directly, or suggest where to ask. Otherwise react to what they "
    "said, and ask about it. Assume nothing that they have not told you.",
]
"""Settings beside the preset's. A run that is trained on from here has learnt one prompt, and does without them."""


def open_run(where: PathLike | None, model: str | None = None, needs_generator: bool = True) -> Run:
    """Open the run at `where`, or else the ready-made one. `model` names a chat model to take the default's place."""
    if model and not needs_generator:
        raise InputError("--model and --llm-url both say who writes the replies; give one of them")
    if where is not None and os.fspath(where) != READY:
        if model:
            raise InputError(f"{where}: has its own generator; leave out --model, or the run")
        return Run.open(where)
    config = _config(model, needs_generator)
    folder = _folder(config)
    if not Layout(folder).manifest.exists():
        from reg.ready.build import build

        with leased(folder, _PATIENCE_SECONDS) as lease:
            if not Layout(folder).manifest.exists():
                build(config, folder, lease)
    try:
        return Run.open(folder)
    except InputError:
        raise InputError(f"{folder}: the ready-made run is damaged; delete this folder, and it is made again") from None


def _config(model: str | None, needs_generator: bool) -> Config:
    if not needs_generator:
        return load_config("ready", ["task=retriever"])
    if not model:
        return load_config("ready", _UNTRAINED)
    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    return load_config("ready", [*_UNTRAINED, f"g1.model={name}"])


def _folder(config: Config) -> Location:
    """Return a folder whose name changes with whatever the run is made from, so that an upgrade makes it anew."""
    digest = hashlib.sha256(f"{FORMAT} {config.model_dump_json()}".encode() + samples.EXEMPLARS.read_bytes())
    label = "retriever" if config.task == "retriever" else re.sub(r"\W+", "-", Path(config.g1.model).name)
    return Location.of(pooch.os_cache("reg") / "ready" / f"{label}-{digest.hexdigest()[:12]}")
