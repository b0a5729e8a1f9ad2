"""The commands of `reg index`."""

import json
from argparse import Namespace
from collections.abc import Sequence

from reg.config.reading import Options
from reg.config.training import READY
from reg.corpus.formats.text import encoding_of
from reg.errors import InputError
from reg.ready.cache import open_run
from reg.retrieval.filters import parse_conditions
from reg.run.run import Run
from reg.runtime.progress import printable
from reg.runtime.storage import Location

_MAX_SHARDS = 1024


def add(args: Namespace) -> None:
    from reg.retrieval import editing

    counts = editing.add(
        _editable(args.run), args.inputs, Options.parse(args.columns, args.roles, args.same_id), args.keep, args.all
    )
    print(
        f"Added {counts['added']:,} conversations, replaced {counts['replaced']:,}, and left out "
        f"{counts['left out']:,} that were removed earlier or rate poorly. The index is at version {counts['version']}."
    )


def remove(args: Namespace) -> None:
    from reg.retrieval import editing

    names = dict.fromkeys([*args.inputs, *(_read_ids(args.ids) if args.ids else ())])
    removal = editing.remove(_editable(args.run), names, parse_conditions(args.where))
    found = sum(map(bool, removal.matches.values()))
    print(f"Removed {found:,} of {len(removal.matches):,} conversations. The index is at version {removal.version}.")
    for name, matches in removal.matches.items():
        if not matches:
            print(f"Not found: {printable(name, 1000)}")
        elif matches != {name}:
            print(f"{printable(name, 1000)} was stored as {printable(', '.join(sorted(matches)), 1000)}")
    for name in sorted(removal.copies):
        print(f"Also removed {printable(name, 1000)}, which repeats a removed conversation")


def split(args: Namespace) -> None:
    from reg.retrieval import editing

    if args.shards > _MAX_SHARDS:
        raise InputError(f"--shards: the limit is {_MAX_SHARDS:,}")
    version = editing.split(_editable(args.run), args.shards)
    print(f"The index has {args.shards:,} shards, and is at version {version}.")


def list(args: Namespace) -> None:
    from reg.retrieval.listing import as_text, listing

    found = listing(open_run(args.run), parse_conditions(args.where))
    print(json.dumps(found, indent=1) if args.json else as_text(found))


def _editable(where: str) -> Run:
    run = open_run(where)
    if where == READY:
        raise InputError(f"{READY}: an upgrade would replace it; copy {run.folder} to a folder of yours, and name that")
    return run


def _read_ids(name: str) -> Sequence[str]:
    if (file := Location.of(name)).size() is None:
        raise InputError(f"--ids {name}: no such file; check the path")
    content = file.read_bytes()
    lines = content.decode(encoding_of(content), "replace").splitlines()
    return [line.strip().strip('"') for line in lines if line.strip()]
