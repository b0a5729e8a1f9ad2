"""The load test's baseline: FastAPI, transformers and FAISS in one process, with a run's weights. RUN PORT."""

import sys

import torch
import uvicorn
from fastapi import FastAPI

from reg.bot import Replier
from reg.generation.jobs import Wishes
from reg.run import Run

run = Run.open(sys.argv[1])
replier = Replier(run, run.config_with({"decoding.engine": "torch", "decoding.candidates": 1}))
app = FastAPI()


@app.get("/healthz")
def health() -> None:
    return None


# `async`, so that requests take turns with all the cores.
@app.post("/v1/chat/completions")
async def chat(body: dict) -> dict:
    with torch.inference_mode():
        [reply] = replier.write(replier.draft([body["messages"]], [{}], [()]), [Wishes()])
    return {"choices": [{"message": {"content": reply.text}}]}


uvicorn.run(app, port=int(sys.argv[2]), log_level="warning")
