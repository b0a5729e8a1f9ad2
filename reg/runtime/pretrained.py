"""Hugging Face models: loading them, their licences, and the precision that they run in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub import metadata_load
from safetensors import SafetensorError
from transformers.utils import cached_file

from reg.config.training import READY, Precision
from reg.errors import InputError
from reg.runtime.hub import READY_BASE, HubModel


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars and notices while REG loads its own models, and then restore them."""
    verbosity = transformers.logging.get_verbosity()
    has_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if has_bars:
            transformers.logging.enable_progress_bar()


@contextmanager
def loading(key: str, name: str, kind: str) -> Iterator[None]:
    """Turn a failure to load the model that the config's `key` names into a one-line InputError."""
    try:
        with quiet_transformers():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")
        raise InputError(
            f"{key}: cannot load {name!r} ({reason}); give a Hugging Face name or folder of {kind}"
        ) from None


def model_and_tokenizer(auto_class: Any, name: str, dtype: Any = torch.float32) -> tuple[Any, Any]:
    """Load both, and refuse missing weights or a missing vocabulary, which transformers would silently make up."""
    model, loading_info = auto_class.from_pretrained(name, dtype=dtype, output_loading_info=True)
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(f"it lacks weights such as {missing[0]}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 5 or tokenizer.pad_token is None:
        raise ValueError("it has no tokenizer, or one without a padding token")
    return model, tokenizer


def licence_of(name: str) -> str:
    """Return the licence stated on the model's card."""
    model = READY_BASE if name == READY else HubModel(name)
    try:
        card: dict[str, Any] = metadata_load(cached_file(model.name, "README.md", revision=model.revision)) or {}
    except (OSError, TypeError, ValueError):
        card = {}
    return str(card.get("license", "not stated on its card"))


def uses_bf16(device: torch.device, precision: Precision) -> bool:
    """Return whether to use bf16. It halves the time of matrix products in hardware, but is far slower if emulated."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager:
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(device, precision))
