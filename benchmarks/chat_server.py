"""The untuned SmolLM2-1.7B behind /v1/chat/completions, as an upstream for proxy.py. It decodes in batches.

It has the ready-made run's engine, which on two cores reads a prompt several times as fast as llama.cpp does.
"""

import argparse
import asyncio

from aiohttp import web

from reg.ready.cache import open_run
from reg.reply.pipeline import ReplyPipeline

GATHER_SECONDS = 1


async def serve(port: int, temperature: float) -> None:
    writer = ReplyPipeline(run := open_run(None, "HuggingFaceTB/SmolLM2-1.7B-Instruct")).generator
    decoding = run.reply_config({"decoding.max_tokens": 160, "decoding.temperature": temperature}).decoding
    waiting = asyncio.Queue()

    async def complete(request: web.Request) -> web.Response:
        messages = (await request.json())["messages"]
        prompt = writer.prompts.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        waiting.put_nowait((prompt, reply := asyncio.Future()))
        tokens = await reply
        message = {"role": "assistant", "content": writer.prompts.text(tokens)}
        reason = "length" if len(tokens) >= decoding.max_tokens else "stop"
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return web.json_response({"id": "a", "object": "chat.completion", "model": "any", "choices": [choice]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    print(f"Serving http://127.0.0.1:{port}/v1", flush=True)
    while True:
        batch = [await waiting.get()]
        await asyncio.sleep(GATHER_SECONDS)
        prompts, replies = zip(*batch, *(waiting.get_nowait() for _ in range(waiting.qsize())), strict=True)
        for reply, tokens in zip(
            replies, await asyncio.to_thread(writer.engine.generate, prompts, decoding), strict=True
        ):
            reply.set_result(tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8021)
    parser.add_argument("--temperature", type=float, default=0, help="for every request")
    asyncio.run(serve(**vars(parser.parse_args())))
