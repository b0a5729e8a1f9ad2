"""Resolves the inputs that a user names (files, folders, globs, URIs, public corpora) to the files to read."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from reg import samples
from reg.corpus.sources import empathetic, epitome
from reg.errors import InputError
from reg.runtime.storage import Location, PathLike

UNFINISHED = "UNFINISHED.parquet"
"""Marks an output folder that is being written. It is invalid Parquet, so that other programs refuse the folder too."""
REJECTS = ".rejects.jsonl"
UNANSWERED = ".unanswered.jsonl"
READABLE = re.compile(r"(?i).*(?P<suffix>\.(json|jsonl|ndjson|csv|tsv|parquet|xlsx)(\.gz)?)")
_PART = re.compile(r"(part-\d{5}.*|data_\d+|(?P<split>.+)-\d{5}-of-\d{5}.*)\.parquet")
"""Matches the names that REG, Spark, DuckDB and `datasets` give to the parts of one table."""
_HOUSEKEEPING = re.compile(r"/(_(?!chat\.txt)|~\$)")
_UNKNOWN_TERMS = "Those of the conversations' source, which the file does not state"
_BESIDE = {
    "utterances.jsonl": "conversations corpus index speakers users",
    "channels.json": "channels users groups dms mpims integration_logs canvases lists file_conversations org_users "
    "huddle_transcripts",
    "chat.html": "user message_feedback model_comparisons shared_conversations sora",
}
"""By a file that marks the folder of ConvoKit, Slack or ChatGPT, the JSON files there that hold no messages."""
_WHATSAPP = re.compile(r"(?i)(_chat|.*whatsapp.*)\.txt")
_GLOB = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Source:
    """One input file."""

    file: Location
    name: str
    """The name shown in messages."""
    scope: str
    """The path within which an id means one conversation: the file's or, for a numbered Parquet part, its folder's."""
    found: bool = False
    """Whether the file was found in a folder or by a glob, in which case it may be empty."""
    partitions: dict[str, str] = field(default_factory=dict)
    """The column values that are stored only in its folders' names, as in team=north/."""
    frame: Any = field(default=None, compare=False)
    """Rows in memory, which are read instead of the file."""


def in_memory(frame: Any) -> Source:
    name = f"the {type(frame).__name__}"
    return Source(Location.of(name), name, name, frame=() if frame is None else frame)


def terms_of(source: Source, layout: str) -> str:
    """Return the credit and terms of use that apply to a file, given how it is read."""
    if layout == empathetic.NAME:
        return empathetic.TERMS
    if "context=seeker_post" in layout.lower():
        return epitome.TERMS
    return samples.TERMS if source.name in samples.BUNDLED else _UNKNOWN_TERMS


def find_files(inputs: Sequence[PathLike | Source], passed_over: Counter[str]) -> list[Source]:
    """Return the files that the inputs refer to, in order. Raise `InputError` if a file is given twice."""
    if not inputs:
        raise InputError("no input: give at least one file")
    sources: dict[str, Source] = {}
    for given in inputs:
        for source in [given] if isinstance(given, Source) else _expand(os.fspath(given), passed_over):
            if sources.setdefault(source.file.path, source) is not source:
                raise InputError(f"{source.name}: given twice; name each input once")
    return list(sources.values())


def total_bytes(files: Iterable[Source]) -> int:
    return sum(source.file.size() or 0 for source in files)


def unprefixed(conversation_id: str, file_names: Collection[str]) -> set[str]:
    """Return the id and, if it starts with a file's name from `prefixes`, the user's original id too.

    `file_names` are the corpus's file names. The parts of a Parquet table are prefixed with their folder, which can
    have any name.
    """
    parts = conversation_id.split(":")
    for position, part in enumerate(parts[:-1]):
        name = part.rpartition("/")[2]
        if name.lower().endswith(".xlsx"):  # a sheet's name may follow
            return {conversation_id, ":".join(parts[position + 1 :]), ":".join(parts[position + 2 :])} - {""}
        if READABLE.fullmatch(name) or name in file_names:
            return {conversation_id, ":".join(parts[position + 1 :])}
    has_folder = len(parts) > 1 and any(map(_PART.fullmatch, file_names))
    return {conversation_id, ":".join(parts[1:])} if has_folder else {conversation_id}


def prefixes(scopes: Sequence[str]) -> dict[str, str]:
    """Return each scope's prefix for ids that several files use: the file's name, or its path if names clash too."""
    paths = {scope: scope.split("/") for scope in scopes}
    common_depth = len(os.path.commonprefix([path[:-1] for path in paths.values()]))  # noqa: RUF071
    name_counts = Counter(path[-1] for path in paths.values())
    return {
        scope: path[-1] if name_counts[path[-1]] == 1 else "/".join(path[common_depth:])
        for scope, path in paths.items()
    }


def _expand(given: str, passed_over: Counter[str]) -> list[Source]:
    """Return the files that one input refers to, downloading it if it names a public corpus."""
    location = Location.of(samples.BUNDLED.get(given, given))
    corpus = {empathetic.ALIAS: empathetic, epitome.NAME: epitome}.get(given.lower().partition(":")[0])
    if corpus and location.size() is None and (corpus is empathetic or not location.exists()):
        return [_source(Location.of(path), given, found=False) for path in corpus.download(given)]
    if location.size() is not None:
        return [_source(location, given, found=False)]

    if location.is_folder():
        root = location
        files = location.files()
        any_suffix = False
    elif _GLOB.search(location.path):
        names = location.path.split("/")
        first_glob = next(n for n, name in enumerate(names) if _GLOB.search(name))
        root = Location(location.filesystem, "/".join(names[:first_glob]) or "/")
        files = list(dict.fromkeys(_matches(root, names[first_glob:])))
        any_suffix = not given.endswith("*")
    else:
        raise InputError(f"{given}: no such file; check the path")
    if unfinished := next((file for file in files if file.name == UNFINISHED), None):
        raise InputError(f"{unfinished.parent}: not complete; repeat the command that was writing it")
    metadata = {file.parent / f"{name}.json" for file in files for name in _BESIDE.get(file.name, "").split()}
    wanted = [
        file
        for file in files
        if (any_suffix or READABLE.fullmatch(file.name) or _WHATSAPP.fullmatch(file.name))
        and not (file.name.endswith((REJECTS, UNANSWERED)) or _HOUSEKEEPING.search(file.path, len(root.path)))
        and file not in metadata
    ]
    if not wanted:
        raise InputError(f"{given}: no JSON, JSON Lines, CSV, TSV, Parquet or xlsx file there; check the path")
    passed_over["files of other kinds"] += len(files) - len(wanted)
    return [_source(file, file.path, found=True) for file in wanted]


def _source(file: Location, name: str, found: bool) -> Source:
    """Build a file's `Source`. A Parquet part gets its table's scope, and partition values from its folders."""
    if not (part := _PART.fullmatch(file.name)):
        return Source(file, name, file.path, found)
    table = file.parent
    partitions = {}
    while found and "=" in table.name:
        column, _, value = map(unquote, table.name.partition("="))
        table = table.parent
        partitions[column] = value
    scope = table / part["split"] if part["split"] else table
    return Source(file, name, scope.path, found, partitions)


def _matches(location: Location, patterns: list[str]) -> Iterator[Location]:
    """Yield the files under `location` that match a glob, given as one pattern per path component."""
    if not patterns:
        yield from location.files() if location.is_folder() else [location]
    elif location.is_folder():
        pattern, *rest = patterns
        if pattern == "**":
            yield from _matches(location, rest)
        for child in location.children():
            if fnmatchcase(child.name, pattern):
                yield from _matches(child, patterns if pattern == "**" else rest)
