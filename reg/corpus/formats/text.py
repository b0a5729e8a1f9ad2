"""Turns bytes into text."""

import io
import re
from collections.abc import Iterator
from typing import IO

import chardet

from reg.corpus.rows import MAX_ROW_CHARACTERS

SAMPLE_BYTES = 2**22
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "cp1251", "cp932", "gb18030")
_PLAINLY_UTF8 = re.compile(rb"[a-z]\xc3[\xa0-\xbf]|\xe2\x80[\x90-\xa6]|\xf0\x9f[\x8c-\xab]")


def encoding_of(start: bytes) -> str:
    """Return the encoding of a file that starts with these bytes.

    UTF-8 with one stray byte looks like a legacy encoding, in which all its other accents would be garbled unnoticed.
    """
    found = chardet.detect(start, max_bytes=SAMPLE_BYTES, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    name = (found["encoding"] or "ascii").lower()
    return "utf-8-sig" if name in ("ascii", "utf-8") or ("16" not in name and _PLAINLY_UTF8.search(start)) else name


def text_of(stream: IO[bytes], encoding: str) -> IO[str]:
    """Decode a stream. Invalid bytes become surrogates, so that only their row fails."""
    return io.TextIOWrapper(stream, encoding, "surrogatepass" if "16" in encoding else "surrogateescape", newline="")


def lines_of(text: IO[str]) -> Iterator[str]:
    """Yield each line. One that exceeds the limit is truncated to one character more than the limit."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        yield line
        while len(line) > MAX_ROW_CHARACTERS and not line.endswith(("\n", "\r")):
            line = text.readline(MAX_ROW_CHARACTERS + 1)
