"""Where the engines can run. CTranslate2 needs CUDA 12's cuBLAS, which torch lacks, and some builds have no CUDA."""

import ctypes
import sysconfig
from functools import cache
from pathlib import Path

import ctranslate2
import torch

from reg.errors import InputError
from reg.runtime.progress import say

_LIBRARIES = ("libcublasLt.so.12", "libcublas.so.12")


@cache
def working_device(wanted: str) -> str:
    """Return the wanted device if CTranslate2 works there, and otherwise the CPU."""
    if wanted == "cpu":
        return wanted
    if not ctranslate2.get_cuda_device_count():
        say("Replies are written on the CPU, since CTranslate2 finds no GPU; decoding.engine=torch uses torch's")
        return "cpu"
    folder = Path(sysconfig.get_path("purelib"), "nvidia/cublas/lib")
    try:
        for name in _LIBRARIES:
            ctypes.CDLL(str(folder / name) if (folder / name).exists() else name, ctypes.RTLD_GLOBAL)
    except OSError:
        say("Replies are written on the CPU; for the GPU, run: pip install nvidia-cublas-cu12")
        return "cpu"
    return wanted


def check_llama_can_run() -> None:
    """Refuse an x86-64 CPU without AVX2, on which llama.cpp would kill the process."""
    if not torch.cpu.get_capabilities().get("avx2", True):
        raise InputError(
            "the ready-made run needs a CPU with AVX2; add --model HuggingFaceTB/SmolLM2-1.7B-Instruct, which does not"
        )
