"""Conversation ids that are personal data themselves, such as an email address or a phone number."""

import hashlib
import hmac
import re
from functools import lru_cache

import pyarrow as pa

from reg.corpus.inputs import READABLE
from reg.run.run import Run
from reg.safety.redaction import entity_tagger

PREFIX = "anon-"
_DETAIL = re.compile(
    r"""
      [@\uff20] | %40
    | (?<![\w+])\+\d[\d ().-]{6}                           # an international phone number
    | (?<![^\W_])(?:\d{10,13}|\d{15,16})(?![^\W_])         # one in plain digits, or a card number
    """,
    re.VERBOSE,
)
_DIGIT_GROUPS = re.compile(r"(?<!\d)\d+(?:[ .()-]{1,2}\d+)+")
_YEAR_FIRST = re.compile(r"(?:19|20)\d\d(?:[01]\d[0-3]\d)?\D")
_UUID = re.compile(r"(?i)[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|^[\da-f]{16}$(?<!\d{16})")
_WORD = re.compile(r"(?<![^\W_])[^\W\d_]{2,}(?=\d{0,4}(?![^\W_]))")


def pseudonym(text: str) -> str:
    return (
        text
        if text.startswith(PREFIX)
        else PREFIX + hashlib.sha256(text.casefold().encode(errors="replace")).hexdigest()[:16]
    )


def stored_id(conversation_id: str) -> str:
    """The id as an index holds it. Each part between colons is judged alone, since one may be a file's name."""
    *prefixes, own = conversation_id.split(":")
    return ":".join([*map(_stored_prefix, prefixes), pseudonym(own) if _is_personal(own) else own])


def _stored_prefix(part: str) -> str:
    """A file's name keeps its suffix, by which `reg index remove` tells it from the user's own id."""
    if not _is_personal(part):
        return part
    return pseudonym(part) + (file["suffix"] if (file := READABLE.fullmatch(part)) else "")


def with_stored_ids(pairs: pa.Table) -> pa.Table:
    ids = pairs["conversation_id"].to_pylist()
    stored = {name: stored_id(name) for name in set(ids)}
    column = pa.array([stored[name] for name in ids], pa.string())
    return pairs.set_column(pairs.schema.get_field_index("conversation_id"), "conversation_id", column)


def shown_id(run: Run, conversation_id: str) -> str:
    """The id as callers see it. Anyone could hash a guessed address, so this is keyed with what only the run holds."""
    stored = stored_id(conversation_id) if run.needs_redaction else conversation_id
    if PREFIX not in stored:
        return stored
    return PREFIX + hmac.new(run.manifest.data_fingerprint.encode(), stored.encode(), "sha256").hexdigest()[:16]


def _is_personal(part: str) -> bool:
    if part.startswith(PREFIX):
        return False
    part = _UUID.sub("", part)
    if any(map(_is_grouped_number, _DIGIT_GROUPS.findall(part))):
        return True
    words = _WORD.findall(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", part))
    return bool(_DETAIL.search(part)) or (len(words) > 1 and _has_full_name(" ".join(words)))


def _is_grouped_number(groups: str) -> bool:
    """Whether this could be a phone, social security or card number, and is no date or "2024-000123"."""
    return 9 <= sum(map(str.isdigit, groups)) <= 16 and not _YEAR_FIRST.match(groups)


@lru_cache(maxsize=4096)
def _has_full_name(words: str) -> bool:
    return sum(span.kind in ("name", "handle") for span in entity_tagger()([words])[0]) > 1
