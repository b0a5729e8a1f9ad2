"""The checks of `reg doctor`. Each gives a finding, and the failure of one does not stop the others."""

import platform
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import constants

from reg.config.loading import load_config
from reg.doctor import devices
from reg.errors import InputError, JobError
from reg.generation.engines.devices import check_llama_can_run
from reg.runtime.executor import Executor
from reg.runtime.gpus import gpu_problem
from reg.runtime.hub import READY_BASE, HubModel
from reg.runtime.progress import printable
from reg.runtime.storage import Location

_PACKAGES = ("reg-dialogue", "ray", "torch", "transformers", "ctranslate2", "xllamacpp")
_GIGABYTE = 10**9
_DISK_GB, _SHARED_MEMORY_GB = 10, 0.3
_ON_A_DEVICE = {
    "training": (devices.training, "see docs/training.md#gpus, or train with device=cpu"),
    "replies": (devices.engines, "run `make install-gpu` for a GPU, or set CUDA_VISIBLE_DEVICES= to use the CPU"),
    "search": (devices.search, "uninstall faiss-cpu and faiss-gpu, and then install one of them"),
}


class Finding(NamedTuple):
    check: str
    is_ok: bool
    detail: str
    """What was found and, for a failure, how to mend it."""


def examine(executor: Executor, out: Location, workers: int) -> Iterator[Finding]:
    """Check every node, then the storage at `out`, then every GPU or else that many workers, and then the models."""
    nodes = executor.on_each_node(_examine_node)
    yield same_versions([versions for versions, _ in nodes])
    yield from (finding for _, findings in nodes for finding in findings)
    scratch = out / f".doctor-{uuid.uuid4().hex}"
    is_new = False
    with suppress(OSError):
        is_new = not out.exists()
    advice = "name with --out a URI or a folder that every node can write to"
    yield (storage := _attempt("storage", partial(_storage, executor, scratch), advice))
    try:
        if storage.is_ok:
            yield from _examine_workers(executor, scratch, workers)
    finally:
        with suppress(OSError):
            scratch.delete()
            if is_new and not out.children(hidden=True):
                out.delete()
    for model in (READY_BASE, HubModel(load_config("ready").retriever.model)):
        yield _attempt(model.name, model.availability, "check the network, HF_ENDPOINT and HF_HUB_OFFLINE")


def same_versions(nodes: Sequence[dict[str, str]]) -> Finding:
    found = {name: sorted({node[name] for node in nodes}) for name in nodes[0]} if nodes else {}
    differing = {name: versions for name, versions in found.items() if len(versions) > 1}
    listed = ", ".join(f"{name} {' and '.join(versions)}" for name, versions in (differing or found).items())
    return Finding("versions", not differing, f"{listed}; install the same on every node" if differing else listed)


def _attempt(check: str, probe: Callable[[], str], advice: str) -> Finding:
    try:
        return Finding(check, True, probe())
    except Exception as error:
        return Finding(check, False, f"{printable(str(error) or type(error).__name__)}; {advice}")


def _examine_node() -> tuple[dict[str, str], list[Finding]]:
    host = socket.gethostname()
    places: list[tuple[str, str, float, str]] = [
        ("TMPDIR", tempfile.gettempdir(), _DISK_GB, "make room, or set TMPDIR"),
        ("model cache", constants.HF_HUB_CACHE, _DISK_GB, "make room, or set HF_HOME"),
    ]
    if Path("/dev/shm").is_dir():
        places.append(("shared memory", "/dev/shm", _SHARED_MEMORY_GB, "give the container more, as by --shm-size"))
    findings = [
        _attempt(f"{host}: {name}", partial(_room, path, least), advice) for name, path, least, advice in places
    ]
    if problem := gpu_problem():
        findings.append(Finding(f"{host}: GPU", False, problem))
    try:
        check_llama_can_run()
    except InputError as error:
        findings.append(Finding(f"{host}: CPU", False, str(error)))
    versions = {name: version(name).partition("+")[0] for name in _PACKAGES}  # a CPU's torch may stand beside a GPU's
    return {"Python": platform.python_version()} | versions, findings


def _room(path: str, least_gb: float) -> str:
    existing = next(folder for folder in (Path(path), *Path(path).parents) if folder.exists())
    free_gb = shutil.disk_usage(existing).free / _GIGABYTE
    if free_gb < least_gb:
        raise JobError(f"{path} has {free_gb:.1f} GB free, and should have {least_gb}")
    return f"{free_gb:.0f} GB free"


def _storage(executor: Executor, scratch: Location) -> str:
    (file := scratch / "written").write_bytes(b"written")
    if not executor.can_reach([file]):
        raise JobError(f"not every node sees {scratch.parent}")
    return str(scratch.parent)


def _examine_workers(executor: Executor, scratch: Location, workers: int) -> list[Finding]:
    """Start the workers as training does. They leave their findings in `scratch`."""

    def run() -> str:
        gpus = sum(node.gpus for node in executor.free_nodes()) * executor.has_gpus(1)
        pool = executor.allocate(gpus or workers, 1, bool(gpus))
        executor.train(partial(_examine_worker, scratch / "findings"), pool, scratch / "train")
        return f"{pool.size} have summed a tensor" if pool.size > 1 else "one; --executor ray checks several"

    advice = "let the nodes reach each other on all ports, and set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
    together = _attempt("workers", run, advice)
    return [*(Finding(*row) for file in (scratch / "findings").files() for row in file.read_json()), together]


def _examine_worker(folder: Location, device: torch.device) -> None:
    is_one_of_several = torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_one_of_several else 0
    name = f"{socket.gethostname()}, worker {rank}"
    findings = [
        _attempt(f"{name}: {check}", partial(probe, device), advice) for check, (probe, advice) in _ON_A_DEVICE.items()
    ]
    (folder / f"{rank:05}.json").write_json(findings)
    if is_one_of_several:
        torch.distributed.all_reduce(count := torch.ones(1, device=device))
        if count.item() != torch.distributed.get_world_size():
            raise JobError("the workers' sum is wrong")
