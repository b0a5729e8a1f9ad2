"""REG in front of an LLM: the time that it adds, beside another proxy; or its replies, for blind rating."""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web
from replies import PLAIN_INSTRUCTION, describe, turns_of, write
from tabulate import tabulate

import reg

REPLY = "That sounds like a hard day, and no wonder you are tired of it. What happened with number {}?"
SUPPORT = Path(__file__).with_name("data") / "support.json"
WORD_SECONDS = 0.25
"""In the test of many streams, the mock takes this long for each word, so that all are open at once."""


@contextmanager
def serving(upstream: str, mode: str, *overrides: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    words = ["serve", "--port", str(port), "--llm-url", upstream, "--llm-model", "any", "--mode", mode, *overrides]
    with subprocess.Popen([sys.executable, "-m", "reg", *words], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


async def mock(request: web.Request) -> web.StreamResponse:
    """An LLM that answers at once, each time in new words, so that no score is cached."""
    body, text = await request.json(), REPLY.format(time.monotonic_ns() % 1000)
    common = {"id": "a", "created": 1, "model": "any"}
    if not body.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return web.json_response(common | {"object": "chat.completion", "choices": [choice]})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for word in [*text.split(), None]:
        choice = {
            "index": 0,
            "delta": {"content": f"{word} "} if word else {},
            "finish_reason": None if word else "stop",
        }
        await response.write(f"data: {json.dumps(common | {'choices': [choice]})}\n\n".encode())
        await asyncio.sleep(WORD_SECONDS)
    await response.write(b"data: [DONE]\n\n")
    return response


async def post(session: aiohttp.ClientSession, url: str, **body: object) -> tuple[str, float]:
    started = time.perf_counter()
    async with session.post(f"{url}/chat/completions", json={"model": "any"} | body, raise_for_status=True) as answer:
        return await answer.text(), time.perf_counter() - started


async def timed(url: str, dialogues: list[list[dict]], streams: int) -> dict[str, float]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        alone = [(await post(session, url, messages=messages))[1] for messages in dialogues[:100]]
        together = await asyncio.gather(
            *(post(session, url, messages=one, stream=True) for one in dialogues[-streams:])
        )
    return {
        "ms, median": 1000 * np.median(alone),
        "ms, 95th": 1000 * np.percentile(alone, 95),
        f"of {streams} streams, complete": sum("[DONE]" in text for text, _ in together),
        "their seconds, median": np.median([seconds for _, seconds in together]),
    }


async def speed(args: argparse.Namespace) -> None:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", mock)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", args.mock_port, backlog=1024).start()
    upstream = f"http://127.0.0.1:{args.mock_port}/v1"
    dialogues = reg.read(args.data / "empatheticdialogues/test.csv")["context"].to_pylist()[::15]
    rows = [{"": "the mock alone"} | await timed(upstream, dialogues, args.streams)]
    for mode in ("observe", "guide"):
        with serving(upstream, mode) as url:
            rows.append({"": mode} | await timed(url, dialogues, args.streams))
    if args.other:
        rows.append({"": args.other} | await timed(args.other, dialogues, args.streams))
    print(tabulate(rows, "keys", floatfmt=".1f"))


async def replies(args: argparse.Namespace) -> None:
    """The plain system has a one-line instruction. The others have none but REG's guidance."""
    turns = turns_of(args.data, args.split, args.turns)[:: args.every]
    args.folder.mkdir(parents=True, exist_ok=True)

    async def answer_all(name: str, url: str) -> None:
        limit = asyncio.Semaphore(args.clients)

        async def answer(turn: dict) -> str:
            messages = [{"role": "system", "content": PLAIN_INSTRUCTION}] * (name == "plain") + turn["context"]
            async with limit:
                text, _ = await post(session, url, messages=messages, temperature=args.temperature, max_tokens=160)
            return json.loads(text)["choices"][0]["message"]["content"]

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            write(args.folder / f"{name}.jsonl", turns, await asyncio.gather(*map(answer, turns)))
        print(describe(args.folder / f"{name}.jsonl"), flush=True)

    for name in args.systems:
        if name == "plain":
            await answer_all(name, args.llm_url)
        else:
            with serving(args.llm_url, *name.split(",")) as url:
                await answer_all(name, url)


async def support(args: argparse.Namespace) -> None:
    """Count the replies that keep the fact and the ending which a caller's own system prompt asks for."""
    task = json.loads(SUPPORT.read_text())
    with serving(args.llm_url, "guide") as guided:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            for name, url in (("the LLM alone", args.llm_url), ("guide", guided)):
                system = {"role": "system", "content": task["system"]}
                answers = await asyncio.gather(
                    *(post(session, url, messages=[system, {"role": "user", "content": one}]) for one in task["turns"])
                )
                texts = [json.loads(text)["choices"][0]["message"]["content"] for text, _ in answers]
                facts = sum(fact in text for fact, text in zip(task["turns"].values(), texts, strict=True))
                endings = sum(task["ending"] in text[-40:] for text in texts)
                print(*map(repr, texts), f"{name}: {facts} facts and {endings} endings of {len(texts)}", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of the public corpora, as recipes/README.md describes")
    parser.add_argument("--mock-port", type=int, default=8011)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--other", metavar="URL", help="another proxy, which serves the mock as the model `any`")
    parser.add_argument("--llm-url", help="write this server's replies with each system, instead of measuring time")
    parser.add_argument("--support", action="store_true", help="with --llm-url, run a support task instead")
    parser.add_argument("--systems", nargs="+", default=["plain", "guide", "choose"], metavar="MODE[,KEY=VALUE…]")
    parser.add_argument("--folder", type=Path, default=Path("runs/proxy"))
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use only every Nth turn")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--clients", type=int, default=3, help="requests at a time")
    args = parser.parse_args()
    asyncio.run((support if args.support else replies if args.llm_url else speed)(args))


if __name__ == "__main__":
    main()
