"""Downloading a model from the Hugging Face hub, once, with a progress bar."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tqdm import tqdm

from reg.errors import InputError, JobError
from reg.runtime.progress import say

_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "README.md"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "consolidated*"]


@dataclass(frozen=True)
class HubModel:
    name: str
    """Its name on the hub, or a folder."""
    revision: str | None = None

    def download(self) -> str:
        """Return the folder that holds the model. A cached one is used without a network."""
        if Path(self.name).is_dir():
            return self.name
        options: dict[str, Any] = {"revision": self.revision, "allow_patterns": _FILES}
        with suppress(OSError, ValueError):
            cached = Path(snapshot_download(self.name, local_files_only=True, **options))
            if _is_complete(cached):
                return str(cached)
        say(f"Downloading {self.name}")
        try:
            folder = snapshot_download(self.name, ignore_patterns=_OTHER_FORMATS, tqdm_class=_Bar, **options)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self.name}: cannot be downloaded ({type(error).__name__}); check its name, the network, the free "
                "space and, for a gated model, HF_TOKEN. A repeated command goes on where this one stopped"
            ) from None
        if not _is_complete(Path(folder)):
            raise JobError(f"{self.name}: has no safetensors weights or no tokenizer, or the hub cannot be reached")
        return str(folder)


def _is_complete(folder: Path) -> bool:
    """Return whether a download was finished. Each file appears only when whole, and shards say how many they are."""
    weights = list(folder.glob("*.safetensors"))
    shards = [int(count) for file in weights if (count := file.stem.partition("-of-")[2]).isdecimal()]
    has_texts = all(any(folder.glob(pattern)) for pattern in ("config.json", "tokenizer*"))
    return has_texts and len(weights) >= max(shards, default=1)


class _Bar(tqdm):
    """Shows the bytes downloaded, even though the commands turn the hub's other bars off."""

    def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
        interval = 0.2 if sys.stderr.isatty() else 30
        super().__init__(*arguments, **options | {"disable": options.get("unit") != "B", "mininterval": interval})


READY_BASE = HubModel("HuggingFaceTB/SmolLM2-1.7B-Instruct", "31b70e2e869a7173562077fd711b654946d38674")
"""The chat model that the bundled adapter was trained on."""
