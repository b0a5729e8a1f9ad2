"""Searching a user's documents, by their words and by their meaning. The index follows the files as they change."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from statistics import fmean

from pyarrow import fs
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from reg.errors import InputError
from reg.runtime.progress import bar, printable, say
from reg.runtime.storage import Location
from reg.search.files import SUFFIXES, passages_in
from reg.search.passages import Passage, Unavailable
from reg.search.store import Embed, Store

FOUND = 8
_RANKED = 30
_WORDS_WEIGHT = 0.02
_LAST_EXCHANGE_WEIGHT = 0.5
_STEM_LETTERS = 5
_FUSION_OFFSET = 3
"""The constant of reciprocal rank fusion. A low one trusts each ranking's first places."""
_MAX_WORDS = 48
_REFRESH_WAIT_FACTOR = 50
"""The wait before the files are listed again, as a multiple of the time that the last listing took."""


def list_documents(location: Location) -> tuple[dict[str, fs.FileInfo], int]:
    """Return the readable files by relative path, but for hidden ones, and the number of files of other kinds."""
    root = location.path
    if (info := location.filesystem.get_file_info(root)).is_file:
        files = {info.base_name: info}
    else:
        entries = location.filesystem.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
        files = {info.path.removeprefix(f"{root}/"): info for info in entries if info.is_file}
    names = [name for name in sorted(files) if "/." not in f"/{name}" and "/~$" not in f"/{name}"]
    readable = {name: files[name] for name in names if name.lower().endswith(SUFFIXES)}
    return readable, len(names) - len(readable)


def check_documents(location: Location) -> None:
    """Raise `InputError` for documents that cannot be searched."""
    files = (
        (Location(location.filesystem, info.path), name)
        for name, info in list_documents(location)[0].items()
        if info.size
    )
    if not sum(1 for file in files for _ in passages_in(*file)):
        raise _no_text(location)


def _no_text(location: Location) -> InputError:
    return InputError(f"--search {location}: no text there; give a folder or a file of {', '.join(SUFFIXES)}")


class Documents:
    """A search provider for a folder or a file of documents."""

    def __init__(self, location: Location, timeout_seconds: float, *encoders: Embed) -> None:
        self._location = location
        self._timeout_seconds = timeout_seconds
        self._next_refresh = 0.0
        self._worker = ThreadPoolExecutor(1)
        self._last_ended: Future | None = None
        self._unreadable: dict[str, str] = {}
        self.store = Store(f"{location.filesystem.type_name} {location.path}", encoders)
        skipped = self._refresh(strict=True)
        if not len(self.store):
            raise _no_text(location)
        if skipped:
            say(f"Searching {len(self.store.stamps()):,} files, and passing over {skipped:,} of other kinds")

    def find(self, query: str, question: str = "", context: Sequence[str] = ()) -> list[Passage]:
        """Search for the query and the question, since a small model's query may lose a detail or misspell a name."""
        search = self._worker.submit(self._find, query, question or query, context)
        search.add_done_callback(self._note_end)
        while True:  # Searches take turns, so the time limit is on a standstill, not on the length of the queue.
            ended = self._last_ended
            if wait([search], self._timeout_seconds).done:
                return search.result()
            if self._last_ended is ended:
                search.cancel()
                raise Unavailable(f"it took over {self._timeout_seconds:g} s, as when changed documents are being read")

    def _note_end(self, search: Future) -> None:
        if not search.cancelled():
            self._last_ended = search

    def _find(self, query: str, question: str, context: Sequence[str]) -> list[Passage]:
        if time.monotonic() > self._next_refresh:
            self._refresh(strict=False)
        if not (words := re.findall(r"\w+", f"{question} {query}".lower())):
            return []
        keywords = [word for word in words if word not in ENGLISH_STOP_WORDS] or words
        weights: dict[str, float] = defaultdict(float, {question: 1})
        if context[:-1]:
            weights[context[-1]] += 1
            weights[" ".join(context[-3:-1])] += _LAST_EXCHANGE_WEIGHT
        fused: dict[Passage, float] = defaultdict(float)
        for rank, passage in enumerate(self.store.passages(self.store.by_meaning(weights, _RANKED))):
            fused[passage] += 1 / (_FUSION_OFFSET + rank)
        # People use their own words, so a match of a few of them says little, and a match of most says much.
        for rank, passage in enumerate(self.store.passages(self.store.by_words(keywords[-_MAX_WORDS:], _RANKED))):
            share = fmean(word[:_STEM_LETTERS] in passage.titled.lower() for word in set(keywords))
            fused[passage] += (_WORDS_WEIGHT + share**3) / (_FUSION_OFFSET + rank)
        return sorted(fused, key=fused.__getitem__, reverse=True)[:FOUND]

    def _refresh(self, strict: bool) -> int:
        """Bring the index up to date with the files, and return the number of files of unsupported kinds.

        A file that cannot be read raises if `strict`, and otherwise keeps its earlier passages.
        """
        started = time.monotonic()
        files, skipped = list_documents(self._location)
        stamps = {name: f"{info.size} {info.mtime_ns}" for name, info in files.items()}
        known = self.store.stamps() | self._unreadable
        self._next_refresh = started + _REFRESH_WAIT_FACTOR * (time.monotonic() - started)
        changed = [name for name in stamps | known if stamps.get(name) != known.get(name)]
        size = sum(files[name].size for name in changed if name in files)
        with bar("Indexing documents", len(changed), "files", is_shown=strict and size > 2**18) as progress:
            for name in changed:
                self._unreadable.pop(name, None)
                try:
                    self._read(name, stamps.get(name), files.get(name))
                except (InputError, OSError) as error:
                    if strict:
                        raise
                    say(f"Search goes on without this change: {printable(str(error), 500)}")
                    self._unreadable[name] = stamps.get(name, "")
                progress.update()
        if not known.keys().isdisjoint(changed):
            self.store.purge()
        return skipped

    def _read(self, name: str, stamp: str | None, info: fs.FileInfo | None) -> None:
        with self.store.locked():
            if self.store.stamp_of(name) != stamp:  # another process may have read it meanwhile
                file = info and info.size and Location(self._location.filesystem, info.path)
                self.store.replace(name, stamp, list(passages_in(file, name)) if file else [])
