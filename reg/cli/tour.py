"""`reg tour`: a first look at scoring and at talking, with no training."""

import shlex
import sys
from argparse import Namespace

from tabulate import tabulate

from reg import samples
from reg.cli.chat import Chat
from reg.cli.commands import program_name
from reg.config.reading import Options
from reg.ready.cache import open_run
from reg.reply.bot import Bot
from reg.reply.pipeline import ReplyPipeline
from reg.runtime.placement import Placement
from reg.tagging.job import TaggingJob
from reg.tagging.scoring import Scoring
from reg.tagging.terminal import as_text

_SHOWN_PROMPTS = 3


def tour(args: Namespace) -> None:
    scored = f"{args.out}/scored.csv"
    job = TaggingJob(
        inputs=[str(samples.TICKETS)],
        out=scored,
        options=Options(),
        tagger="fast",
        overwrite=True,
        by=["team"],
        scoring=Scoring.of(None, None, None, None),
        report="",
    )
    print(f"{as_text(job.run(Placement('local')))}\n\nThe scored sample is in {scored}, with a report beside it.\n")

    pipeline = ReplyPipeline(open_run(None, args.model))
    for prompt in samples.PROMPTS[:_SHOWN_PROMPTS]:
        print(f"\nyou> {prompt}", flush=True)
        print(f"reg> {Bot(pipeline).reply([{'role': 'user', 'content': prompt}]).text}", flush=True)
    reg = program_name()
    model = f" --model {shlex.quote(args.model)}" if args.model else ""
    ideas = [
        (f"{reg} chat{model}", "talk to it"),
        (f"{reg} serve{model}", "the same in a browser, and behind OpenAI's API"),
        (f"{reg} preview export.csv", "see how your own conversations are read"),
        (f"{reg} score export.csv --out scored.csv --report", "score them"),
    ]
    print(f"\nTry next:\n{tabulate(ideas, tablefmt='plain')}\n")
    if sys.stdin.isatty() and sys.stdout.isatty():
        Chat(pipeline, {}).run()
