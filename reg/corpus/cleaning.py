"""Takes out of a message what its author did not say to the reader: markup, quoted mail, a signature, or thinking."""

import re
from collections import Counter
from collections.abc import Iterable

import lxml.etree
import lxml.html

QUOTES = "quoted mail"
_HTML = re.compile(
    r"<(?:p|div|html|body|meta|span|table|ul|ol|h\d|b|strong|!doctype)\b.*>$|.*?\S ?<br ?/?>|.*?<(?:/p>|a href=)",
    re.I | re.S,
)
_BLOCKS = ("p", "div", "br", "li", "tr", "h1", "h2", "h3", "h4", "h5", "h6", "pre")
_HTML_QUOTES = "//blockquote | //*[contains(@class, 'gmail_quote') or contains(@class, 'yahoo_quoted')]"
_HTML_SIGNATURES = "//*[contains(@class, 'signature') or @id='Signature']"
_THINKING = re.compile(r"<(think|thinking|thought|reasoning)>.*?(?:</\1>|\Z)|\A.*?</think>", re.S)
_SUBJECT_OR_SENT = "Subject|Betreff|Objet|Asunto|Onderwerp|Sent|Gesendet|Envoyé|Enviado|Verzonden"
_QUOTE_HEADER = re.compile(
    r"^(?:> ?)?(?:(?:On|Am|Le|El|Op|Il|Em) (?=[^\n]{0,200}[\d@]|[^\n]{0,200}\s{1,4}>)"
    r"(?:[^\n]{3,200}?\n?[^\n]{0,80}?(?:wrote|a écrit ?|escribió|ha scritto|escreveu):"
    r"|[^\n]{3,100} (?:schrieb|schreef) [^\n]{1,120}:)"
    r"|-{2,20} ?(?i:original message|forwarded message|ursprüngliche nachricht) ?-{2,20}"
    r"|##-[^\n]{1,80}-##"
    # An itinerary has a From and a Date too, but neither an address nor a subject.
    rf"|(?:_{{5,80}}\r?\n)?\**(?:From|Von|De|Van) ?:(?=[^\n]{{0,200}}@"
    rf"|(?:[^\n]{{0,200}}\n){{1,4}}\**(?:{_SUBJECT_OR_SENT}))"
    rf"[^\n]{{1,200}}\n\**(?:{_SUBJECT_OR_SENT}|Date|Datum|To|An|Aan|Para|À) ?:[^\n]{{1,200}})[ \r]*$"
    r"| On [^\n<>]{6,100}<[^\s<>@]{1,64}@[^\s<>]{1,100}> wrote:",
    re.M,
)
_PERSONAL_WORD = re.compile(r"\b(?:I|[Ww]e|[Mm]y|you)\b")
"""A signature does not speak of its writer or to its reader. Only a mail program's own separator overrules that."""
_SIGNATURE = re.compile(
    r"\n(?:(?:-- ?\r?\n|(?:Sent from my|Get Outlook for) [\w ]{2,30}$)"
    r"|(?i:(?:best|kind|warm)(?:est)? (?:regards|wishes)|regards|(?:yours )?sincerely|best|cheers|(?:many )?thanks),"
    r"\s{1,6}(?:[A-Z][\w'’.-]{0,30} ?){1,4}(?=\r?\n|$))(?:[^\n?]{0,100}(?:\n|$)){0,10}+$"
)


def cleaned(text: str, is_reply: bool, passed_over: Counter[str]) -> str:
    """Return the words of a message, and count what was taken out."""
    if "<" in text:
        if is_reply and ("think" in text or "<reasoning>" in text or "<thought>" in text):
            text, count = _THINKING.subn("", text)
            passed_over["a model's thinking"] += count
        if "```" not in text and _HTML.match(text.strip()):
            text = _from_html(text, passed_over)
    if "\n" in text or "> wrote:" in text:
        if (header := _QUOTE_HEADER.search(text)) and (own_words := _without_quote(text, header)).strip():
            text = own_words
            passed_over[QUOTES] += 1
        signature = _SIGNATURE.search(text := text.strip(), max(len(text) - 1200, 0))
        opening, _, rest = signature[0].lstrip().partition("\n") if signature else ("", "", "")
        if signature and (opening.startswith("-- ") or not _PERSONAL_WORD.search(rest)):
            text = text[: signature.start()]
            passed_over["signatures"] += 1
    return text.strip()


def without_quoted_lines(reply: str, earlier: Iterable[str]) -> str:
    """Drop the lines that start with > and repeat an earlier message, unless the reply has nothing else."""
    said = " ".join(" ".join(earlier).split())
    lines = [
        line for line in reply.split("\n") if not (line.startswith(">") and " ".join(line.strip("> ").split()) in said)
    ]
    return "\n".join(lines).strip() or reply


def _without_quote(text: str, header: re.Match[str]) -> str:
    """Where > marks the quoted lines, the others are answers between them. Otherwise the rest is all quoted."""
    rest = text[header.end() :].strip()
    answers = [line for line in rest.split("\n") if not line.startswith(">")] if rest.startswith(">") else []
    return "\n".join([text[: header.start()].rstrip(), *filter(str.strip, answers)])


def _is_cited(element: lxml.html.HtmlElement) -> bool:
    """Return whether the writer brings a quotation in, as with "Our policy says:", and so means it to be read."""
    before = element.getprevious() if element.tag == "blockquote" and not element.attrib else None
    lead = "" if before is None else before.text_content().strip()
    return lead.endswith(":") and not _QUOTE_HEADER.search(lead) and not lead.endswith("wrote:")


def _from_html(markup: str, passed_over: Counter[str]) -> str:
    try:
        page = lxml.html.document_fromstring(markup.replace("\0", ""))
    except (lxml.etree.LxmlError, ValueError):
        return markup
    for kind, path in ((QUOTES, _HTML_QUOTES), ("signatures", _HTML_SIGNATURES), ("", "//head | //script | //style")):
        elements = [
            element for element in page.xpath(path) if element.getparent() is not None and not _is_cited(element)
        ]
        passed_over.update([kind] * bool(kind and elements))
        for element in elements:
            element.drop_tree()
    for element in page.iter(*_BLOCKS, "td"):
        gap = " " if element.tag == "td" else "\n"
        element.text, element.tail = gap + (element.text or ""), gap + (element.tail or "")
    return "\n".join(filter(None, (" ".join(line.split()) for line in page.text_content().split("\n"))))
