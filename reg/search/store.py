"""The passages of a user's documents in SQLite, with their words and their vectors, kept between starts."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np
import pooch

from reg.search.passages import Passage

Embed = Callable[[Sequence[str], bool], np.ndarray]
"""Takes texts and whether they are passages, not queries, and returns their unit vectors."""
FORMAT = 1
"""Part of the file's name. The file is only a cache, so another format starts a new one."""
_SCHEMA = """
PRAGMA secure_delete = ON;
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS files (name PRIMARY KEY, stamp, first, last);
CREATE TABLE IF NOT EXISTS vectors (id INTEGER PRIMARY KEY, digest, vector);
CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5(title, url UNINDEXED, passage, opens, tokenize=porter);
"""
"""A document's first passage says what it is about, so `opens` repeats the title on that row to rank it higher."""
_BEST = "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY bm25(passages, 2, 0, 1, 2) LIMIT ?"
_COUNT = "SELECT count(*) FROM (SELECT 1 FROM passages WHERE passages MATCH ? LIMIT ?)"
_SCORED_MATCHES = 10_000
"""Ranking takes time for each passage that has any of the words, so the commonest are dropped beyond this many."""
_LOCK_SECONDS = 3600


class Store:
    """Several processes may share one. Each is used from one thread at a time."""

    def __init__(self, identity: str, encoders: Sequence[Embed]) -> None:
        """`identity` names the documents. The vector of a fixed text names an encoder."""
        self._encoders = encoders
        probe = [np.sign(embed(["probe"], False)[0][:16].round(2)).astype(int).tolist() for embed in encoders]
        name = hashlib.sha256(f"{FORMAT} {identity} {probe}".encode()).hexdigest()[:16]
        try:
            (folder := pooch.os_cache("reg") / "search").mkdir(0o700, parents=True, exist_ok=True)
            self._db = _connect(str(folder / f"{name}.sqlite"))
        except (OSError, sqlite3.DatabaseError):  # as in a container with a read-only home
            self._db = _connect(":memory:")
        self._version: object = None

    def stamps(self) -> dict[str, str]:
        """Return, for each file, what its size and modification time were when it was read."""
        return dict(self._db.execute("SELECT name, stamp FROM files"))

    def stamp_of(self, name: str) -> str | None:
        return next((stamp for [stamp] in self._db.execute("SELECT stamp FROM files WHERE name = ?", (name,))), None)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def replace(self, name: str, stamp: str | None, passages: Sequence[Passage]) -> None:
        """Replace a file's passages, embedding only those that are new. With no stamp, the file is forgotten."""
        span = self._db.execute("DELETE FROM files WHERE name = ? RETURNING first, last", (name,)).fetchone() or (0, -1)
        vectors = dict(self._db.execute("DELETE FROM vectors WHERE id BETWEEN ? AND ? RETURNING digest, vector", span))
        self._db.execute("DELETE FROM passages WHERE rowid BETWEEN ? AND ?", span)
        self._version = None
        if stamp is None:
            return
        digests = [hashlib.sha256(passage.titled.encode()).digest()[:16] for passage in passages]
        new = [n for n, digest in enumerate(digests) if digest not in vectors]
        for rows in (new[start : start + 1024] for start in range(0, len(new), 1024)):
            texts = [passages[n].titled for n in rows]
            embedded = np.hstack([embed(texts, True) for embed in self._encoders]).astype(np.float16)
            vectors |= {digests[n]: vector.tobytes() for n, vector in zip(rows, embedded, strict=True)}
        [first] = self._db.execute("SELECT coalesce(max(id), 0) + 1 FROM vectors").fetchone()
        self._db.execute("INSERT INTO files VALUES (?, ?, ?, ?)", (name, stamp, first, first + len(passages) - 1))
        self._db.executemany(
            "INSERT INTO vectors VALUES (?, ?, ?)", ((n, d, vectors[d]) for n, d in enumerate(digests, first))
        )
        rows_to_index = ((n, *row) for n, row in enumerate(_index_rows(passages), first))
        self._db.executemany(
            "INSERT INTO passages(rowid, title, url, passage, opens) VALUES (?, ?, ?, ?, ?)", rows_to_index
        )

    def purge(self) -> None:
        """Erase what the full-text index and the journal still hold of replaced passages."""
        self._db.execute("INSERT INTO passages(passages) VALUES ('optimize')")
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def __len__(self) -> int:
        return len(self._vectors()[0])

    def by_words(self, words: Sequence[str], count: int) -> list[int]:
        """Return the ids of the best passages by BM25."""
        terms = [f'"{word}"' for word in dict.fromkeys(words)]  # quoting stops a word from being read as an operator
        matches = {term: self._db.execute(_COUNT, (term, _SCORED_MATCHES)).fetchone()[0] for term in terms}
        terms.sort(key=matches.__getitem__)
        affordable = np.cumsum([matches[term] for term in terms]) < _SCORED_MATCHES
        query = " OR ".join(term for term, is_kept in zip(terms, affordable, strict=True) if is_kept)
        return [row for [row] in self._db.execute(_BEST, (query, count))] if query else []

    def by_meaning(self, weights: Mapping[str, float], count: int) -> list[int]:
        """Return the ids of the passages that are nearest to the weighted texts, by all the encoders."""
        ids, vectors = self._vectors()
        if not (count := min(count, len(ids))):
            return []
        distances, start = np.zeros(len(ids)), 0
        for embed in self._encoders:
            query = np.array(list(weights.values()), np.float32) @ embed(list(weights), False)
            own = vectors[:, start : (start := start + len(query))]
            nearness = np.einsum("ij,j->i", own, query)  # BLAS would wake a pool of threads
            distances -= nearness / (nearness.std() or 1)  # each encoder's cosines have their own spread
        nearest = np.argpartition(distances, count - 1)[:count]
        return list(ids[nearest[np.argsort(distances[nearest], kind="stable")]].tolist())

    def passages(self, ids: Sequence[int]) -> list[Passage]:
        query = "SELECT title, url, passage FROM passages WHERE rowid = ?"
        return [Passage(*row) for number in ids for row in self._db.execute(query, (number,))]

    def _vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the vectors, which are read again once this process or another has changed them."""
        if (version := self._db.execute("PRAGMA data_version").fetchone()) != self._version:
            rows = self._db.execute("SELECT id, vector FROM vectors").fetchall()
            self._ids = np.array([number for number, _ in rows], dtype=np.int64)
            flat = np.frombuffer(b"".join(vector for _, vector in rows), np.float16)
            self._matrix = flat.reshape(len(rows), -1 if rows else 0).astype(np.float32)
            self._version = version
        return self._ids, self._matrix


def _connect(path: str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=_LOCK_SECONDS, check_same_thread=False, isolation_level=None)
    db.executescript(_SCHEMA)
    return db


def _index_rows(passages: Sequence[Passage]) -> Iterator[tuple[str | None, ...]]:
    """Yield (title, url, passage, opens) for each passage. `opens` is empty except on a document's first passage."""
    for _, document in groupby(passages, lambda passage: (passage.title.partition(" > ")[0], passage.url)):
        for number, passage in enumerate(document):
            yield (*passage, "" if number else passage.title)
