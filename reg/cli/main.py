"""Run a command. Results go to stdout and progress to stderr; bad input exits with 2, and failed work with 1."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from reg.cli.arguments import build_parser, join_assignments
from reg.errors import InputError, JobError

_MODULES = {"compare": "rating", "rate": "rating"} | {name: name for name in ("doctor", "index", "preview", "tour")}
"""The module of each command that is not in `commands`."""


def main(argv: Sequence[str] | None = None) -> int:
    """Parse the arguments, run the command and return its exit code."""
    parser = build_parser()
    # Once argparse has matched a list of positionals, it rejects any more after an option, so those are added here.
    words = join_assignments(sys.argv[1:] if argv is None else argv)
    args, rest = parser.parse_known_args(words)
    if options := [word for word in rest if word.startswith("-")]:
        parser.error(f"unknown option {options[0]}")
    if rest and not {"inputs", "overrides"} & vars(args).keys():
        parser.error(f"unexpected argument {rest[0]}")
    vars(args).get("inputs", vars(args).get("overrides", [])).extend(rest)
    if args.command in ("chat", "serve") and "=" in (args.run or "") and "/" not in args.run.partition("=")[0]:
        args.overrides.insert(0, args.run)  # as in `reg chat decoding.temperature=0.7`, which names no run
        args.run = None

    if sys.platform == "win32":  # there, nothing would keep Ray from contacting cloud metadata addresses
        parser.exit(2, "reg: REG runs on Linux and macOS. On Windows, run `wsl --install`, and install REG in WSL\n")

    # Quieten Hugging Face in this process and its workers. Imported as a library, REG leaves these settings alone.
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }.items():
        os.environ.setdefault(name, value)
    from reg.runtime.progress import printable

    try:
        module = import_module(f"reg.cli.{_MODULES.get(args.command, 'commands')}")
        getattr(module, args.change if args.command == "index" else args.command)(args)
    except (InputError, JobError, OSError) as error:
        print(f"reg: {printable(str(error), 2000)}", file=sys.stderr)
        if "--columns" in str(error) or "--roles" in str(error):
            from reg.cli.preview import working_command

            if command := working_command(words, error):
                print(f"This reads it, by a guess that `reg preview` lets you check:\n  {command}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except ModuleNotFoundError as error:
        print(
            f"reg: `reg {args.command}` needs {error.name}, which is not installed; run `make install`", file=sys.stderr
        )
        return 2
    except KeyboardInterrupt:
        resumable = args.command in ("demo", "tag", "score", "train", "tune", "ablate")
        print("\nreg: stopped; the same command resumes" if resumable else "", file=sys.stderr)
        return 130
    return 0
