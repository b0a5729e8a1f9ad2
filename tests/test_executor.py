"""The in-process executor and the one on Ray pass one contract, and give the same output."""

import json
import sys
from pathlib import Path

import pytest
from support import RELEASED, Watched

from reg.runtime.placement import SMALL_INPUT_BYTES, Placement

pytestmark = pytest.mark.xdist_group("executor")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each executor's process and folder. Both get a TMPDIR that is too long for Ray's sockets."""
    found = {}
    for kind in ("local", "ray"):
        folder = tmp_path_factory.mktemp(kind)
        (deep := folder / ("t" * 80)).mkdir()
        words = [
            sys.executable,
            Path(__file__).with_name("executor_contract.py"),
            kind,
            folder,
            RELEASED / "1/chats.jsonl",
        ]
        found[kind] = Watched.run(folder, words, TMPDIR=str(deep)), folder
        logs = [log.read_text()[-4000:] for log in deep.glob("reg-ray-*.log")]
        assert found[kind][0].process.returncode == 0, "\n".join([found[kind][0].process.stderr, *logs])
    return found


@pytest.mark.parametrize("kind", ["local", "ray"])
def test_the_contract(outcomes, kind):
    assert json.loads(outcomes[kind][0].process.stdout) == {
        "map": [1, 2, 4, 8, 16],
        "nodes": [8],
        "actors": [["a", 1, 3], ["b", 2, 4]],
        "parts": [0, "kept", 20],
        "train": "cpu",
        "errors": ["line 3 is wrong"] * 12,
        "used Ray": kind == "ray",
    }


def test_both_write_the_same_tags(outcomes):
    local, ray = ((folder / "tagged.csv").read_text() for _, folder in outcomes.values())
    assert (local, local.count("\n")) == (ray, 35)


def test_ray_stays_on_loopback_and_out_of_the_home(outcomes):
    outcomes["ray"][0].assert_stayed_on_loopback()


@pytest.mark.parametrize(
    ("kind", "size", "workers", "expected"),
    [
        ("auto", SMALL_INPUT_BYTES, 1, "LocalExecutor"),
        ("auto", SMALL_INPUT_BYTES + 1, 1, "RayExecutor"),
        ("auto", 0, 2, "RayExecutor"),
        ("ray", 0, 1, "RayExecutor"),
        ("local", 10**12, 2, "LocalExecutor"),
    ],
)
def test_where_a_job_runs(kind, size, workers, expected, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with Placement(kind).open(size, workers) as executor:
        assert type(executor).__name__ == expected
    assert Placement(address="auto").uses_ray(is_large=False)
