"""Zendesk's ticket comments, alone or in pages of its API, and its full export, in which each ticket holds them.

A comment does not say whether its author is an agent.
"""

from collections.abc import Iterator

from reg.config.reading import folded
from reg.corpus.cells import is_list, nested
from reg.corpus.layout import USUAL
from reg.corpus.privacy import is_private
from reg.corpus.rows import Fields
from reg.corpus.said import EVENTS, PRIVATE, Record, Said, others

NAME = "Zendesk"
_BODIES = ("body", "plain_body", "html_body")
_PAGING = ("users", "next_page", "previous_page", "count", "meta", "links")
_SPELLINGS = {folded(name): name for name in (*_BODIES, "author_id", "ticket_id", "created_at")}
_OTHER_TABLES = set().union(*USUAL["speaker"][:2], *USUAL["conversation"][:-1]) - {"ticketid"}
"""A table with such a column for its roles or its ids was made from an export, and is read by its columns."""


def recognises(row: Fields) -> bool:
    if is_list(row.get("comments")):
        return bool(row.keys() & {"requester", "requester_id"}) or _is_page(row)
    names = set(map(folded, row))
    is_comment = names >= {"authorid", "public"} and not names.isdisjoint(map(folded, _BODIES))
    return is_comment and _OTHER_TABLES.isdisjoint(names)


def _is_page(row: Fields) -> bool:
    comments = row["comments"]
    return isinstance(comments, list) and any(isinstance(first, dict) and recognises(first) for first in comments[:1])


def records(row: Fields) -> Iterator[Record]:
    if "comments" not in row:
        row = {_SPELLINGS.get(folded(name), name): value for name, value in row.items()}
        yield Record("message", row.get("ticket_id"), [_comment(row, set())])
        return
    users = {row.get("requester_id") or (nested(row.get("requester")) or {}).get("id")}
    people = (*(nested(row.get("collaborator")) or ()), *(nested(row.get("users")) or ()))
    users = (users | {person["id"] for person in people if person.get("role") == "end-user"}) - {None}
    comments = nested(row["comments"]) or ()
    if comments and "ticket_id" in comments[0] and "id" not in row:
        yield from (Record("message", comment["ticket_id"], [_comment(comment, users)]) for comment in comments)
    else:
        fields = others(row, "id", "ticket_id", "comments", "description", *_PAGING)
        messages = [_comment(comment, users) for comment in comments]
        yield Record("conversation", row.get("id") or row.get("ticket_id"), messages, fields)


def _comment(comment: Fields, users: set[object]) -> Said:
    """Zendesk itself writes as the author -1: its notices, and the transcripts of chats."""
    author = comment.get("author_id")
    is_automatic = str(author) == "-1"
    return Said(
        author,
        next(filter(None, map(comment.get, _BODIES)), None),
        others(comment, *_BODIES, "ticket_id"),
        order=("created_at", comment["created_at"]) if "created_at" in comment else None,
        left_out=PRIVATE if is_private(comment) else EVENTS * is_automatic,
        is_person=True,
        is_user=author in users,
    )
