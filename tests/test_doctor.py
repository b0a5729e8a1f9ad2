"""`reg doctor`. The drill runs it on a cluster."""

import shutil
from types import SimpleNamespace

from reg.cli.main import main
from reg.doctor import checks, devices


def failures(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if not line.startswith("ok ")]


def test_a_sound_machine_passes_and_is_left_as_it_was(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checks, "HubModel", lambda name: checks.READY_BASE)
    monkeypatch.setattr(checks, "READY_BASE", type(checks.READY_BASE)(str(tiny / "llama")))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**11))
    assert (main(["doctor", "--out", str(tmp_path / "runs")]), failures(capsys), list(tmp_path.iterdir())) == (
        0,
        [],
        [],
    )


def test_each_fault_is_named_with_its_mend_and_the_rest_is_still_checked(tmp_path, monkeypatch, capsys):
    (tmp_path / "kept").touch()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    monkeypatch.setattr(devices.TorchEngine, "score", lambda *arguments: [0, 0])
    monkeypatch.setattr(checks.torch.cpu, "get_capabilities", lambda: {"avx2": False})
    assert main(["doctor", "--out", str(tmp_path)]) == 1
    mends = ["set TMPDIR", "set HF_HOME", "AVX2", "CTranslate2 and torch disagree", "HF_ENDPOINT", "HF_ENDPOINT"]
    found = failures(capsys)
    assert [mend in line for mend, line in zip(mends, found, strict=True)] == [True] * 6, found
    assert [file.name for file in tmp_path.iterdir()] == ["kept"]
    assert main(["doctor", "--out", str(tmp_path / "kept")]) == 1
    assert (any("--out" in line for line in failures(capsys)), (tmp_path / "kept").exists()) == (True, True)


def test_nodes_that_differ_are_named_by_what_differs():
    finding = checks.same_versions([{"ray": "2.61", "torch": "2.13"}, {"ray": "2.61", "torch": "2.14"}])
    assert (finding.is_ok, finding.detail.partition(";")[0]) == (False, "torch 2.13 and 2.14")
