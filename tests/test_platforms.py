"""Machines and stores that the tests do not run on, as far as their faults can be staged here."""

import sys

import pytest
import torch

from reg.cli.main import main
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
