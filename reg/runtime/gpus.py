"""Whether this machine has a GPU that torch can use and, if it has one that torch cannot, why."""

import os
import shutil
import warnings
from functools import cache

import torch

from reg.runtime.progress import say


@cache
def usable_gpus() -> int:
    """Return how many GPUs work. If one is there but does not, say so once, since the CPU then does its work."""
    if problem := gpu_problem():
        say(f"Using the CPU, since {problem}")
    return torch.cuda.device_count() if not problem and torch.cuda.is_available() else 0


def gpu_problem() -> str | None:
    """Return why a GPU that is there cannot be used, and how to mend that."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not torch.version.cuda:
        return None
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            advice = "see that nvidia-smi lists it; CUDA 13 needs driver 580 or newer"
            return shutil.which("nvidia-smi") and f"torch's CUDA {torch.version.cuda} cannot start on the GPU: {advice}"
        try:
            torch.ones(1, device="cuda").sum().item()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            return f"the GPU cannot run torch ({cause}); CUDA 13 needs a Turing card or newer"
    return None


def best_device() -> str:
    return "cuda" if usable_gpus() else "cpu"
