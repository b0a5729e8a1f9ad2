"""The commands and their arguments. It imports nothing heavy, so that `reg --help` answers at once."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

from reg.config.emotions import NAMED
from reg.config.reading import FIELDS, SAME_ID, is_field, is_side


class _Parser(argparse.ArgumentParser):
    """A parser that reports an error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"reg: {message}; see `{self.prog} --help`\n")


def _positive_integer(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, which is a number below 65536")
    return int(text)


def _rating(text: str) -> float:
    with suppress(ValueError):
        if 1 <= float(text) <= 5:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a score from 1 to 5, such as 3.2")


def _add_job_arguments(job: argparse.ArgumentParser, inputs_help: str) -> None:
    """Add the arguments that `reg tag` and `reg score` share."""
    job.add_argument("inputs", nargs="+", metavar="INPUT", help=inputs_help)
    job.add_argument("--out", required=True, metavar="PATH", help="a folder, or a .parquet, .jsonl or .csv file")
    job.add_argument("--overwrite", action="store_true", help="replace an earlier output once the new one is complete")
    job.add_argument(
        "--on-error",
        choices=("stop", "skip"),
        default="stop",
        help="at a bad row: stop (the default), or write it to PATH.rejects.jsonl and go on",
    )
    job.add_argument(
        "--report", nargs="?", const="", metavar="FILE.html", help="write an HTML report (default: PATH.report.html)"
    )
    job.add_argument(
        "--by", action="append", default=[], metavar="COLUMN", help="compare its groups, such as teams; may be repeated"
    )
    job.add_argument("--every", choices=("day", "week", "month"), help="the period of the trend (default: week)")
    job.add_argument(
        "--affect", action="store_true", help="add valence, arousal and dominance, at about half the speed"
    )
    job.add_argument("--no-risk", action="store_true", help="leave out the risk column, which is slow")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="reg", description="Train and run a model of empathetic replies.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"reg {version('reg-dialogue')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )

    inputs_help = (
        "a JSON, JSON Lines, CSV, TSV, Parquet or xlsx file; a folder, glob or URI; or empatheticdialogues:SPLIT"
    )

    tour = command("tour", "score a sample file, and hear the ready-made run's replies")
    tour.add_argument("--out", default="runs/tour", metavar="FOLDER", help="for the scores (default: runs/tour)")
    tour.add_argument("--model", metavar="NAME", help="another Hugging Face chat model")
    demo = command("demo", "train a small run on the bundled sample")
    demo.add_argument("--out", default="runs/demo", metavar="RUN", help="the run's folder (default: runs/demo)")

    doctor = command("doctor", "check this machine or a cluster, and say how to mend what is wrong")
    doctor.add_argument("--out", default="runs", metavar="FOLDER", help="the folder or URI for runs (default: runs)")

    preview = command("preview", "show how a corpus will be read")
    preview.add_argument("inputs", nargs="+", metavar="INPUT", help=inputs_help)

    tag = command("tag", "tag each reply of a corpus with the four attributes")
    score = command("score", "score each reply of a corpus for empathy, and tag it")
    for subparser in (tag, score):
        _add_job_arguments(subparser, inputs_help)
    score.add_argument("--min", type=_rating, metavar="SCORE", help="exit with 1 if the mean empathy is below this")
    score.add_argument("--baseline", metavar="PATH", help="an earlier --out; exit with 1 if empathy is clearly lower")
    score.add_argument("--ratings", metavar="SHEET", help="your own marks, as conversation_id, turn and rating")
    score.add_argument("--json", action="store_true", help="print JSON instead of tables")
    score.add_argument("--llm-url", metavar="URL", help="let this OpenAI-compatible server give the scores")
    score.add_argument("--llm-model", metavar="NAME", help="its model; its key goes in REG_LLM_API_KEY")
    score.add_argument(
        "--llm-concurrency", type=_positive_integer, default=8, metavar="N", help="requests at a time (default: 8)"
    )

    train = command("train", "train a run or a tagger, or resume that")
    presets_help = "a preset (ready, demo, quick, cpu, paper, gpu, chat, 8b, retriever, tagger) or a YAML file"
    train.add_argument("config", metavar="CONFIG", help=presets_help)
    train.add_argument("--out", required=True, metavar="RUN", help="the run's folder or URI")

    tune = command("tune", "make a new run from a finished one, with one more skill")
    generate = command("generate", "write a run's replies to a corpus")
    evaluate = command("evaluate", "measure a run on a corpus")
    chat = command("chat", "talk to a run")
    serve = command("serve", "serve a run behind an OpenAI-compatible API, with a chat page")
    index_commands = command("index", "change a run's exemplars without retraining").add_subparsers(
        dest="change", required=True
    )
    add = index_commands.add_parser("add", help="add conversations; a known id is replaced", allow_abbrev=False)
    remove = index_commands.add_parser(
        "remove", help="delete conversations' text, and keep them out", allow_abbrev=False
    )
    listing = index_commands.add_parser("list", help="show what the index holds", allow_abbrev=False)
    split = index_commands.add_parser(
        "split", help="divide the index into another number of shards", allow_abbrev=False
    )
    export = command("export", "write a run's generator as a plain Hugging Face model")
    for subparser in (tune, generate, evaluate, export, add, remove, listing, split):
        subparser.add_argument("run", metavar="RUN", help="the folder or URI of a finished run, or reg:ready")
    for subparser in (chat, serve):
        subparser.add_argument("run", nargs="?", metavar="RUN", help="a finished run (default: the ready-made one)")
    tune.add_argument(
        "config",
        metavar="CONFIG",
        help="score, affect, ratings, adversarial, intention, search, likelihood, or a YAML file",
    )
    tune.add_argument("--out", required=True, metavar="NEW_RUN", help="the new run's folder or URI")
    add.add_argument("inputs", nargs="+", metavar="INPUT", help=inputs_help)
    add.add_argument("--all", action="store_true", help="also add the pairs that the scorer rates poorly")
    remove.add_argument("inputs", nargs="*", default=[], metavar="CONVERSATION_ID")
    remove.add_argument("--ids", metavar="FILE", help="a file with an id on each line")
    add.add_argument("--keep", action="append", default=[], metavar="COLUMN,…", help="columns to filter and delete by")
    for subparser in (remove, listing):
        subparser.add_argument(
            "--where", action="append", default=[], metavar="COLUMN=VALUE", help="those with this kept value"
        )
    listing.add_argument("--json", action="store_true", help="print JSON instead of tables")
    split.add_argument("--shards", type=_positive_integer, required=True, metavar="N")
    export.add_argument("--out", required=True, metavar="FOLDER", help="a new folder")
    serve.add_argument(
        "--mode", choices=("observe", "guide", "choose"), help="with --llm-url: what to do to replies (default: guide)"
    )
    serve.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs REG_API_KEY or --no-auth")
    serve.add_argument("--port", type=_port, default=8000, help="default: 8000")
    serve.add_argument("--no-auth", action="store_true", help="answer other machines even without REG_API_KEY")
    for subparser in (generate, evaluate):
        subparser.add_argument("input", metavar="INPUT", help=inputs_help)
        some = subparser.add_mutually_exclusive_group()
        some.add_argument("--limit", type=_positive_integer, metavar="N", help="use only the first N pairs")
        some.add_argument("--sample", type=_positive_integer, metavar="N", help="use a random N, the same each time")
    generate.add_argument("--out", required=True, metavar="FILE.jsonl", help="where the replies go")
    generate.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable (greedy decoding always is)")
    generate.add_argument(
        "--attribute", action="append", default=[], metavar="NAME=LEVEL", help="ask for a level, as in exploration=high"
    )
    generate.add_argument("--rival", action="store_true", help="write another candidate than the best, for rating")
    for subparser in (generate, chat):
        subparser.add_argument(
            "--emotion", help=f"{', '.join(NAMED)}; or values from 0 to 1, as in valence=0.8,arousal=0.2"
        )
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of tables")
    evaluate.add_argument(
        "--replies", metavar="FILE", help="score these instead; each has conversation_id, turn, reply"
    )

    ablate = command("ablate", "train and score variants of a config, to see what each part of the method adds")
    ablate.add_argument("config", metavar="CONFIG", help=presets_help)
    ablate.add_argument("--out", required=True, metavar="FOLDER", help="for the variants' runs, the table and the plot")
    ablate.add_argument("--test", dest="input", metavar="INPUT", help="score on this corpus, not the validation pairs")
    ablate.add_argument("--limit", type=_positive_integer, metavar="N", help="use only its first N pairs")
    ablate.add_argument(
        "--only", default="", metavar="VARIANT,…", help="beside full REG, such as no-retrieval,semantic"
    )

    compare = command("compare", "write a blinded sheet for rating two systems' replies, or read filled ones")
    compare.add_argument("first", metavar="A.jsonl", help="replies, as `reg generate` writes them")
    compare.add_argument("second", metavar="B.jsonl", help="another system's, to the same turns")
    rate = command("rate", "have several systems' replies marked from 1 to 5, blind, by people or an LLM")
    rate.add_argument("inputs", nargs="+", metavar="REPLIES.jsonl", help="a file for each system; the first is yours")
    for subparser in (compare, rate):
        action = subparser.add_mutually_exclusive_group(required=True)
        action.add_argument("--out", metavar="SHEET.csv", help="write a sheet")
        action.add_argument("--sheets", nargs="+", action="extend", metavar="SHEET", help="print what filled ones say")
        subparser.add_argument("--limit", type=_positive_integer, metavar="N", help="put a random N turns on the sheet")
        subparser.add_argument("--llm-url", metavar="URL", help="let this OpenAI-compatible server fill the sheet in")
        subparser.add_argument("--llm-model", metavar="NAME", help="its model; its key goes in REG_LLM_API_KEY")
    compare.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as llm.concurrency=4")

    for subparser in (generate, evaluate, chat, serve):
        subparser.add_argument("--model", metavar="NAME", help="another Hugging Face chat model for the ready-made run")
        subparser.add_argument("--llm-url", metavar="URL", help="let this OpenAI-compatible server write the replies")
        subparser.add_argument("--llm-model", metavar="NAME", help="its model; its key goes in REG_LLM_API_KEY")
        subparser.add_argument(
            "--search", metavar="WHERE", help="look facts up in a folder or JSON Lines file, or at a SearXNG address"
        )
        subparser.add_argument(
            "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as decoding.temperature=0.7"
        )
    for subparser in (demo, train, tune, ablate):
        subparser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as workers=2")
    for subparser in (preview, tag, score, train, tune, generate, evaluate, ablate, add):
        subparser.add_argument(
            "--columns",
            action="append",
            metavar="FIELD=COLUMN,…",
            help=f"which column holds what, if the names are unusual; the fields are {', '.join(FIELDS)}",
        )
        subparser.add_argument(
            "--roles", action="append", metavar="ROLE=SIDE,…", help="make a role user or assistant, or skip it"
        )
        subparser.add_argument("--same-id", choices=SAME_ID, help="whether one id in several files is one conversation")
    for subparser in (tag, score, train, ablate):
        subparser.add_argument(
            "--tagger", metavar="NAME", help="fast (the default), accurate, ngrams, or a trained one's folder"
        )
    for subparser in (demo, doctor, tag, score, train, tune, ablate, serve):
        subparser.add_argument("--address", help="join this Ray cluster (default: RAY_ADDRESS, if it is set)")
        subparser.add_argument(
            "--executor",
            choices=("auto", "local", "ray"),
            default="auto",
            help="run in this process or on Ray (default: on Ray for large input, several workers or a cluster)",
        )
    return parser


def join_assignments(words: Sequence[str]) -> list[str]:
    """Let `--columns a=b c=d` mean `--columns a=b,c=d`, without taking an input or a KEY=VALUE that follows it."""
    joined: list[str] = []
    for word in words:
        option = joined[-2] if len(joined) > 1 else None
        name, _, value = word.lower().partition("=")
        if "=" in word and (
            (option == "--columns" and is_field(name)) or (option == "--roles" and "." not in name and is_side(value))
        ):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined
