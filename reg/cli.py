"""The command line. Results go to stdout and progress to stderr; bad input exits 2, and failed work 1."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from reg.errors import InputError, JobError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"reg: {message}; see `{self.prog} --help`\n")


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="reg", description="Train and run a model of empathetic replies.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"reg {version('reg-dialogue')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False)

    inputs = "OpenAI-style JSON Lines, EmpatheticDialogues CSV, empatheticdialogues:SPLIT, or an output of `reg tag`"

    demo = command("demo", "run the whole pipeline on the bundled sample")
    demo.add_argument("--out", default="runs/demo", metavar="RUN", help="the run's folder (default: runs/demo)")

    tag = command("tag", "tag each reply of a corpus with the four attributes")
    tag.add_argument("inputs", nargs="+", metavar="INPUT", help=inputs)
    tag.add_argument("--out", required=True, metavar="PATH", help="a folder, or a .parquet, .jsonl or .csv file")
    tag.add_argument("--overwrite", action="store_true", help="replace an earlier output once the new one is complete")

    train = command("train", "train a run, or resume it")
    train.add_argument("config", metavar="CONFIG", help="a preset (demo, quick, cpu, gpu) or a YAML file")
    train.add_argument("--out", required=True, metavar="RUN", help="the run's folder or URI")

    generate = command("generate", "write a run's replies to a corpus")
    evaluate = command("evaluate", "score a run on a corpus")
    chat = command("chat", "talk to a run")
    for reader in (generate, evaluate, chat):
        reader.add_argument("run", metavar="RUN", help="the folder or URI of a finished run")
    for reader in (generate, evaluate):
        reader.add_argument("input", metavar="INPUT", help=inputs)
        reader.add_argument("--limit", type=_count, metavar="N", help="use only the first N pairs")
    generate.add_argument("--out", required=True, metavar="FILE.jsonl", help="where the replies go")
    generate.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable (greedy decoding always is)")
    generate.add_argument(
        "--attribute", action="append", default=[], metavar="NAME=LEVEL", help="ask for a level, as in exploration=high"
    )
    evaluate.add_argument("--json", action="store_true", help="print JSON instead of tables")

    for reader in (generate, evaluate, chat):
        reader.add_argument(
            "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as decoding.temperature=0.7"
        )
    for trainer in (demo, train):
        trainer.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as workers=2")
    for job in (demo, tag, train):
        job.add_argument("--address", help="join this Ray cluster (default: RAY_ADDRESS, or else start a private one)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse takes no positional argument that follows an option once its list has been matched.
    args, rest = parser.parse_known_args(argv)
    if options := [word for word in rest if word.startswith("-")]:
        parser.error(f"unknown option {options[0]}")
    (args.inputs if args.command == "tag" else args.overrides).extend(rest)

    try:
        from reg import commands

        getattr(commands, args.command)(args)
    except (InputError, JobError, OSError) as error:
        print(f"reg: {' '.join(str(error).split())}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        resumable = args.command in ("demo", "tag", "train")
        print("\nreg: stopped; the same command resumes" if resumable else "", file=sys.stderr)
        return 130
    return 0
