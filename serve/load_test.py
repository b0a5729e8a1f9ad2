"""Speed beside two baselines, failures under load, scaling, memory and shutdown: all on this machine, in one run."""

import argparse
import asyncio
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from itertools import product
from pathlib import Path

import psutil
from clients import Server, served
from joblib import Parallel, cpu_count, delayed
from tabulate import tabulate

import reg
from reg.ready.cache import open_run
from reg.reply.turn import ReplyRequest

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from watching import memory

CLIENTS = 32
SETTINGS = ["decoding.candidates=1", "serve.downscale_seconds=20"]


def bare_rate(run: str, dialogues: list, threads: int) -> float:
    """CTranslate2 alone, in batches of 32, on prompts that are ready."""
    import torch

    from reg.reply.pipeline import ReplyPipeline

    torch.set_num_threads(threads)
    pipeline = ReplyPipeline(open_run(run))
    drafts = pipeline.drafter(list(map(ReplyRequest, dialogues)))
    sources, decoding = [pipeline.writer.source(draft) for draft in drafts], pipeline.config.decoding
    pipeline.writer.engine.generate(sources[:2], decoding)
    started = time.perf_counter()
    for start in range(0, len(sources), CLIENTS):
        pipeline.writer.engine.generate(sources[start : start + CLIENTS], decoding)
    return len(sources) / (time.perf_counter() - started)


def baselines(run: str, dialogues: list) -> list[dict]:
    cores, rows = cpu_count(), []
    for label, processes, threads in (("one process", 1, cores), ("a process on each core", cores, 1)):
        shares = [dialogues[number::processes] for number in range(processes)]
        rates = Parallel(n_jobs=processes)(delayed(bare_rate)(run, share, threads) for share in shares)
        rows.append({"": f"bare CTranslate2, {label}", "requests": len(dialogues), "replies/s": sum(rates)})
    with served([sys.executable, str(Path(__file__).with_name("plain_server.py")), run]) as plain:
        plain.measure(dialogues, 1, 2)
        for clients, count in ((1, 40), (CLIENTS, 64)):
            rows.append({"": f"plain server, {clients} clients"} | plain.measure(dialogues, clients, count))
    return rows


def replicas(server: Server) -> int:
    return int(float(re.search(r"^reg_generation_replicas (.*)", server.get("/metrics"), re.MULTILINE)[1]))


def seconds_until(condition: Callable[[], object], work: Callable[[], object] = lambda: time.sleep(1)) -> int:
    started = time.monotonic()
    while not condition():
        assert time.monotonic() < started + 240
        work()
    return round(time.monotonic() - started)


async def kill_under_load(server: Server, dialogues: list, name: str, count: int) -> str:
    load, states = asyncio.ensure_future(server.load(dialogues, CLIENTS, count)), Counter()
    await asyncio.sleep(3)
    server.replicas(name)[0].kill()
    while not load.done():
        states[json.loads(await asyncio.to_thread(server.get, "/healthz"))["status"]] += 1
        await asyncio.sleep(0.5)
    outcomes = load.result()
    return (
        f"killed {name}: statuses {dict(Counter(outcome.status for outcome in outcomes))}, "
        f"{sum(outcome.degraded for outcome in outcomes)} degraded, "
        f"slowest {max(outcome.seconds for outcome in outcomes):.1f} s, /healthz said {dict(states)}"
    )


async def terminate_under_load(server: Server, dialogues: list) -> str:
    family = [server.process, *server.process.children(recursive=True)]
    load = asyncio.ensure_future(server.load(dialogues, CLIENTS, CLIENTS))
    await asyncio.sleep(0.4)
    server.process.terminate()
    statuses = Counter(outcome.status for outcome in await load)
    code, (_, left) = server.process.wait(120), psutil.wait_procs(family, 5)
    left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    return (
        f"SIGTERM with {CLIENTS} requests in hand: statuses {dict(statuses)}, exit {code}, {len(left)} processes left"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("corpus", nargs="?", default="empatheticdialogues:test")
    parser.add_argument("--soak", type=int, default=10_000, help="requests over which memory is watched")
    parser.add_argument("--brief", type=int, metavar="N", help="only compare N requests with the bare engine")
    args = parser.parse_args()
    dialogues = reg.read(args.corpus)["context"].to_pylist()[:1024]
    command = [sys.executable, "-m", "reg", "serve", args.run, *SETTINGS]
    if args.brief:
        print(f"bare CTranslate2: {bare_rate(args.run, dialogues[: args.brief], cpu_count()):.3f} replies/s")
        with served([*command, "serve.timeout_seconds=300", "--executor", "local", "--port"]) as server:
            server.measure(dialogues[-1:], 1, 1)
            return print("REG in one process:", server.measure(dialogues, CLIENTS, args.brief))

    rows = baselines(args.run, dialogues)
    with served([*command, "--executor", "local", "--port"]) as server:
        server.measure(dialogues, 1, 2)
        for (clients, count), stream in product(((1, 40), (CLIENTS, len(dialogues))), (False, True)):
            label = f"REG in one process, {clients} clients{', streamed' * stream}"
            rows.append({"": label} | server.measure(dialogues, clients, count, stream))
    with served([*command, "--executor", "ray", "--port"]) as server:
        server.measure(dialogues, 1, 2)
        for stream in (False, True):
            rows.append({"": f"REG on Ray, 1 client{', streamed' * stream}"} | server.measure(dialogues, 1, 40, stream))
        low = replicas(server)
        took = seconds_until(lambda: replicas(server) == cpu_count(), lambda: server.measure(dialogues, CLIENTS, 96))
        print(f"replicas rose from {low} to {replicas(server)} in {took} s", flush=True)
        for stream in (False, True):
            label = f"REG on Ray, {CLIENTS} clients{', streamed' * stream}"
            rows.append({"": label} | server.measure(dialogues, CLIENTS, len(dialogues), stream))
        print(tabulate(rows, "keys", floatfmt=".1f"), flush=True)

        sizes = [memory(server.process)]
        for _ in range(5 * bool(args.soak)):
            server.measure(dialogues, CLIENTS, args.soak // 5)
            sizes.append(memory(server.process))
        print(f"GB over {args.soak:,} more requests:", *(f"{size:.2f}" for size in sizes), flush=True)
        for name in ("generation", "shard-0"):
            print(asyncio.run(kill_under_load(server, dialogues, name, 1000)), flush=True)
        high = replicas(server)
        print(f"replicas fell from {high} to {low} in {seconds_until(lambda: replicas(server) == low)} s")
        print(asyncio.run(terminate_under_load(server, dialogues)))


if __name__ == "__main__":
    main()
