"""Zendesk's ticket comments, and its full export, in which each ticket holds its comments.

A comment does not say whether its author is an agent.
"""

from collections.abc import Iterator

from reg.config.reading import folded
from reg.corpus.cells import is_false, is_list, nested
from reg.corpus.layout import USUAL
from reg.corpus.rows import Fields
from reg.corpus.said import PRIVATE, Record, Said, others

NAME = "Zendesk"
_BODIES = ("body", "plain_body", "html_body")
_OTHER_TABLES = set().union(*USUAL["speaker"][:2], *USUAL["conversation"][:-1]) - {"ticketid"}
"""A table with such a column for its roles or its ids was made from an export, and is read by its columns."""


def recognises(row: Fields) -> bool:
    if is_list(row.get("comments")):
        return bool(row.keys() & {"requester", "requester_id"})
    is_comment = row.keys() >= {"author_id", "public"} and bool(row.keys() & _BODIES)
    return is_comment and _OTHER_TABLES.isdisjoint(map(folded, row))


def records(row: Fields) -> Iterator[Record]:
    if "comments" not in row:
        yield Record("message", row.get("ticket_id"), [_comment(row, None)])
        return
    requester = row.get("requester_id") or (nested(row.get("requester")) or {}).get("id")
    comments = [_comment(comment, requester) for comment in nested(row["comments"]) or ()]
    yield Record("conversation", row.get("id"), comments, others(row, "id", "comments", "description"))


def _comment(comment: Fields, requester: object) -> Said:
    author = comment.get("author_id")
    return Said(
        "user" if requester and author == requester else author,
        next(filter(None, map(comment.get, _BODIES)), None),
        others(comment, *_BODIES, "ticket_id"),
        order=("created_at", comment["created_at"]) if "created_at" in comment else None,
        left_out=PRIVATE * is_false(comment.get("public")),
        is_person=True,
    )
