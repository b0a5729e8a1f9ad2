"""Bad input gets one line and exit status 2, before Ray starts and with nothing changed."""

import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import RELEASED, chat, saved

from reg.cli.main import main
from reg.config.loading import flatten, load_config
from reg.runtime.lease import leased
from reg.runtime.workers import Node, WorkerPool, fitting_pools
from reg.tagging.output import Output
from reg.training.stages.workspace import Workspace

ROOT = Path(__file__).parents[1]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)  # importing it now raises

    def refused(*arguments):
        before = contents(tmp_path)
        assert main(list(map(str, arguments))) == 2
        assert contents(tmp_path) == before
        out, err = capsys.readouterr()
        assert not out
        [line] = err.splitlines()
        return line

    return refused


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("wrokers=2", "'wrokers': did you mean workers?"),
        ("g1.lr=1", "'g1.lr'"),
        ("workers=0", "workers"),
        ("g1.gradient_accumulation=8", "above g1.batch_size"),
        ("workers", "KEY=VALUE"),
        ("joint.teacher=oracle", "joint.teacher"),
        ("data.train=missing.jsonl", "missing.jsonl: no such file"),
        ("data.valid=empty.jsonl", "empty.jsonl: the file is empty"),
        ("data.train=one.jsonl", "too few conversations"),
        ("g1.model=no/such-model", "g1.model: cannot load 'no/such-model'"),
        ("joint.model={tiny}/encoder", "joint.model"),
        ("g1.model=no-tokenizer", "no tokenizer"),
        ("retriever.model={tiny}/t5", "retriever.model"),
    ],
)
def test_train_refuses(refused, tiny, tmp_path, override, named):
    (tmp_path / "empty.jsonl").touch()
    shutil.copytree(tiny / "t5", tmp_path / "no-tokenizer", ignore=shutil.ignore_patterns("tokenizer*"))
    (tmp_path / "one.jsonl").write_text(chat("a", "b"))
    assert named in refused("train", tiny / "config.yaml", "--out", "new", override.format(tiny=tiny))


def test_train_keeps_to_its_own_folder(refused, tiny, run_copy, tmp_path):
    config = tiny / "config.yaml"
    assert "seed=0, not 1" in refused("train", config, "--out", run_copy, "seed=1")
    (tmp_path / "other.jsonl").write_text((tiny / "chats.jsonl").read_text().replace("sorry", "sad"))
    assert "other data" in refused("train", config, "--out", run_copy, "data.train=other.jsonl")
    assert "is not a run" in refused("train", config, "--out", ".")
    before = contents(run_copy)
    assert main(["train", str(config), "--out", str(run_copy)]) == 0
    assert contents(run_copy) == before


def test_tag_leaves_earlier_output_alone(refused, tiny, tmp_path):
    shutil.copy(RELEASED / "1/tagged.jsonl", tmp_path / "out.jsonl")
    (tmp_path / "broken.jsonl").write_text(chat("a", "b") + "{")
    assert "--overwrite" in refused("tag", tiny / "chats.jsonl", "--out", "out.jsonl")
    assert "broken.jsonl, line 2" in refused("tag", "broken.jsonl", "--out", "out.jsonl", "--overwrite")
    assert "is an input" in refused("tag", "out.jsonl", "--out", "out.jsonl", "--overwrite")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").touch()
    assert "did not write" in refused("tag", tiny / "chats.jsonl", "--out", "notes", "--overwrite")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--by", "taem"], "unknown --by column 'taem'"),
        (["--tagger", "quick"], "quick: not a tagger"),
        (["--columns", "txet=body"], "unknown --columns field 'txet'"),
        (["--columns", "emotion=emotion", "order=sent"], "order=sent: no input has"),
        (["--roles", "bot=drop"], "use one of user, assistant, skip"),
        (["--roles", "user=skip"], "no pairs"),
        (["--report", "report.txt"], "ends in .html"),
    ],
)
def test_tag_refuses(refused, tiny, options, named):
    assert named in refused("tag", *options, tiny / "chats.jsonl", "--out", "out")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("context,reply\na,b", "no labels"),
        ("context,reply,exploration\na,b,huge", "exploration is 'huge'"),
        ("context,reply,exploration\na,b,2", "needs 20"),
    ],
)
def test_training_a_tagger_refuses(refused, tmp_path, text, named):
    (tmp_path / "labels.csv").write_text(text)
    assert named in refused("train", "tagger", "--out", "new", "data.train=labels.csv")


def test_a_repeated_config_section_is_refused(refused, tmp_path):
    (tmp_path / "twice.yaml").write_text("g1: {epochs: 2}\ng1: {batch_size: 4}")
    assert "line 2 repeats g1" in refused("train", "twice.yaml", "--out", "new")


def test_readers_of_a_run_refuse(refused, tiny, run_copy, tmp_path):
    (tmp_path / "out.jsonl").write_text('{"reference": "", "attributes": {}, "exemplars": []}')
    generate = ("generate", run_copy, tiny / "chats.jsonl", "--out", "out.jsonl")
    assert "use one of low, mid, high" in refused(*generate, "--attribute", "exploration=huge")
    assert "unknown attribute 'warmth'" in refused(*generate, "--attribute", "warmth=high")
    assert "only decoding keys" in refused(*generate, "workers=2")
    assert "decoding.top_p" in refused(*generate, "decoding.top_p=2")
    assert "is the input" in refused("generate", run_copy, "out.jsonl", "--out", "out.jsonl")
    assert "ends in .jsonl" in refused(*generate[:-1], run_copy / "manifest.json")
    assert "not a run" in refused("chat", tmp_path)

    (run_copy / "planner/weights.safetensors").write_bytes(b"cut")
    assert "planner/weights.safetensors is missing or incomplete" in refused("chat", run_copy)
    manifest = json.loads((run_copy / "manifest.json").read_text())
    (run_copy / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    assert "newer REG" in refused("chat", run_copy)


def test_serve_and_index_refuse(refused, tmp_path, monkeypatch):
    run = shutil.copytree(RELEASED / "1/run", tmp_path / "run")
    monkeypatch.delenv("REG_API_KEY", raising=False)
    assert "set REG_API_KEY" in refused("serve", run, "--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in refused("serve", run, "--port", taken.getsockname()[1])
    assert "go together" in refused("serve", run, "--llm-url", "http://127.0.0.1:9")
    assert "secret" not in refused("chat", run, "--llm-url", "http://me:secret@127.0.0.1:9", "--llm-model", "m")
    assert "min_replicas is above" in refused("serve", run, "serve.min_replicas=3", "serve.max_replicas=2")
    (tmp_path / "broken.jsonl").write_text(chat("a", "b") + "{")
    assert "line 2" in refused("index", "add", run, "broken.jsonl")
    assert "no such file" in refused("index", "remove", run, "--ids", "missing.txt")
    assert "give ids" in refused("index", "remove", run)


def test_a_cluster_is_shared_out():
    def best_pool(*arguments, gpu):
        return next(fitting_pools(*arguments, gpu), None)

    assert best_pool([Node(3)] * 3, 4, None, gpu=False) == WorkerPool(4, threads=1)
    assert best_pool([Node(0), Node(8, 1), Node(8, 1)], 2, None, gpu=True) == WorkerPool(2, threads=8, gpus=1)
    assert best_pool([Node(64), Node(8, 4)], 4, None, gpu=True) == WorkerPool(4, threads=2, gpus=1)
    assert best_pool([Node(2)] * 2, 5, None, gpu=False) is None
    assert best_pool([Node(3)] * 2, 3, 2, gpu=False) is None
    assert best_pool([Node(0, 1), Node(2)], 1, None, gpu=True) is None


def test_two_jobs_cannot_write_one_output(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(leased.__wrapped__, "__defaults__", (0,))
    with Workspace(str(tmp_path / "run")).locked(), Output(str(tmp_path / "tagged")).locked():
        assert main(["train", str(tiny / "config.yaml"), "--out", str(tmp_path / "run")]) == 1
        assert main(["tag", str(tiny / "chats.jsonl"), "--out", str(tmp_path / "tagged")]) == 1
    assert capsys.readouterr().err.count("another command is writing here") == 2


@pytest.mark.parametrize("preset", ["demo", "quick", "cpu", "paper", "gpu", "chat", "8b", "retriever", "tagger"])
def test_presets_take_overrides(preset):
    config = load_config(preset, ["data.train=[007,b.jsonl]", "g1.learning_rate=1e-4"])
    assert (config.data.train, config.g1.learning_rate) == (["007", "b.jsonl"], 1e-4)


@pytest.mark.parametrize("key", ["crisis.message", "crisis.helpline", "search.notice"])
def test_a_text_in_brackets_stays_a_text(key):
    assert (
        flatten(load_config("demo", [f"{key}=[Acme] Call us, now [24h]"]).model_dump())[key]
        == "[Acme] Call us, now [24h]"
    )


def test_a_phone_number_that_yaml_would_change_is_refused(refused, tmp_path):
    (tmp_path / "mine.yaml").write_text("crisis: {emergency_number: 000}")
    assert "put quotes around it" in refused("train", "mine.yaml", "--out", "new")


def test_an_unfinished_run_of_another_format_is_refused(refused, tiny, tmp_path):
    saved(tmp_path, '{"config": {}}', "old/work/job.json")
    assert "another version of REG began" in refused("train", tiny / "config.yaml", "--out", "old")


def test_loading_a_run_silences_no_other_library():
    script = f"""
import logging, warnings, transformers, reg
def state():
    hub = logging.getLogger("huggingface_hub")
    return transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled(), hub.level
before = state()
reg.load({str(RELEASED / "1/run")!r}).reply([{{"role": "user", "content": "Hi"}}])
assert state() == before
assert not [rule for rule in warnings.filters if "bs4" in str(rule)]
"""
    clean = {name: value for name, value in os.environ.items() if not name.endswith(("_VERBOSITY", "_PROGRESS_BARS"))}
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=clean)
    assert (process.returncode, process.stderr) == (0, "")


def test_columns_and_roles_in_a_config(tmp_path):
    (tmp_path / "mine.yaml").write_text("data: {columns: {text: body}, roles: {a.b: skip}}")
    data = load_config(str(tmp_path / "mine.yaml"), ["data.columns.order=sent", "data.columns.emotion="]).data
    assert (data.columns, data.roles) == ({"text": "body", "order": "sent", "emotion": ""}, {"a.b": "skip"})
    assert load_config("demo", ["data.roles=[bot=skip,lead=user]"]).data.roles == {"bot": "skip", "lead": "user"}


def test_light_entry_points_import_neither_torch_nor_ray():
    script = """
import contextlib, sys, reg, reg.cli.main
with contextlib.suppress(SystemExit):
    reg.cli.main.main(["--help"])
assert not {"numpy", "pydantic"} & sys.modules.keys()
reg.read("reg:sample")
assert not {"torch", "ray"} & sys.modules.keys()
reg.Tagger().tag(["a"], ["b"])
assert "ray" not in sys.modules
"""
    assert (
        "evaluate" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


def test_the_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = """
import reg, reg.config.loading
assert reg.Tagger().tag(["a"], reg.read(reg.config.loading.load_config("demo").data.train)["reply"].to_pylist()[:1])
print(reg.__file__)
"""
    found = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path / "site", capture_output=True, text=True, check=True
    )
    assert Path(found.stdout.strip()).is_relative_to(tmp_path)
    assert (tmp_path / "site/reg/evaluation/report.html.j2").exists()
    assert (tmp_path / "site/reg/safety/bundled/screen/network.safetensors").exists()
    assert next(tmp_path.glob("*.whl")).stat().st_size < 100_000_000
