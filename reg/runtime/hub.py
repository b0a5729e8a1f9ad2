"""Downloading a model from the Hugging Face hub, once, with a progress bar."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, model_info, try_to_load_from_cache
from tqdm import tqdm

from reg.errors import InputError
from reg.runtime.progress import say

_SUFFIXES = (".json", ".txt", ".model", ".jinja", "README.md", ".safetensors")


@dataclass(frozen=True)
class HubModel:
    name: str
    """Its name on the hub, or a folder."""
    revision: str | None = None

    def download(self) -> str:
        """Return the folder that holds the model. A cached one is used without a network."""
        if Path(self.name).is_dir():
            return self.name
        try:
            if cached := self._cached():
                return str(cached)
            folder = self._download_files()
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{self.name}: cannot be downloaded ({type(error).__name__}); check its name, the network, the free "
                "space and, for a gated model, HF_TOKEN"
            ) from None
        if not _is_complete(folder):
            raise InputError(f"{self.name}: has no safetensors weights or no tokenizer; name another model")
        return str(folder)

    def availability(self) -> str:
        """Say whether the model is here or can be downloaded, or raise the hub's error. No weights are fetched."""
        if Path(self.name).is_dir() or self._cached():
            return "on this machine"
        get_hf_file_metadata(hf_hub_url(self.name, "config.json", revision=self.revision))
        return "can be downloaded"

    def _cached(self) -> Path | None:
        config = try_to_load_from_cache(self.name, "config.json", revision=self.revision)
        return Path(config).parent if isinstance(config, str) and _is_complete(Path(config).parent) else None

    def _download_files(self) -> Path:
        """Fetch a file at a time, as transformers does, which more mirrors allow than a snapshot. Weights come last."""
        folder = Path(hf_hub_download(self.name, "config.json", revision=self.revision)).parent
        say(f"Downloading {self.name}")
        names = [file.rfilename for file in model_info(self.name).siblings or ()]
        for suffix in _SUFFIXES:
            for name in filter(_is_needed, names):
                if name.endswith(suffix):
                    hf_hub_download(self.name, name, revision=folder.name, tqdm_class=_Bar)
        return folder


def _is_needed(name: str) -> bool:
    """Other folders, and files named consolidated, hold the same weights in other formats."""
    return ("/" not in name or "Pooling/" in name) and not name.startswith("consolidated")


def _is_complete(folder: Path) -> bool:
    """Return whether a download was finished. Each file appears only when whole, and shards say how many they are."""
    weights = list(folder.glob("*.safetensors"))
    shards = [int(count) for file in weights if (count := file.stem.partition("-of-")[2]).isdecimal()]
    return any(folder.glob("tokenizer*")) and len(weights) >= max(shards, default=1)


class _Bar(tqdm):
    """Shows a large file's progress, even though the commands turn the hub's other bars off."""

    def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
        is_shown = (options.get("total") or 0) > 10**7 and not str(name).endswith(".transfer")
        interval = 0.2 if sys.stderr.isatty() else 30
        super().__init__(*arguments, **options | {"disable": not is_shown, "mininterval": interval, "maxinterval": 60})


READY_BASE = HubModel("ibm-granite/granite-3.3-2b-instruct", "707f574c62054322f6b5b04b6d075f0a8f05e0f0")
"""The ready-made run's chat model."""
