"""Reading a user's documents as passages, from text, Markdown, HTML, PDF, Word or JSON Lines files."""

import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, Self

from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from reg.corpus.formats.text import encoding_of
from reg.corpus.records import read_records
from reg.errors import InputError
from reg.runtime.progress import printable, say
from reg.runtime.storage import Location
from reg.search.passages import Passage, passages_of

SUFFIXES = (".txt", ".md", ".markdown", ".html", ".htm", ".pdf", ".docx", ".jsonl", ".ndjson")
MAX_FILE_BYTES = 20 * 2**20
"""The size limit for a single document's text. A PDF or Word file, with its pictures, may be ten times as large."""
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_BLOCKS = {"p", "div", "pre", "blockquote", "hr", "section", "article", "aside", "header", "footer", "main", "summary"}
_BLOCKS |= {"ul", "ol", "li", "dl", "dt", "dd", "table", "caption", "tr", "figure"}
_FRONT_MATTER = re.compile(r"(---|\+\+\+)\r?\n\w+ *[:=].*?\n\1\r?\n", re.DOTALL)
_MARKDOWN = MarkdownIt("commonmark").enable("table")


class _Document(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    text: str | None = Field(None, validation_alias=AliasChoices("text", "content", "body", "passage"))
    title: str | None = None
    url: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if self.text is None:
            raise ValueError("expected a document with text, and perhaps title and url")
        return self


def passages_in(file: Location, name: str) -> Iterator[Passage]:
    """Yield a file's passages. `name` is its path in the collection, and the url of a file that is one document."""
    stem, _, suffix = file.name.rpartition(".")
    suffix = suffix.lower()
    if suffix in ("jsonl", "ndjson"):
        for _, document in read_records(file, _Document):
            title, text = document.title or stem, document.text or ""
            yield from (
                _of_html(text, document.url, title, title) if "</" in text else passages_of(title, document.url, text)
            )
        return
    limit = MAX_FILE_BYTES * (10 if suffix in ("pdf", "docx") else 1)
    if (file.size() or 0) > limit:
        raise InputError(f"{file}: is above the limit of {limit // 2**20} MB for a document; split it")
    content = file.read_bytes()
    if suffix in ("pdf", "docx"):
        try:
            yield from list((_of_pdf if suffix == "pdf" else _of_word)(content, name, stem))
        except Exception:  # their parsers fail in many ways, with messages that can quote the document
            raise InputError(f"{file}: is damaged, too large unpacked, or has a password; save it again") from None
    elif suffix in ("html", "htm"):
        yield from _of_html(content, name, stem)
    else:
        text = content.decode(encoding_of(content), "replace")
        yield from passages_of(stem, name, text) if suffix == "txt" else _of_markdown(text, name, stem)


def _of_markdown(text: str, url: str, stem: str) -> Iterator[Passage]:
    """Front matter is not shown to readers, so only its title is used."""
    front_matter = _FRONT_MATTER.match(text)
    title_line = front_matter and re.search(r"(?im)^title *[:=](.*)", front_matter[0])
    html = _MARKDOWN.render(text[front_matter.end() :] if front_matter else text)
    return _of_html(html, url, stem, title_line[1].strip(" '\"\r") if title_line else "")


def _of_pdf(content: bytes, url: str, stem: str) -> Iterator[Passage]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    texts = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(content)).pages]
    if not any(map(str.strip, texts)):
        say(f"{printable(url)} has no text, as in a scan, so nothing in it can be found")
    for number, text in enumerate(texts, 1):
        yield from passages_of(stem, f"{url}#page={number}", text)


def _of_word(content: bytes, url: str, stem: str) -> Iterator[Passage]:
    import mammoth

    members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    if sum(member.file_size for member in members if member.filename.endswith(".xml")) > 10 * MAX_FILE_BYTES:
        raise ValueError
    converted = mammoth.convert_to_html(io.BytesIO(content), convert_image=lambda image: [], style_map="p.Title => h1")
    return _of_html(converted.value, url, stem)


def _of_html(html: str | bytes, url: str | None, stem: str, title: str = "") -> Iterator[Passage]:
    """Yield the passages of the visible text. Each one's title is the document's, and the headings above it."""
    with warnings.catch_warnings(action="ignore"):  # BeautifulSoup's warnings can quote the document
        page = BeautifulSoup(html, "lxml")
    title = title or _words(page.find("title") or page.find("h1")) or stem
    for hidden in page(["script", "style", "title", "nav", "template", "noscript"]):
        hidden.extract()
    for table in page("table"):
        _name_cells(table)
    sections: list[tuple[dict[str, str], list[str]]] = [({}, [])]
    for node in page.descendants:
        headings, parts = sections[-1]
        tags = {getattr(element, "name", None) or "" for element in (node, node.previous_sibling)}
        if (name := getattr(node, "name", None)) in _HEADINGS:
            above = {level: text for level, text in headings.items() if level < name}
            sections.append((above | {name: _words(node)}, []))
        elif name or not node.find_parent(_HEADINGS):
            parts += [
                "\n\n" if tags & _BLOCKS else " " * bool(tags & {"br", "td", "th"}),
                "" if name else node.get_text(),
            ]
    for headings, parts in sections:
        path = " > ".join(filter(None, dict.fromkeys([title, *headings.values()])))
        yield from passages_of(path, url, "".join(parts))


def _name_cells(table: Any) -> None:
    """Write each row of a table with a header as a sentence that names its columns, so that it can stand alone."""
    header, *rows = table("tr") or [None]
    if not (rows and header.find("th") and not header.find("td")) or table.find("table"):
        return
    names = list(map(_words, header("th")))
    for row in rows:
        if len(cells := list(map(_words, row(["td", "th"])))) == len(names):
            named = (f"{name}: {cell}" if name else cell for name, cell in zip(names, cells, strict=True) if cell)
            row.string = f"{', '.join(named).rstrip('.')}."
    header.extract()


def _words(element: Any) -> str:
    return " ".join(element.get_text().split()) if element else ""
