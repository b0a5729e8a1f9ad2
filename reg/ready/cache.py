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
_UNTUNED_INSTRUCTION = """\
You are an AI who listens like a close, perceptive friend. You have no body, family or past, and cannot act for anyone.
Reply to the person's last message in two short, casual sentences, under 35 words. First say, in your own plain words, \
what is hard or lovely about their particular situation. Then ask one natural question about it. Never guess at facts, \
and use no stock phrases such as "I'm sorry to hear", "It's understandable" or "It sounds like". Give no advice, \
unless they ask a question: then answer it directly and honestly.

Replies in the right manner:
"They gave my shift to the new guy and nobody told me." -> Ouch, finding out after the fact stings almost more than \
losing the shift. Has anyone explained why?
"I finally passed my driving test!" -> Congratulations! That "finally" tells me you really earned this one. Where are \
you driving first?
"I keep smiling at work but I'm running on empty." -> Keeping that smile up all day must take the little energy you \
have left. How long has it been like this?
"lol my cat sat on the cake" -> Oh no, the cat has claimed it! Was any of it worth saving?"""
"""Takes the adapter's place for any other chat model. The engine reads it only once, so its length costs little."""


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
        return load_config("ready")
    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    return load_config("ready", [f"g1.model={name}", f"prompt.instruction={_UNTUNED_INSTRUCTION}"])


def _folder(config: Config) -> Location:
    """Return a folder whose name changes with whatever the run is made from, so that an upgrade makes it anew."""
    digest = hashlib.sha256(f"{FORMAT} {config.model_dump_json()}".encode())
    for file in (samples.EXEMPLARS, *sorted(samples.ADAPTER.iterdir())):
        digest.update(file.read_bytes())
    label = "retriever" if config.task == "retriever" else re.sub(r"\W+", "-", Path(config.g1.model).name)
    return Location.of(pooch.os_cache("reg") / "ready" / f"{label}-{digest.hexdigest()[:12]}")
