"""Reads articles from WikiExtractor's output and from WikiText, and removes their markup."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ernie_mt.corpus.text.plain_text import check_document_size
from ernie_mt.tokenization.document import Document
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import Lines

DOC_START_TAG = re.compile(r'\s*<doc(\s+\w+=".*?")\s*>')
_DOC_END_TAG = "</doc>"
# WikiExtractor does not escape the quotation marks in a title.
_TITLE_ATTRIBUTE = re.compile(r'\stitle="(.*?)"(?=\s+\w+="|$)')
# With the semicolon required, unlike in html.unescape, which rewrites "?a=1&copy=2".
_ENTITY = re.compile(r"&#?\w+;")
_LINE_BREAK_TAG = re.compile(r"<br\s*/?>")
_RESIDUAL_MARKUP = re.compile(
    r"<a href=[^<>]*>|</a>|__(?:NO|FORCE)?TOC__|__NOEDITSECTION__|^Section::::|^BULLET::::-?"
    r"|</?(?:ref|templatestyles|nowiki|onlyinclude|noinclude|includeonly|section|poem)\b[^<>]*>"
)

WIKITEXT_TITLE = re.compile(r"\s*= ([^=\s].{0,300}?) =\s*")
_WIKITEXT_SECTION = re.compile(r"(?:= ?){2,6}([^=].{0,300}?)(?: ?=){2,6}")
_WIKITEXT_ESCAPE = re.compile(" @([-,.])@ ")


class Article(NamedTuple):
    """A wiki article without markup."""

    title: str
    paragraphs: list[str]

    def build_document(self) -> Document:
        """Join the paragraphs by blank lines, which end a sentence even without punctuation."""
        return Document("\n\n".join(self.paragraphs), self.title)


def read_wikiextractor(lines: Lines, path: Path) -> Iterator[Article]:
    """Yield one article for each `<doc>` element in `lines`, which are those of `path`."""
    title: str | None = None  # None between elements.
    body: list[str] = []
    size = start_number = 0
    for number, line in lines:
        if start_tag := DOC_START_TAG.match(line):
            if title is not None:
                break
            attribute = _TITLE_ATTRIBUTE.search(start_tag[1])
            title, body, size, start_number = attribute[1] if attribute else "", [], 0, number
            line = line[start_tag.end() :]
        if not (line := line.strip()):
            continue
        if title is None:
            raise DataError(
                f"{path}, line {number}: text outside a <doc> element of WikiExtractor's output; "
                "move it to another file"
            )
        body.append(line.removesuffix(_DOC_END_TAG))
        check_document_size(size := size + len(line), path, number)
        if line.endswith(_DOC_END_TAG):
            yield clean_article(title, body)
            title = None
    if title is not None:
        raise DataError(
            f"{path}, line {start_number}: <doc> has no {_DOC_END_TAG}; the file is truncated, "
            "so extract it again or delete that element"
        )


def is_wikiextractor_record(record: dict[str, Any]) -> bool:
    """Whether `record` was written by WikiExtractor's `--json`."""
    if record.keys() - {"revid"} != {"id", "url", "title", "text"}:
        return False
    repeats_title = str(record["text"]).startswith(f"{record['title']}\n")
    return "revid" in record or "curid=" in str(record["url"]) or repeats_title


def clean_article(title: str, lines: Iterable[str]) -> Article:
    """Decode entities, and remove residual tags and the first line if it repeats `title`."""
    title = _decode_entities(title).strip()
    decoded = (_LINE_BREAK_TAG.sub(" ", _decode_entities(line)) for line in lines)
    paragraphs = [text for line in decoded if (text := _RESIDUAL_MARKUP.sub("", line).strip())]
    return Article(title, paragraphs[1:] if paragraphs[:1] == [title] else paragraphs)


def read_wikitext(lines: Lines, path: Path) -> Iterator[Article]:
    """Yield one article for each ` = Title = ` line. The first non-blank line must be one."""
    article: Article | None = None
    size, previous_line, pads_titles = 0, "", False
    stripped = ((number, _WIKITEXT_ESCAPE.sub(r"\1", line).strip()) for number, line in lines)
    for (number, line), (_, next_line) in pairwise(chain(stripped, [(0, "")])):
        heading = WIKITEXT_TITLE.fullmatch(line)
        # A table's legend also has lines such as "= Win ; L =", but with no blank line beside.
        if heading and not (pads_titles and previous_line and next_line):
            if article:
                yield article
            article, size, pads_titles = Article(heading[1], []), 0, not next_line
        elif line and article:
            section = _WIKITEXT_SECTION.fullmatch(line)
            article.paragraphs.append(section[1].strip() if section else line)
            check_document_size(size := size + len(line), path, number)
        previous_line = line
    if article:
        yield article


def _decode_entities(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
