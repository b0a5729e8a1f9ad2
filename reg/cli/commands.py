"""One function for each command. Each does its cheap input checks first, and only then imports torch or Ray."""

import json
import random
import shlex
import signal
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from shutil import which
from typing import TYPE_CHECKING

from tabulate import tabulate

from reg import samples
from reg.attributes.emotions import parse_typed_emotion
from reg.attributes.levels import parse_assignments
from reg.config.loading import load_config, load_tuning, parse_overrides
from reg.config.reading import Options, assignments
from reg.config.replying import Llm, ReplyConfig
from reg.config.schema import Config
from reg.corpus.pairs import Pair
from reg.corpus.reader import open_corpus
from reg.corpus.reply_files import read_replies
from reg.corpus.tagged import first_json_keys
from reg.errors import InputError, JobError
from reg.evaluation.ablation.variants import FULL, variants_of
from reg.generation.tasks import SamplingParams
from reg.generation.writers.endpoint import Endpoint
from reg.ready.cache import open_run
from reg.run.layout import Layout
from reg.run.run import Run
from reg.runtime.placement import Placement
from reg.runtime.progress import say
from reg.runtime.storage import Location
from reg.search.places import SearchSource, parse_search_source

if TYPE_CHECKING:
    from reg.tagging.job import TaggingJob
    from reg.tagging.summary import Summary


def demo(args: Namespace) -> None:
    from reg.cli.chat import explain
    from reg.evaluation.report import write_report
    from reg.reply.bot import load
    from reg.training.stages.pipeline import train

    train(load_config("demo", args.overrides), args.out, _placement(args), write_report)
    replies = load(args.out).replies([[{"role": "user", "content": prompt}] for prompt in samples.PROMPTS])
    for prompt, reply in zip(samples.PROMPTS, replies, strict=True):
        print(f"\nyou> {prompt}\nreg> {reply.text}\n{explain(reply)}")
    reg = program_name()
    out = shlex.quote(args.out)
    ideas = [
        (f"{reg} chat {out}", "talk to it, see exemplars, set attributes"),
        (f"{reg} serve {out}", "the same in a browser, and behind OpenAI's API"),
        (_report_path(args), "open it for loss curves and figures"),
        (f"{reg} train quick --out runs/quick", "train on EmpatheticDialogues"),
        (f"{reg} train quick --out runs/mine data.train=chats.jsonl", "train on your own conversations"),
    ]
    print(f"\nThis model has seen only a small, model-written sample. Try next:\n{tabulate(ideas, tablefmt='plain')}")


def tag(args: Namespace) -> None:
    _print_summary(_tagging_job(args).run(_placement(args)), "tagged", args.out)


def score(args: Namespace) -> None:
    endpoint = Endpoint.parse(args.llm_url, args.llm_model)
    job = _tagging_job(args)
    from reg.tagging.llm_scorer import LlmScorer
    from reg.tagging.scoring import Scoring

    llm = LlmScorer(endpoint, Llm(concurrency=args.llm_concurrency, timeout_seconds=900)) if endpoint else None
    summary = replace(job, scoring=Scoring.of(llm, args.min, args.baseline, args.ratings)).run(_placement(args))
    if args.json:
        print(json.dumps(summary.as_json(), indent=1))
    else:
        _print_summary(summary, "scored", args.out)
    if failures := summary.checks["failures"]:
        raise JobError(f"the gate failed: {'; '.join(failures)}")


def train(args: Namespace) -> None:
    config = _config(args)
    if config.task == "tagger":
        from reg.training.stages import tagger

        scores = tagger.train(config, args.out, _placement(args))
        print(tabulate([{"macro-F1, held out": name} | row for name, row in scores.items()], "keys", floatfmt=".2f"))
        print(f"The tagger is in {args.out}. Use it with --tagger {shlex.quote(args.out)}")
        return
    from reg.evaluation.report import write_report
    from reg.training.stages import pipeline

    pipeline.train(config, args.out, _placement(args), write_report)
    llm = " --llm-url URL --llm-model NAME" if config.task == "retriever" else ""
    chat = f"{program_name()} chat {shlex.quote(args.out)}{llm}"
    print(f"The run is in {args.out}. Open {_report_path(args)}, or try: {chat}")


def tune(args: Namespace) -> None:
    run = open_run(args.run)
    config = load_tuning(run.manifest.config, args.config, [*args.overrides, *_column_and_role_overrides(args)])
    from reg.evaluation.report import write_report
    from reg.training.tuning.pipeline import tune

    print(*tune(run, config, args.out, _placement(args), write_report), sep="\n")
    print(f"The run is in {args.out}. Open {_report_path(args)}, or try: {program_name()} chat {shlex.quote(args.out)}")


def generate(args: Namespace) -> None:
    request = {**parse_assignments(args.attribute), **parse_typed_emotion(args.emotion)}
    out = Location.of(args.out)
    if out.is_folder() or not out.name.lower().endswith(".jsonl"):
        raise InputError(f"{args.out}: --out must name a file that ends in .jsonl")
    if out == Location.of(args.input):
        raise InputError(f"{args.out}: is the input; choose another --out")
    if out.size() and not first_json_keys(out) >= {"reference", "attributes", "exemplars"}:
        raise InputError(f"{args.out}: exists, and `reg generate` did not write it; choose another --out")
    run, config, llm, search = _reply_setup(args)
    run.check_can_steer(request, llm is not None)
    if args.rival and (config.llm if llm else config.decoding).candidates == 1:
        raise InputError("--rival needs several candidates; add decoding.candidates=6")
    pairs = _read_pairs(args)
    from reg.evaluation.generate import write_replies
    from reg.reply.pipeline import ReplyPipeline

    pipeline = ReplyPipeline(run, config, llm, search, in_bulk=True)
    write_replies(pipeline, pairs, out, request, SamplingParams(seed=args.seed, rival=args.rival))
    print(f"Wrote {len(pairs):,} replies to {args.out}")


def evaluate(args: Namespace) -> None:
    if args.replies and (args.llm_url or args.search or args.overrides):
        raise InputError(
            "--replies scores replies that are written already; leave out --llm-url, --search and KEY=VALUE"
        )
    run, config, llm, search = _reply_setup(args, must_reply=False)
    answers = args.replies and read_replies(args.replies)
    pairs = _read_pairs(args)
    from reg.evaluation.evaluate import evaluate, evaluate_replies
    from reg.evaluation.tables import summary
    from reg.reply.pipeline import ReplyPipeline

    if answers:
        results = evaluate_replies(run, pairs, answers, args.replies)
    else:
        results = evaluate(ReplyPipeline(run, config, llm, search, in_bulk=True), pairs)
    print(json.dumps(results, indent=1) if args.json else summary(results))


def ablate(args: Namespace) -> None:
    only = [name.strip().lower().replace("_", "-") for name in args.only.split(",") if name.strip()]
    configs = variants_of(_config(args), only)
    if args.limit and not args.input:
        raise InputError("--limit needs --test; data.valid_pairs sets how many validation pairs there are")
    test = _read_pairs(args, configs[FULL].data.options) if args.input else []
    from reg.evaluation.ablation.study import ablate

    print(ablate(configs, Location.of(args.out), test, _placement(args)))
    say(f"The table, the plot, the runs and their replies are in {args.out}")


def export(args: Namespace) -> None:
    if (out := Location.of(args.out)).exists() and (not out.is_folder() or out.children(hidden=True)):
        raise InputError(f"{args.out}: exists; give --out a new folder")
    if not (run := open_run(args.run)).has_generator:
        raise InputError(f"{args.run}: has a retriever and no generator, so there is no model to export")
    from reg.evaluation.export import export

    export(run, out)
    print(f"The model is in {args.out}. Its README.md shows how to use it.")


def chat(args: Namespace) -> None:
    emotion = parse_typed_emotion(args.emotion)
    run, config, llm, search = _reply_setup(args)
    run.check_can_steer(emotion, llm is not None)
    from reg.cli.chat import Chat
    from reg.reply.pipeline import ReplyPipeline

    Chat(ReplyPipeline(run, config, llm, search), emotion).run()


def serve(args: Namespace) -> None:
    from reg.serving import command
    from reg.serving.settings import Settings

    args.overrides += [f"serve.mode={args.mode}"] * bool(args.mode)
    command.run(
        Settings.of(*_reply_setup(args, must_reply=False), args.no_auth), args.host, args.port, _placement(args)
    )


def _tagging_job(args: Namespace) -> "TaggingJob":
    options = Options.parse(args.columns, args.roles, args.same_id)
    from reg.tagging.job import TaggingJob

    return TaggingJob(
        inputs=args.inputs,
        out=args.out,
        options=options,
        tagger=args.tagger or "fast",
        with_affect=args.affect,
        with_risk=not args.no_risk,
        overwrite=args.overwrite,
        skip_bad_rows=args.on_error == "skip",
        by=args.by,
        every=args.every,
        report=args.report,
    )


def _print_summary(summary: "Summary", done: str, out: str) -> None:
    from reg.tagging.terminal import as_text

    shown = (
        as_text(summary) if summary.tally.pairs else "Nobody has replied in this input, so there is nothing to judge."
    )
    print(f"{shown}\n\nWrote {summary.tally.pairs:,} {done} pairs to {out}, by {summary.judge}")
    print(*(f"Wrote {other}\n" for other in summary.written), sep="", end="")


def _placement(args: Namespace) -> Placement:
    if args.command != "serve":
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a job releases its lock
    return Placement(args.executor, args.address)


def _config(args: Namespace) -> Config:
    tagger = [f"data.tagger={args.tagger}"] if args.tagger else []
    return load_config(args.config, [*args.overrides, *tagger, *_column_and_role_overrides(args)])


def _report_path(args: Namespace) -> str:
    return f"{args.out}/{Layout(Location.of(args.out)).report.name}"


def _column_and_role_overrides(args: Namespace) -> list[str]:
    """Return `--columns`, `--roles` and `--same-id` as KEY=VALUE overrides of the config."""
    mappings = {key: assignments(vars(args)[key], f"--{key} a=b") for key in ("columns", "roles")}
    overrides = [f"data.{key}.{name}={value}" for key, mapping in mappings.items() for name, value in mapping.items()]
    return overrides + [f"data.same_id={args.same_id}"] * bool(args.same_id)


def _read_pairs(args: Namespace, options: Options | None = None) -> list[Pair]:
    """Return the input's pairs, up to `--limit`, or a `--sample` of them in their order."""
    with open_corpus([args.input], options or Options.parse(args.columns, args.roles, args.same_id)) as corpus:
        pairs: list[Pair] = []
        for batch in corpus.batches(4096):
            pairs += batch.slice(0, args.limit and args.limit - len(pairs)).to_pylist()
    say(f"Read {corpus.tally.line()}")
    if (sample := vars(args).get("sample")) and sample < len(pairs):
        return [pairs[n] for n in sorted(random.Random(0).sample(range(len(pairs)), sample))]
    return pairs


def _reply_setup(
    args: Namespace, must_reply: bool = True
) -> tuple[Run, ReplyConfig, Endpoint | None, SearchSource | None]:
    """Return the run, its reply config with the overrides applied, and the LLM and search source if they are given."""
    llm = Endpoint.parse(args.llm_url, args.llm_model)
    overrides = parse_overrides(args.overrides)
    run = open_run(args.run, args.model, needs_generator=llm is None)
    if must_reply:
        run.check_can_reply(llm is not None)
    if search := parse_search_source(args.search):
        run.check_can_search(llm is not None)
    return run, run.reply_config(overrides), llm, search


def program_name() -> str:
    """Return how this program was started, so that suggested commands can be pasted even if `reg` is not on PATH."""
    started = Path(sys.argv[0])
    if started.stem != "reg":
        return "python -m reg"
    if which("reg") == str(started):
        return "reg"
    return shlex.quote(str(started.relative_to(Path.cwd()) if started.is_relative_to(Path.cwd()) else started))
