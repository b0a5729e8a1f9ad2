"""Ways to run the command as a user does."""

import ctypes
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import httpx2 as httpx
import psutil
import pytest
import torch
from pyarrow import fs

TINY = """
precision: fp32
threads: 1
checkpoint_steps: 20
data: {{train: {folder}/chats.jsonl, valid_pairs: 8, min_empathy: null}}
retriever: {{model: {folder}/encoder, shards: 3}}
g1: {{model: {folder}/t5, epochs: 4, batch_size: 7, learning_rate: 0.003, train_embeddings: true}}
joint: {{model: {folder}/t5-wide, epochs: 3, batch_size: 7, learning_rate: 0.003, rounds: 2}}
decoding: {{min_tokens: 3, max_tokens: 12}}
check: {{harm: null}}
"""

# A network that leads nowhere but looks as if it did, so that Ray would pick its outward address if it were let.
OUTWARD = "192.0.2.7"
_NETWORK = f"""
ip link set lo up && ip link add out type veth peer name sink && ip addr add {OUTWARD}/24 dev out &&
ip link set out up && ip link set sink up && ip route add default via 192.0.2.1
"""
_CLONE_NEWNET = 0x40000000
BIN = Path(sys.executable).parent
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=ON_A_GPU)]
RELEASED = Path(__file__).with_name("released")


@cache
def is_isolated():
    """Moves this process, and all that it starts, into a network of its own, where this user may make one."""
    if not shutil.which("ip") or ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return False
    subprocess.run(_NETWORK, shell=True, check=True)
    return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def kill(process):
    """With all that it started, as a machine's crash would."""
    for one in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            one.kill()
    process.wait()


def saved(folder, content, name="input"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def argv(*arguments):
    return [sys.executable, "-m", "reg", *map(str, arguments)]


def environment(**more):
    """Free of Ray's settings, so that only the product's own are in force."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | more


def command(*arguments, env=None):
    return subprocess.run(argv(*arguments), capture_output=True, text=True, timeout=600, env=env or environment())


@dataclass
class Watched:
    process: subprocess.CompletedProcess
    home: Path
    socket_calls: str | None
    """strace's record of the command and all its children, if it could be taken."""

    @classmethod
    def run(cls, folder, words, **variables):
        home, trace = folder / "home", folder / "trace"
        home.mkdir()
        # strace stops a thread at every call until it has made a traced one, so trace the one that each makes first.
        calls = "--trace=bind,connect,set_robust_list"
        strace = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", calls, f"--output={trace}"]
        can_watch = is_isolated() and shutil.which("strace")
        env = environment(HOME=str(home), **variables)
        process = subprocess.run(
            [*strace * bool(can_watch), *words], capture_output=True, text=True, timeout=600, env=env
        )
        return cls(process, home, trace.read_text(errors="replace") if can_watch else None)

    def assert_stayed_on_loopback(self):
        assert not list(self.home.glob("*ray*")) + list(self.home.glob(".ray"))
        if self.socket_calls is None:
            pytest.skip("needs strace and the right to make a network namespace")
        calls = re.findall(
            r'(bind|connect)\(.*?htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', self.socket_calls
        )
        assert {"bind", "connect"} == {call for call, _, _ in calls}
        assert not {call for call in calls if call[2].removeprefix("::ffff:") not in ("127.0.0.1", "::1")}


def chat(*texts, **fields):
    """A line of JSON Lines in which the user and the assistant take turns."""
    return json.dumps({"messages": dialogue(*texts), **fields}) + "\n"


def dialogue(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answers(url, status=200):
    with suppress(httpx.TransportError):
        return httpx.get(url).status_code == status


@contextmanager
def s3_server(folder, host, bucket):
    """A real one, named in the environment while it runs. Gives a file system that reaches it."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS (`weed`) on PATH")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = [f"-{name}={port}" for name, port in ports.items()]
    options += [f"-ip={host}", "-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024"]
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    folder.mkdir()
    with mock.patch.dict(os.environ, keys, AWS_ENDPOINT_URL=f"http://{host}:{ports['s3.port']}"):
        words = ["weed", "server", "-s3", f"-dir={folder}", *options]
        server = psutil.Popen(words, cwd=folder, stderr=subprocess.DEVNULL)
        store = fs.S3FileSystem(allow_bucket_creation=True, endpoint_override=os.environ["AWS_ENDPOINT_URL"])

        def is_ready():
            with suppress(OSError):
                store.create_dir(bucket)
                return True

        try:
            wait_for(is_ready, 120)
            yield store
        finally:
            kill(server)
