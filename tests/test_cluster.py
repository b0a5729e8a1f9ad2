"""The commands and the Serve config of cluster/, on a head and two workers that share only an S3 server.

The tests build on each other, and only --drill runs them: it kills workers, nodes and the driver, and then the service
changes its run under load.
"""

import json
import shlex
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import httpx2 as httpx
import pytest
import torch
import yaml
from nodes import BUCKET, DASHBOARD, HEAD, started
from safetensors.torch import load
from support import BIN, RELEASED, answers, dialogue, is_isolated, wait_for
from transformers import AutoModelForCausalLM

import reg
from reg.config.loading import flatten, load_config
from reg.run.run import Run
from reg.runtime.storage import Location
from reg.training.checkpoints import Checkpoints

pytestmark = pytest.mark.xdist_group("trained")

RUN = f"s3://{BUCKET}/runs/1"
JOB = dialogue("I lost my job.")


def manifest(name):
    return yaml.safe_load((Path(__file__).parents[1] / f"cluster/{name}.yaml").read_text())["spec"]


@pytest.fixture(scope="module")
def nodes(drill, tmp_path_factory):
    if not is_isolated():
        pytest.skip("needs the right to make network namespaces")
    with started(tmp_path_factory.getbasetemp()) as nodes:
        yield nodes


def refusal(nodes, *words):
    process = nodes.on_head("reg", *words, stderr=subprocess.PIPE)
    return process.communicate(timeout=120)[1].splitlines()[-1], process.returncode


def test_the_doctor_checks_every_node_and_the_storage(nodes, tmp_path):
    def examined(out):
        return nodes.on_head("reg", "doctor", "--out", out, stdout=subprocess.PIPE).communicate(timeout=180)[0]

    shown = examined(f"{RUN}-doctor")
    assert (shown.count(": TMPDIR"), shown.count(": training"), "2 have summed" in shown) == (2, 2, True), shown
    assert "not every node sees" in examined(tmp_path)


def test_a_folder_that_the_workers_cannot_see_is_refused(nodes, tiny, tmp_path):
    said, status = refusal(nodes, "tag", tiny / "chats.jsonl", "--out", tmp_path / "out")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "s3://bucket/folder" in said


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--out", "{folder}/run"], "not every node"),
        (["--out", RUN, "workers=3"], "2 free CPUs and 0 free GPUs cannot hold 3 workers"),
        (["--out", RUN, "device=gpu"], "and a GPU each"),
    ],
)
def test_training_that_the_cluster_cannot_hold_is_refused(nodes, tiny, tmp_path, options, named):
    options = [word.format(folder=tmp_path) for word in options]
    said, status = refusal(nodes, "train", tiny / "config.yaml", *options, "wait_seconds=1")
    assert (status, list(tmp_path.iterdir()), Location.of(RUN).exists()) == (2, [], False)
    assert named in said


def test_tagging(nodes, tiny, tmp_path):
    Location.of(f"s3://{BUCKET}/chats/1.jsonl").write_bytes((tiny / "chats.jsonl").read_bytes())
    log = tmp_path / "log"
    assert nodes.submit(shlex.split(manifest("tag")["entrypoint"]), log).wait(300) == 0, log.read_text()
    assert reg.read(f"s3://{BUCKET}/tagged")["reply"] == reg.read(tiny / "chats.jsonl")["reply"]


class Training:
    """The manifest's command, with every setting replaced by that of the tiny config."""

    def __init__(self, nodes, tiny, log, *options):
        command = shlex.split(manifest("train")["entrypoint"])
        theirs, ours = (flatten(load_config(name).model_dump()) for name in (command[2], str(tiny / "config.yaml")))
        changed = {key: "null" if value is None else value for key, value in ours.items() if value != theirs[key]}
        overrides = [f"{key}={value}" for key, value in changed.items() if key != "data.train"]
        splitting = ["workers=2", "g1.gradient_accumulation=2", "joint.fsdp=true", "joint.gradient_checkpointing=true"]
        self._words, self._nodes, self.log = [*command, *overrides, *splitting, *options], nodes, log
        self.job = nodes.submit(self._words, log)

    def kill(self, victim, stage):
        """Just after the stage's next checkpoint."""
        recovery = "Going on with 1 of 2 workers" if victim == "node" else "; resuming"
        nodes, before, said = self._nodes, self._steps(stage), self.log.read_text().count(recovery)
        self._wait_for(lambda: self._steps(stage) > before)
        if victim == "driver":
            nodes.processes(nodes.head, f"{BIN}/reg train")[-1].kill()
            assert self.job.wait(120) != 0
            with pytest.raises(reg.InputError, match="not finished"):
                reg.load(RUN)
            nodes.add_worker()
            nodes.wait_until_up()
            self.job = nodes.submit(self._words, self.log)
            return
        if victim == "node":
            nodes.lose(next(iter(nodes.workers)))
        else:
            nodes.processes(list(nodes.workers.values())[-1], "ray::RayTrainWorker")[0].kill()
        self._wait_for(lambda: self.log.read_text().count(recovery) > said)

    def _steps(self, stage):
        latest = Checkpoints(Location.of(f"{RUN}/work/{stage}/checkpoints")).latest()
        return int(latest.name.removeprefix("step-")) if latest else 0

    def _wait_for(self, condition):
        wait_for(lambda: self.job.poll() is not None or condition() or time.sleep(0.2), 600)
        assert self.job.poll() is None, self.log.read_text()


def assert_same_losses(run, stages):
    ours, undisturbed = (Location.of(f"{folder}/history.json").read_json() for folder in (RUN, run))
    for stage in stages:
        losses = [record["train"]["loss"] for record in undisturbed[stage]]
        assert [record["train"]["loss"] for record in ours[stage]] == pytest.approx(losses, rel=1e-4)


def test_training_survives_a_worker_and_makes_a_plain_chat_model(nodes, tiny, run, tmp_path):
    """The undisturbed run had one worker and untagged input."""
    chat = [f"joint.model={tiny}/llama", "joint.lora_rank=2", "joint.rounds=1", "joint.epochs=1", "retriever.shards=1"]
    training = Training(nodes, tiny, tmp_path / "log", "checkpoint_steps=10", *chat)
    training.kill("worker", "g1")
    assert training.job.wait(600) == 0, training.log.read_text()
    assert_same_losses(run, ["g1"])
    with Location.of(f"{RUN}/generator").downloaded() as folder:
        ours, before = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (folder, tiny / "llama"))
    changed = {name for name, weight in before.items() if not torch.equal(ours[name], weight.float())}
    assert changed == {name for name in before if "_proj" in name}
    Location.of(RUN).delete()


def test_training_survives_anything_and_reaches_the_undisturbed_weights(nodes, tiny, run, tmp_path):
    training = Training(nodes, tiny, tmp_path / "log", "checkpoint_steps=2", "wait_seconds=0")
    for stage, victim in product(("g1", "joint"), ("worker", "node", "driver")):
        training.kill(victim, stage)
    assert training.job.wait(900) == 0, training.log.read_text()
    assert_same_losses(run, ["g1", "joint"])
    for name in ("generator/model.safetensors", "retriever/model.safetensors"):
        ours, undisturbed = (load(Location.of(f"{folder}/{name}").read_bytes()) for folder in (RUN, run))
        print(name, "differs by at most", max((ours[key] - undisturbed[key]).abs().max().item() for key in ours))
        torch.testing.assert_close(ours, undisturbed, atol=1e-3, rtol=0)


def deploy(nodes, folder, run=RUN):
    """As KubeRay does. Returns once every replica is of this run."""
    config = yaml.safe_load(manifest("serve")["serveConfigV2"])
    config["applications"][0]["args"]["run"] = run
    (file := folder / "serve.yaml").write_text(yaml.dump(config))
    subprocess.run([BIN / "serve", "deploy", file, "-a", DASHBOARD], env=nodes.env, check=True)

    def is_running():
        token = {"Authorization": f"Bearer {nodes.env['RAY_AUTH_TOKEN']}"}
        state = httpx.get(f"{DASHBOARD}/api/serve/applications/", headers=token, timeout=60).json()["applications"][
            "reg"
        ]
        assert state["status"] != "DEPLOY_FAILED", json.dumps(state)
        return state["status"] == "RUNNING"

    wait_for(lambda: is_running() and not time.sleep(2) and is_running())


def ask(nodes):
    key = {"Authorization": f"Bearer {nodes.env['REG_API_KEY']}"}
    return httpx.post(f"http://{HEAD}:8000/v1/chat/completions", json={"messages": JOB}, headers=key, timeout=90)


def test_serving(nodes, tmp_path):
    deploy(nodes, tmp_path)
    cluster = manifest("serve")["rayClusterConfig"]
    groups = {HEAD: cluster["headGroupSpec"]} | dict.fromkeys(nodes.workers, cluster["workerGroupSpecs"][0])
    for address, group in groups.items():
        [container] = group["template"]["spec"]["containers"]
        for probe in (container[kind]["httpGet"] for kind in ("readinessProbe", "livenessProbe")):
            wait_for(lambda url=f"http://{address}:{probe['port']}{probe['path']}": answers(url), 30)
    assert ask(nodes).json()["choices"][0]["message"]["content"] == reg.load(RUN).reply(JOB).text
    assert answers(f"http://{HEAD}:8000/v1/models", 401)
    assert not nodes.processes(nodes.head, "ServeReplica:reg:shard")
    assert any(nodes.processes(worker, "ServeReplica:reg:shard") for worker in nodes.workers.values())


def test_a_change_to_another_run_and_back_fails_or_degrades_no_request(nodes, tmp_path):
    Location.of(RELEASED / "1/run").copy_to(Location.of(other := f"s3://{BUCKET}/runs/2"))
    seen, done = Counter(), threading.Event()

    def client():
        while not done.wait(0.2):
            answer = ask(nodes)
            seen[answer.status_code, answer.json().get("reg", {}).get("degraded")] += 1

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            for run in (other, RUN):
                deploy(nodes, tmp_path, run)
                assert ask(nodes).json()["system_fingerprint"].startswith(Run.open(run).manifest.run_id)
        finally:
            done.set()
    print(f"Requests by status and degraded: {dict(seen)}")
    assert not any(one.exception() for one in clients)
    assert seen.keys() == {(200, False)}
