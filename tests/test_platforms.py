"""Machines and stores that the tests do not run on, as far as their faults can be staged here."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import RELEASED

from reg.cli.main import main
from reg.config.training import Retriever
from reg.retrieval import vectors
from reg.runtime import gpus, storage
from reg.runtime.storage import Location


def test_windows_is_told_of_wsl(monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "platform", "win32")
        main(["demo"])
    assert (stop.value.code, "WSL" in capsys.readouterr().err) == (2, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("has_driver", "visible", "is_told"), [(True, "0", True), (True, "", False), (False, "0", False)]
)
def test_a_gpu_that_torch_cannot_start_is_named(monkeypatch, tmp_path, capsys, has_driver, visible, is_told):
    if has_driver:
        (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert gpus.usable_gpus.__wrapped__() == 0
    assert ("driver 580" in capsys.readouterr().err) == is_told


def test_macos_compresses_no_shard(monkeypatch):
    keys = np.ones((101, 4), np.float32)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert isinstance(vectors.build(keys, Retriever(exact_up_to=100)), vectors.ExactKeys)


def without(packages, script):
    hiding = f"""
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    find_spec = lambda name, *rest: None if name in {packages} else PathFinder.find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""
    return subprocess.run([sys.executable, "-c", hiding + script], capture_output=True, text=True)


def test_a_run_with_exact_shards_needs_no_faiss():
    script = f"import reg; print(len(reg.load('{RELEASED}/4/run').retrieve([dict(role='user', content='Hi')], k=2)))"
    assert without(["faiss"], script).stdout == "2\n"


def test_scoring_needs_no_ray_or_torch_and_training_says_that_it_does(tmp_path):
    script = f"""
from reg.cli.main import main
import reg.runtime.placement
reg.runtime.placement.SMALL_INPUT_BYTES = 0
assert main(["score", "{RELEASED}/1/chats.jsonl", "--out", "{tmp_path}/scored.csv", "--report"]) == 0
assert main(["demo", "--out", "{tmp_path}/run"]) == 2
"""
    process = without(["ray", "torch", "transformers", "faiss", "fastapi"], script)
    assert (process.returncode, "make install" in process.stderr) == (0, True), process.stderr


class WithoutFoldersOrCopies:
    """A store that refuses what R2 and S3 may."""

    def __init__(self, filesystem):
        self._filesystem = filesystem

    def __getattr__(self, name):
        assert name not in ("create_dir", "move", "copy_file")
        return getattr(self._filesystem, name)


def test_a_write_to_an_object_store_is_whole_and_makes_no_folder_or_copy(bucket, monkeypatch):
    file = Location.of(f"{bucket[0]}/a/b/file")
    file.write_bytes(b"first")
    with pytest.raises(KeyboardInterrupt), file.create() as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert [one.read_bytes() for one in file.parent.children(hidden=True)] == [b"first"]

    upload = storage.fs.copy_files

    def only_from_this_machine(source, target, source_filesystem, destination_filesystem):
        assert source_filesystem.type_name == "local"
        upload(source, target, source_filesystem, file.filesystem)

    monkeypatch.setattr(storage, "_MAX_STORE_COPY_BYTES", 4)
    monkeypatch.setattr(storage.fs, "copy_files", only_from_this_machine)
    strict = Location(WithoutFoldersOrCopies(file.filesystem), "corpora")
    (strict / "a").copy_to(strict / "c")
    assert (strict / "c/b/file").read_bytes() == b"first"
