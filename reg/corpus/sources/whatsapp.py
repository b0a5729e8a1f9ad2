"""WhatsApp's text export, from Android ("1/2/24, 10:00 - Ann: Hi") or an iPhone ("[1/2/24, 10:00:05] Ann: Hi")."""

import re
from collections.abc import Iterable, Iterator

from reg.corpus.rows import Broken, Fields, Rows, flaw_of
from reg.corpus.said import EVENTS, Record, Said
from reg.corpus.sources.long_chats import Sittings

NAME = "WhatsApp"
_MESSAGE = "whatsapp_message"
_MARK = "\u200e"
"""An iPhone puts this before a notice or an attachment."""
_START = re.compile(
    rf"{_MARK}?\[?(?P<day>\d{{1,4}}[./-] ?\d\d?[./-] ?\d{{1,4}})\.?,? (?:klo |à |um |kl\. )?"
    r"(?P<time>(?:[^\W\da-zA-Z]{2} ?)?\d\d?[:.]\d\d(?:[:.]\d\d)?[^\]\-\n]{0,8}?)"
    r"(?:\] | - )(?:(?P<author>[^:\n\"“]{1,60}): )?"
)
_ATTACHMENT = re.compile(
    rf"\A(?:<[^<>\n]{{1,80}}>|.{{1,80}}\.\w{{2,4}} \([^()\n]{{5,30}}\)|(?:This message was|You) deleted.{{0,14}}|null"
    rf"|Missed (?:voice|video) call|location: https\S+|.{{1,120}} {_MARK}\w+ omitted)$|{_MARK}<[^<>\n]{{1,120}}>",
    re.M,
)
"""What stands for a file or a call. A caption may stand beside it."""
_EDITED = re.compile(rf"{_MARK}?<This message was edited>")


def is_export(opening: str) -> bool:
    return bool(_START.match(opening.lstrip()))


def rows(lines: Iterable[str]) -> Rows:
    """Yield a row for each message, whose text can run over several lines."""
    sittings = Sittings()
    for number, text in _entries(lines):
        if (flaw := flaw_of(text)) or not (start := _START.match(text)):
            yield number, Broken(flaw or "no date and time open this message; export the chat again", text)
            continue
        content = _EDITED.sub("", text[start.end() :]).strip().replace("\r\n", "\n")
        is_event = not start["author"] or content.startswith(_MARK)
        content = _ATTACHMENT.sub("", content).strip()
        fields = {"author": start["author"], "sent_at": f"{start['day']} {start['time']}"}
        message = Said(start["author"], content, fields, left_out=EVENTS * (is_event or not content), is_person=True)
        yield number, {_MESSAGE: message, "conversation": sittings.number_of(message, start["day"])}


def _entries(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    first, entry = 0, list[str]()
    for number, line in enumerate(lines, 1):
        if entry and _START.match(line):
            yield first, "".join(entry)
            entry = []
        if entry or line.strip():
            first = first if entry else number
            entry.append(line)
    if entry:
        yield first, "".join(entry)


def recognises(row: Fields) -> bool:
    return isinstance(row.get(_MESSAGE), Said)


def records(row: Fields) -> Iterator[Record]:
    yield Record("message", f"chat-{row['conversation']}", [row[_MESSAGE]])
