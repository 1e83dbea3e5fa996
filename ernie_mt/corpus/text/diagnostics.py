"""Inspects the first lines of a text for signs that the settings misread it.

The result is a warning or an error that names the deciding flag. It never changes the documents.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ernie_mt.corpus.tables.conll import CONLL_SUFFIXES
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import get_suffix

WARNINGS = {
    "sentence_lines": "line breaks do not end sentences, but the lines do not look hard-wrapped; "
    "if each line is a sentence (BERT's format), pass --sentences line",
    "document_lines": "lines are joined into one document; if each line is a document, pass "
    "--documents line",
    "document_blocks": "a file in a directory is one document; if blank lines separate documents "
    "(BERT's format), pass --documents blank_line",
    "overridden_rule": "the file delimits its own documents, so --documents is ignored; only "
    "--documents line applies to it",
    "columns": "tab-separated columns are read as text; to read one, save the file as .tsv with a "
    "header, and pass --text_field",
    "json": "JSON is read as plain text, because the first line is not a JSON object; remove "
    "the lines before the first record",
    "separator": "<|endoftext|> in a record is read as text; remove it, and write one record "
    "for each document",
    "empty": "the file is empty",
    "markup": "markup is read as text; extract the text first, or pass a plugin's --reader",
}
_MAX_WRAP_WIDTH = 200
_MIN_WRAPPED_LINE_FILL = 0.6  # Of the paragraph's longest line.
_MAX_LINES_PER_BLOCK = 10  # With more, blank lines are too rare to delimit the documents.
_INSPECTED_LINE_LENGTH = 1000
_FINAL_PUNCTUATION = re.compile(r"""[.!?…。！？।؟։።။។]["'”’»」』）)\] ]*$""")
_INNER_PUNCTUATION = re.compile(r"""\w\w\w ?[.!?।؟]["'”’)]* +\w|[。！？]\w""")
_MARKUP = re.compile(
    r"\s*(<\?xml|<!doctype|<html|</?doc[ >]|<p>.*</p>|<s>.*</s>|_START_ARTICLE_)", re.IGNORECASE
)

# CoNLL-2003's marker, or the ten columns of CoNLL-U's first word.
_CONLL_START = re.compile(r"-DOCSTART-|1(-\d)?(?=.*\t_)(\t[^\t]+){9}$")
_CONLL_TAG = re.compile(r"O|[BIESMLU](-\S+)?|[A-Z]{2,5}\$?|X|[^\w\s]{1,2}")
_MIN_CONLL_LINES = 4
_ARCHIVE_FORMATS = {
    re.compile(r"\s*<mediawiki\b"): "a MediaWiki dump; run WikiExtractor on it",
    re.compile(r"WARC/\d\.\d\s*$"): "a WARC or WET archive; convert it to JSON Lines",
}


def reject_non_prose(head: Sequence[str], path: Path) -> None:
    """Raise DataError if `head`, the first lines of `path`, is CoNLL or an unextracted archive."""
    lines = [line[:_INSPECTED_LINE_LENGTH] for line in head]
    problems = [
        text for start, text in _ARCHIVE_FORMATS.items() if any(map(start.match, lines[:2]))
    ]
    if get_suffix(path) in CONLL_SUFFIXES or _is_conll(lines):
        problems.append(
            "CoNLL, with a word and its tags on each line; give it to `ernie-mt finetune`, or "
            "write its sentences as text"
        )
    if problems:
        raise DataError(
            f"{path} is {problems[0]}. To read it as plain text anyway, pass --documents"
        )


def find_warnings(
    head: Sequence[str], sentences: str | None, default_rule: str | None = None
) -> Iterator[str]:
    """Yield keys of WARNINGS for the lines `head`, in which a blank line ends a paragraph.

    `sentences` is the value of `--sentences`. `default_rule` is the rule that delimits the
    documents of a plain text file, if `--documents` is unset.
    """
    lines = [_truncate_line(line).strip() for line in head]
    paragraphs = [list(run) for has_text, run in groupby(lines, bool) if has_text]
    break_counts: Counter[str] = Counter()
    for paragraph in paragraphs:
        if len(paragraph) > 1:
            break_counts[_classify_lines(paragraph)] += len(paragraph) - 1
    has_sentence_lines = 2 * break_counts["sentences"] > break_counts.total()
    if has_sentence_lines and not sentences:
        yield "sentence_lines"
    is_wrapped = 2 * break_counts["wrapped"] >= break_counts.total()
    lacks_blank_lines = len(paragraphs) == 1 or (
        break_counts["paragraphs"] > _MAX_LINES_PER_BLOCK * len(paragraphs)
    )
    if default_rule in ("file", "blank_line") and lacks_blank_lines:
        if not is_wrapped and sentences != "line":
            yield "document_lines"
    elif default_rule == "file" and (sentences == "line" or (has_sentence_lines and not sentences)):
        yield "document_blocks"
    if any(map(_MARKUP.match, lines)):
        yield "markup"
    json_count = sum(line.startswith('{"') and line.endswith("}") for line in lines)
    if default_rule and 2 * json_count > sum(map(len, paragraphs)):
        yield "json"


def has_columns(head: Sequence[str]) -> bool:
    """Whether all non-empty lines of `head` have the same, positive number of tabs."""
    tab_counts = [line.strip().count("\t") for line in head if line]
    return len(tab_counts) > 1 and min(tab_counts) == max(tab_counts) > 0


def _truncate_line(line: str) -> str:
    """Keep the start and the end, so that inspection takes constant time."""
    half = _INSPECTED_LINE_LENGTH // 2
    return line[:half] + line[-half:] if len(line) > _INSPECTED_LINE_LENGTH else line


def _classify_lines(paragraph: list[str]) -> str:
    """Return what the lines are: "wrapped", "sentences" or "paragraphs"."""
    width, broken_lines = max(map(len, paragraph)), paragraph[:-1]
    multi_sentence_count = sum(bool(_INNER_PUNCTUATION.search(line)) for line in paragraph)
    if width <= _MAX_WRAP_WIDTH and (
        multi_sentence_count or _FINAL_PUNCTUATION.search(paragraph[-1])
    ):
        # Wrapping fills a line, and seldom breaks it where a sentence ends.
        wrapped_count = sum(
            len(line) >= _MIN_WRAPPED_LINE_FILL * width and not _FINAL_PUNCTUATION.search(line[-8:])
            for line in broken_lines
        )
        if 2 * wrapped_count >= len(broken_lines):
            return "wrapped"
    return "paragraphs" if 3 * multi_sentence_count > len(paragraph) else "sentences"


def _is_conll(lines: list[str]) -> bool:
    lines = [line for line in lines if line.strip() and not line.startswith("#")]
    if lines and _CONLL_START.match(lines[0]):
        return True
    rows = [line.split() for line in lines]
    if len(rows) < _MIN_CONLL_LINES or len(set(map(len, rows))) > 1 or len(rows[0]) < 2:
        return False
    tags = [row[-1] for row in rows]
    return all(map(_CONLL_TAG.fullmatch, tags)) and any(tag[0].isalpha() for tag in tags)
