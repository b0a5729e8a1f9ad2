"""Ways to run the command as a user does."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

TINY = """
precision: fp32
checkpoint_steps: 20
data: {{train: {folder}/chats.jsonl, valid_pairs: 8}}
retriever: {{model: {folder}/encoder, shards: 3}}
g1: {{model: {folder}/t5, epochs: 4, batch_size: 7, learning_rate: 0.003, train_embeddings: true}}
joint: {{model: {folder}/t5-wide, epochs: 3, batch_size: 7, learning_rate: 0.003, rounds: 2}}
decoding: {{min_tokens: 3, max_tokens: 12}}
"""

# A network that leads nowhere but looks as if it did, so that Ray would pick its outward address if it were let.
OUTWARD = "192.0.2.7"
_NETWORK = f"""
ip link set lo up && ip link add out type veth peer name sink && ip addr add {OUTWARD}/24 dev out &&
ip link set out up && ip link set sink up && ip route add default via 192.0.2.1 && exec "$@"
"""
_PRIVATE = ["unshare", "--net", "sh", "-c", _NETWORK, "sh"]


@cache
def private_network():
    """The prefix that runs a command in a network of its own; empty where this user cannot make one."""
    works = shutil.which("unshare") and subprocess.run([*_PRIVATE, "true"], capture_output=True).returncode == 0
    return _PRIVATE if works else []


def argv(*arguments):
    return [sys.executable, "-m", "reg", *map(str, arguments)]


def environment(**more):
    """Free of Ray's settings, so that only the product's own are in force."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | more


def command(*arguments, before=(), env=None):
    words = [*private_network(), *before, *argv(*arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=600, env=env or environment())


@dataclass
class Watched:
    process: subprocess.CompletedProcess
    home: Path
    socket_calls: str | None
    """strace's record of the command and all its children, if it could be taken."""

    @classmethod
    def run(cls, folder, *arguments):
        home, trace = folder / "home", folder / "trace"
        home.mkdir()
        strace = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "--trace=bind,connect", f"--output={trace}"]
        can_watch = private_network() and shutil.which("strace")
        process = command(*arguments, before=strace if can_watch else (), env=environment(HOME=str(home)))
        return cls(process, home, trace.read_text(errors="replace") if can_watch else None)


def chat(*texts, **fields):
    """A line of JSON Lines in which the user and the assistant take turns."""
    return json.dumps({"messages": dialogue(*texts), **fields}) + "\n"


def dialogue(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
