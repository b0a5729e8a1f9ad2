"""Where CTranslate2 can run. It needs CUDA 12's cuBLAS, which torch does not bring, and some builds have no CUDA."""

import ctypes
import sysconfig
from functools import cache
from pathlib import Path

import ctranslate2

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
