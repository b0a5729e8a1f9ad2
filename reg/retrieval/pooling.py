"""A sentence encoder's prompt and pooling, as sentence-transformers stores them."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers.utils import cached_file

_FILE = "pooling.json"
_MODES = {"cls_token": "cls", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean", "max_tokens": "max"}


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    """mean, max, cls or lasttoken."""
    prompt: str = ""
    """Goes before a query. Exemplars' contexts are compared with a context, so they get it too."""
    document_prompt: str = ""
    """Goes before a passage of a document."""

    @classmethod
    def of_model(cls, name: str) -> Self:
        """Read a pretrained model's settings. Raise `ValueError` for layers that REG would otherwise leave out."""
        modes = ["mean"]
        for module in _read(name, "modules.json") or ():
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling" and (config := _read(name, f"{module['path']}/config.json")):
                flags = [key.removeprefix("pooling_mode_") for key, value in config.items() if value is True]
                modes = [_MODES.get(flag, flag) for flag in flags if flag != "include_prompt"]
                modes = modes or [config.get("pooling_mode", "mean")]
            elif kind not in ("Transformer", "Normalize", "Pooling"):
                raise ValueError(f"it has a {kind} layer")
        if modes not in (["mean"], ["max"], ["cls"], ["lasttoken"]):
            raise ValueError(f"it pools by {modes}")
        settings = _read(name, "config_sentence_transformers.json") or {}
        prompts = settings.get("prompts") or {}
        if not any(prompts.values()) and re.search(r"\be5-(small|base|large)", name):  # only their cards say so
            prompts = {"query": "query: ", "passage": "passage: "}
        prompt = prompts.get(settings.get("default_prompt_name") or "query", "")
        return cls(modes[0], prompt, prompts.get("document") or prompts.get("passage", ""))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / _FILE).read_text())) if (folder / _FILE).exists() else cls()

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        """Pool `states` [texts, tokens, width], of which `mask` [texts, tokens] marks the real ones."""
        if self.mode == "max":
            return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(dim=1)
        if self.mode == "mean":
            return (states * mask[..., None]).sum(dim=1)  # the vectors are normalised afterwards
        positions = mask.argmax(dim=1) if self.mode == "cls" else mask.cumsum(dim=1).argmax(dim=1)
        return states[torch.arange(len(states)), positions]


def _read(name: str, file: str) -> Any:
    try:
        return json.loads(Path(cached_file(name, file)).read_text())
    except (OSError, TypeError):
        return None
