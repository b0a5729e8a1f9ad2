"""What each command does. Each checks its cheap input first, and imports torch or Ray only after that."""

import json
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from shutil import which

from tabulate import tabulate

from reg import samples
from reg.ablation.variants import FULL, variants_of
from reg.attributes.emotions import parse_typed_emotion
from reg.attributes.levels import parse_assignments
from reg.config import Config
from reg.configuring import load_config, load_tuning, parse_overrides, validated
from reg.corpus.options import Options, assignments
from reg.corpus.pairs import Pair
from reg.corpus.reader import open_corpus
from reg.corpus.rows import NOT_UTF8
from reg.errors import InputError
from reg.evaluation.reply_files import read_replies
from reg.generation.endpoint import Endpoint
from reg.generation.jobs import Wishes
from reg.progress import printable, say
from reg.run import Run
from reg.search.places import Place, parse_place
from reg.storage import Location


def demo(args: Namespace) -> None:
    from reg.bot import load
    from reg.chat import explain
    from reg.training.pipeline import train

    train(load_config("demo", args.overrides), args.out, args.address)
    replies = load(args.out).replies([[{"role": "user", "content": prompt}] for prompt in samples.PROMPTS])
    for prompt, reply in zip(samples.PROMPTS, replies, strict=True):
        print(f"\nyou> {prompt}\nreg> {reply.text}\n{explain(reply)}")
    reg, out = _own_name(), shlex.quote(args.out)
    ideas = [
        (f"{reg} chat {out}", "talk to it, see exemplars, set attributes"),
        (f"{reg} serve {out}", "the same in a browser, and behind OpenAI's API"),
        (f"{args.out}/report.html", "open it for loss curves and figures"),
        (f"{reg} train quick --out runs/quick", "train on EmpatheticDialogues"),
        (f"{reg} train quick --out runs/mine data.train=chats.jsonl", "train on your own conversations"),
    ]
    print(f"\nThis model has seen only a small, model-written sample. Try next:\n{tabulate(ideas, tablefmt='plain')}")


def tag(args: Namespace) -> None:
    options = Options.parse(args.columns, args.roles)
    from reg.attributes.job import Job

    summary = Job(
        inputs=args.inputs,
        out=args.out,
        options=options,
        tagger=args.tagger or "fast",
        with_affect=args.affect,
        overwrite=args.overwrite,
        skip_bad_rows=args.on_error == "skip",
        by=args.by,
        report=args.report,
    ).run(args.address)
    print(f"{summary.text()}\n\nWrote {summary.tally.pairs:,} tagged pairs to {args.out}, by {summary.tagger}")
    print(*(f"Wrote {other}\n" for other in summary.written), sep="", end="")


def train(args: Namespace) -> None:
    config = _config(args)
    if config.task == "tagger":
        from reg.training import tagger

        scores = tagger.train(config, args.out, args.address)
        print(tabulate([{"macro-F1, held out": name} | row for name, row in scores.items()], "keys", floatfmt=".2f"))
        print(f"The tagger is in {args.out}. Use it with --tagger {shlex.quote(args.out)}")
        return
    from reg.training import pipeline

    pipeline.train(config, args.out, args.address)
    llm = " --llm-url URL --llm-model NAME" if config.task == "retriever" else ""
    chat = f"{_own_name()} chat {shlex.quote(args.out)}{llm}"
    print(f"The run is in {args.out}. Open {args.out}/report.html, or try: {chat}")


def tune(args: Namespace) -> None:
    run = Run.open(args.run)
    config = load_tuning(run.manifest.config, args.config, [*args.overrides, *_as_overrides(args)])
    from reg.tuning.pipeline import tune

    print(*tune(run, config, args.out, args.address), sep="\n")
    print(f"The run is in {args.out}. Open {args.out}/report.html, or try: {_own_name()} chat {shlex.quote(args.out)}")


def generate(args: Namespace) -> None:
    request, out = {**parse_assignments(args.attribute), **parse_typed_emotion(args.emotion)}, Location.of(args.out)
    if out.is_folder() or not out.name.lower().endswith(".jsonl"):
        raise InputError(f"{args.out}: --out must name a file that ends in .jsonl")
    if out == Location.of(args.input):
        raise InputError(f"{args.out}: is the input; choose another --out")
    run, config, llm, _ = source = _run(args)
    run.check_request(request, llm is not None)
    if args.rival and (llm or config.decoding.candidates == 1):
        raise InputError("--rival needs the run's own generator, and several candidates; add decoding.candidates=6")
    pairs = _pairs(args)
    from reg.bot import Replier
    from reg.evaluation.replies import write_replies

    write_replies(Replier(*source, in_bulk=True), pairs, out, request, Wishes(seed=args.seed, rival=args.rival))
    print(f"Wrote {len(pairs):,} replies to {args.out}")


def evaluate(args: Namespace) -> None:
    if args.replies and (args.llm_url or args.search or args.overrides):
        raise InputError(
            "--replies scores replies that are written already; leave out --llm-url, --search and KEY=VALUE"
        )
    source, answers, pairs = _run(args, must_reply=False), args.replies and read_replies(args.replies), _pairs(args)
    from reg.bot import Replier
    from reg.evaluation.evaluate import evaluate, evaluate_replies
    from reg.evaluation.tables import summary

    if answers:
        results = evaluate_replies(source[0], pairs, answers, args.replies)
    else:
        results = evaluate(Replier(*source, in_bulk=True), pairs)
    print(json.dumps(results, indent=1) if args.json else summary(results))


def ablate(args: Namespace) -> None:
    only = [name.strip().lower().replace("_", "-") for name in args.only.split(",") if name.strip()]
    configs = variants_of(_config(args), only)
    if args.limit and not args.input:
        raise InputError("--limit needs --test; data.valid_pairs sets how many validation pairs there are")
    test = _pairs(args, configs[FULL].data.options) if args.input else []
    from reg.ablation.study import ablate

    print(ablate(configs, Location.of(args.out), test, args.address))
    say(f"The table, the plot, the runs and their replies are in {args.out}")


def compare(args: Namespace) -> None:
    from reg.rating import model, preference, sheet

    llm, overrides = Endpoint.parse(args.llm_url, args.llm_model), parse_overrides(args.overrides)
    if other := next((key for key in overrides if not key.startswith("llm.")), None):
        raise InputError(f"{other}: `reg compare` takes only llm keys, such as llm.concurrency=4")
    if args.sheets and (llm or args.limit):
        raise InputError("--limit and --llm-url go with --out, not with --sheets")
    items, sheets = sheet.items_of(args.first, args.second)[: args.limit], args.sheets
    if args.out:
        if (out := Location.of(args.out)).exists() or not out.name.lower().endswith(".csv"):
            raise InputError(f"{args.out}: --out must name a new .csv file, so that no ratings are lost")
        if not llm:
            sheet.write_sheet(items, out)
            print(f"Wrote {len(items):,} items to {args.out}. Give each rater a copy.\n{sheet.INSTRUCTIONS}")
            return
        choices, sheets = model.rate(items, llm, validated(Config, overrides).llm), [args.out]
        sheet.write_sheet(items, out, choices, f"{sheet.MODEL_LABELLED}: {llm.model}")
    ratings = sheet.read_sheets(sheets, items)
    print(f"{args.first} against {args.second}, with 95% intervals\n\n{preference.summary(ratings)}")


def chat(args: Namespace) -> None:
    emotion, source = parse_typed_emotion(args.emotion), _run(args)
    source[0].check_request(emotion, source[2] is not None)
    from reg.bot import Replier
    from reg.chat import Chat

    Chat(Replier(*source), emotion).run()


def serve(args: Namespace) -> None:
    from reg.serving import command
    from reg.serving.settings import Settings

    command.run(Settings.of(*_run(args), args.no_auth), args.host, args.port, args.address)


def index_add(args: Namespace) -> None:
    from reg.retrieval import editing

    counts = editing.add(Run.open(args.run), args.inputs, Options.parse(args.columns, args.roles))
    print(
        f"Added {counts['added']:,} conversations, replaced {counts['replaced']:,}, and left out "
        f"{counts['left out']:,} that were removed earlier. The index is at version {counts['version']}."
    )


def index_remove(args: Namespace) -> None:
    from reg.retrieval import editing

    names = dict.fromkeys([*args.inputs, *(_ids_in(args.ids) if args.ids else ())])
    if not names:
        raise InputError("no conversation to remove; give ids, or --ids with a file that has one on each line")
    found, version = editing.remove(Run.open(args.run), names)
    print(f"Removed {len(found):,} of {len(names):,} conversations. The index is at version {version}.")
    print(*(f"Not found: {printable(name, 1000)}\n" for name in names if name not in found), sep="", end="")


def _config(args: Namespace) -> Config:
    tagger = [f"data.tagger={args.tagger}"] if args.tagger else []
    return load_config(args.config, [*args.overrides, *tagger, *_as_overrides(args)])


def _as_overrides(args: Namespace) -> list[str]:
    maps = {key: assignments(vars(args)[key], f"--{key} a=b") for key in ("columns", "roles")}
    return [f"data.{key}.{name}={value}" for key, own in maps.items() for name, value in own.items()]


def _pairs(args: Namespace, options: Options | None = None) -> list[Pair]:
    with open_corpus([args.input], options or Options.parse(args.columns, args.roles)) as corpus:
        pairs: list[Pair] = []
        for batch in corpus.batches(4096):
            pairs += batch.slice(0, args.limit and args.limit - len(pairs)).to_pylist()
    say(f"Read {corpus.tally.line()}")
    return pairs


def _run(args: Namespace, must_reply: bool = True) -> tuple[Run, Config, Endpoint | None, Place | None]:
    """The run, its config with the changes that were asked for, and the LLM and the place to search, if named."""
    run, llm = Run.open(args.run), Endpoint.parse(args.llm_url, args.llm_model)
    if must_reply:
        run.check_can_reply(llm is not None)
    if search := parse_place(args.search):
        run.check_can_search(llm is not None)
    return run, run.config_with(parse_overrides(args.overrides)), llm, search


def _ids_in(name: str) -> list[str]:
    if (file := Location.of(name)).size() is None:
        raise InputError(f"--ids {name}: no such file; check the path")
    try:
        lines = file.read_bytes().decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"--ids {name}: {NOT_UTF8}") from None
    return [line.strip().strip('"') for line in lines if line.strip()]


def _own_name() -> str:
    """How this command was started, so that advice can be pasted even if `reg` is not on PATH."""
    started = Path(sys.argv[0])
    if started.stem != "reg":
        return "python -m reg"
    if which("reg") == str(started):
        return "reg"
    return shlex.quote(str(started.relative_to(Path.cwd()) if started.is_relative_to(Path.cwd()) else started))
