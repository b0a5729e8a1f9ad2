"""The load test's clients, and the servers that they talk to. All of it stays on loopback, and ends by itself."""

import asyncio
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice

import aiohttp
import numpy as np
import psutil

HANG_SECONDS = 300


@dataclass(frozen=True)
class Outcome:
    status: int
    """0 if the request hung or its connection broke."""
    seconds: float
    first_token: float
    degraded: bool


@dataclass
class Server:
    process: psutil.Popen
    url: str

    def get(self, path: str) -> str:
        try:
            return urllib.request.urlopen(self.url + path, timeout=5).read().decode()
        except urllib.error.HTTPError as error:
            return error.read().decode()

    def replicas(self, name: str) -> list[psutil.Process]:
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * (f"ServeReplica:reg:{name}" in " ".join(child.cmdline()))
        return found

    async def load(self, dialogues: list, clients: int, count: int, stream: bool = False) -> list[Outcome]:
        """Each client sends its next request as soon as the last is answered."""
        queue, outcomes = islice(cycle(dialogues), count), []

        async def client() -> None:
            for messages in queue:
                outcomes.append(await self._ask(session, messages, stream))

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(HANG_SECONDS)) as session:
            await asyncio.gather(*(client() for _ in range(clients)))
        return outcomes

    def measure(self, dialogues: list, clients: int, count: int, stream: bool = False) -> dict[str, float]:
        started = time.perf_counter()
        outcomes = asyncio.run(self.load(dialogues, clients, count, stream))
        assert all(outcome.status == 200 for outcome in outcomes)
        figures = {"requests": count, "replies/s": count / (time.perf_counter() - started)}
        for name, field in {"latency": "seconds"}.items() | ({("first token", "first_token")} if stream else set()):
            times = [1000 * getattr(outcome, field) for outcome in outcomes]
            figures |= {f"{name} p{share} ms": np.percentile(times, share) for share in (50, 99)}
        return figures

    async def _ask(self, session: aiohttp.ClientSession, messages: list, stream: bool) -> Outcome:
        started, first, degraded, status = time.perf_counter(), 0.0, False, 0
        body = {"model": "reg", "messages": messages, "stream": stream}
        with suppress(TimeoutError, aiohttp.ClientError):
            async with session.post(f"{self.url}/v1/chat/completions", json=body) as response:
                async for line in response.content:
                    if not line.removeprefix(b"data: ").startswith(b"{"):
                        continue
                    answer = json.loads(line.removeprefix(b"data: "))
                    status = 500 if "error" in answer else response.status
                    degraded |= answer.get("reg", {}).get("degraded", False)
                    if stream and not first and status == 200 and answer["choices"][0]["delta"].get("content"):
                        first = time.perf_counter() - started
        return Outcome(status, time.perf_counter() - started, first, degraded)


@contextmanager
def served(words: list[str]) -> Iterator[Server]:
    """`words` are followed by a port."""
    with socket.create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    server = Server(psutil.Popen([*words, str(port)], stdout=subprocess.DEVNULL), f"http://127.0.0.1:{port}")
    try:
        deadline = time.monotonic() + 300
        while server.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(f"{server.url}/healthz", timeout=5):
                break
            time.sleep(0.5)
        else:
            raise SystemExit(f"{words} did not start")
        yield server
    finally:
        if server.process.poll() is None:
            server.process.terminate()
            server.process.wait(120)
