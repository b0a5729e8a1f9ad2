"""Reading a user's documents as passages, from text, Markdown, HTML or JSON Lines files."""

import re
import warnings
from collections.abc import Iterator
from typing import Self

from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from reg.corpus.records import read_records
from reg.corpus.rows import NOT_TEXT
from reg.errors import InputError
from reg.runtime.storage import Location
from reg.search.passages import Passage, passages_of

SUFFIXES = (".txt", ".md", ".markdown", ".html", ".htm", ".jsonl", ".ndjson")
MAX_FILE_BYTES = 20 * 2**20
"""The size limit for a single document. A JSON Lines file holds many documents, and may be larger."""
_BLOCKS = {"p", "div", "pre", "blockquote", "hr", "section", "article", "aside", "header", "footer", "main", "summary"}
_BLOCKS |= {"h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "li", "dl", "dt", "dd", "table", "caption", "tr", "figure"}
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
    if suffix.lower() in ("jsonl", "ndjson"):
        for _, document in read_records(file, _Document):
            yield from passages_of(document.title or stem, document.url, document.text or "")
        return
    if (file.size() or 0) > MAX_FILE_BYTES:
        raise InputError(f"{file}: is above the limit of {MAX_FILE_BYTES // 2**20} MB for a document; split it")
    try:
        content = file.read_bytes()
        if suffix.lower() == "txt":
            title = ""
            text = content.decode("utf-8-sig")
        elif suffix.lower() in ("html", "htm"):
            title, text = _parse_html(content)
        else:
            title, text = _parse_markdown(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{file}: {NOT_TEXT}") from None
    yield from passages_of(title or stem, name, text)


def _parse_markdown(text: str) -> tuple[str, str]:
    """Return the title and the text. Front matter is not shown to readers, so only its title is used."""
    front_matter = _FRONT_MATTER.match(text)
    title, body = _parse_html(_MARKDOWN.render(text[front_matter.end() :] if front_matter else text))
    title_line = front_matter and re.search(r"(?im)^title *[:=](.*)", front_matter[0])
    if title_line:
        title = title_line[1].strip(" '\"\r")
    return title, body


def _parse_html(html: str | bytes) -> tuple[str, str]:
    """Return the title and the visible text, with an empty line between blocks."""
    with warnings.catch_warnings(action="ignore"):  # BeautifulSoup's warnings can quote the document
        page = BeautifulSoup(html, "lxml")
    heading = page.find("title") or page.find("h1")
    title = heading.get_text() if heading else ""
    parts = []
    for hidden in page(["script", "style", "title", "nav", "template", "noscript"]):
        hidden.extract()
    for node in page.descendants:
        tags = {getattr(element, "name", None) or "" for element in (node, node.previous_sibling)}
        parts.append("\n\n" if tags & _BLOCKS else " " * bool(tags & {"br", "td", "th"}))
        parts.append("" if getattr(node, "name", None) else node.get_text())
    return title, "".join(parts)
