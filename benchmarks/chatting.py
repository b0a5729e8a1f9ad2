"""The ready-made run in conversation: its speed and memory, whether it repeats itself, and whether it obeys levels.

The chats' transcripts are printed, since only a reader can tell whether it remembers, or claims a life.
"""

import argparse
import json
import resource
import time
from itertools import product
from pathlib import Path

import numpy as np
from tabulate import tabulate

import reg
from reg.attributes.levels import ATTRIBUTES, LEVELS
from reg.generation.words import copied_share
from reg.ready.cache import open_run
from reg.reply.bot import Bot
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import ReplyRequest, Turn

CHATS = Path(__file__).with_name("data") / "chats.json"
REPEATED_SHARE = 0.5


def timed_reply(pipeline: ReplyPipeline, messages: list[dict]) -> tuple[str, float, float]:
    """Return a reply, and the seconds to its first and its last word."""
    times = []
    started = time.perf_counter()
    pipeline.submit([turn := Turn(ReplyRequest(messages), lambda *_: times.append(time.perf_counter() - started))])
    return turn.outputs[0].future.result().text, times[0], times[-1]


def chat(pipeline: ReplyPipeline, scripts: list[list[str]]) -> None:
    timings, repeats = [], 0
    for script in scripts:
        messages: list[dict] = []
        for said in script:
            earlier = [message["content"] for message in messages[1::2]]
            text, *seconds = timed_reply(pipeline, [*messages, {"role": "user", "content": said}])
            messages += [{"role": "user", "content": said}, {"role": "assistant", "content": text}]
            timings.append(seconds)
            repeats += copied_share(text, earlier, 3) >= REPEATED_SHARE
            print(f"you> {said}\nreg> {text}", flush=True)
        print()
    first, whole = np.percentile(timings, [50, 90], axis=0).T.round(1)
    print(f"Seconds at the median and the 90th percentile: first words {first}, whole reply {whole}")
    print(f"{repeats} of {len(timings)} replies take half of their word triples from earlier ones")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def obedience(pipeline: ReplyPipeline, corpus: str, count: int) -> None:
    """The run's `fast` tagger chooses among the candidates, so the `ngrams` tagger judges as well."""
    openings = [pair["context"] for pair in reg.read(corpus).to_pylist() if pair["turn"] == 2][::7]
    taggers = {name: reg.Tagger(name) for name in ("accurate", "ngrams")}
    rows = []
    for number, (name, level) in enumerate(product(ATTRIBUTES, LEVELS)):
        dialogues = openings[number * count : (number + 1) * count]
        texts = [reply.text for reply in Bot(pipeline).replies(dialogues, {name: level})]
        shares = {
            judge: np.mean([row[name] == level for row in tagger.tag(dialogues, texts)])
            for judge, tagger in taggers.items()
        }
        rows.append({"attribute": name, "level": level} | shares | {"a reply": texts[0]})
    print(tabulate(rows, "keys", floatfmt=".2f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, nargs="*", default=range(12), help="the numbers of the scripts")
    parser.add_argument("--corpus", default="empatheticdialogues:test")
    parser.add_argument("--each-level", type=int, default=20, metavar="N", help="replies to ask for with each level")
    parser.add_argument("--model", help="a chat model to take the default's place")
    args = parser.parse_args()
    pipeline = ReplyPipeline(open_run(None, args.model))
    timed_reply(pipeline, [{"role": "user", "content": "Hello"}])
    if args.chats:
        chat(pipeline, [json.loads(CHATS.read_text())[number] for number in args.chats])
    if args.each_level:
        obedience(pipeline, args.corpus, args.each_level)


if __name__ == "__main__":
    main()
