"""CoNLL and CoNLL-U files: one word per line, and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path

from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELD_PARSERS, DEFAULT_FIELDS, parse_line

from ernie_mt.corpus.tables.base import Rows, Table, build_numbered_header
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import Lines, get_suffix

CONLL_SUFFIXES = {".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio", ".bmes"}
_MAX_FIELDS = 1000  # Format detection must not split a line of many megabytes.
_COMMENT = re.compile(r"-DOCSTART-|# (\S+ = |id \S+\s+\S|newdoc|newpar)")
_WORD_ID = re.compile(r"\d+([-.]\d+)?")

Sentence = list[tuple[int, list[str]]]  # Each word's line number and fields.


class ConllTable(Table):
    """A table with a row for each sentence, whose cells hold a value for each word.

    Columns are named by number. If `has_word_ids`, column 1 numbers each sentence's words.
    """

    holds_words = True

    def __init__(self, path: Path, encoding: str, header: list[str], has_word_ids: bool) -> None:
        super().__init__(path, encoding)
        self.header, self.has_word_ids = header, has_word_ids
        self.word_column = header[has_word_ids]

    def read_rows(self, names: Sequence[str]) -> Rows:
        indices = [self.header.index(self.resolve_column(name)) for name in names]
        for words in self.read_sentences():
            yield words[0][0], [[fields[index] for _, fields in words] for index in indices]

    def read_sentences(self) -> Iterator[Sentence]:
        """Yield each sentence's words, as their line numbers and fields."""
        for sentence in _split_sentences(self.read_lines(), self.has_word_ids):
            for number, fields in sentence:
                if len(fields) != len(self.header):
                    raise DataError(
                        f"{self.format_location(number)}: {len(fields)} column(s), but a word's "
                        f"line in this file has {len(self.header)}"
                    )
            if words := [line for line in sentence if self._is_word(*line)]:
                yield words

    def _is_word(self, number: int, fields: list[str]) -> bool:
        """Multiword ranges (3-4) and empty nodes (5.1) are not words."""
        if not self.has_word_ids:
            return True
        try:
            token = parse_line("\t".join(fields), ["id"], DEFAULT_FIELD_PARSERS)
        except ParseException as error:
            raise DataError(f"{self.format_location(number)}: {error}") from None
        return isinstance(token["id"], int)


class ConlluTable(ConllTable):
    """A CoNLL-U file. Its columns have Universal Dependencies' names, such as form and upos."""

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path, encoding, list(DEFAULT_FIELDS), has_word_ids=True)


def open_conll(path: Path, encoding: str, first_lines: Lines) -> ConllTable | None:
    """Return the table, or None unless the suffix or `first_lines` show a CoNLL format."""
    suffix, lines = get_suffix(path), list(first_lines)
    if suffix == ".conllu":
        return ConlluTable(path, encoding)
    sentences = list(_split_sentences(lines, has_word_ids=True))
    has_word_ids = bool(sentences) and all(map(_has_word_ids, sentences))
    if not has_word_ids:
        sentences = list(_split_sentences(lines, has_word_ids=False))
    if not sentences or suffix == ".csv":
        return None
    column_count = len(sentences[0][0][1])
    # A headerless table can number its rows too, but has no blank line or comment.
    has_boundaries = sum(map(len, sentences)) < len(lines) or suffix in CONLL_SUFFIXES
    if has_word_ids and has_boundaries and column_count == len(DEFAULT_FIELDS):
        return ConlluTable(path, encoding)
    if suffix in CONLL_SUFFIXES or _is_conll(sentences):
        return ConllTable(path, encoding, build_numbered_header(column_count), has_word_ids)
    return None


def _split_sentences(lines: Lines, has_word_ids: bool) -> Iterator[Sentence]:
    def is_comment(line: str) -> bool:
        return bool(_COMMENT.match(line)) or (has_word_ids and line.startswith("#"))

    for has_text, block in groupby(lines, lambda line: bool(line[1].strip())):
        for is_skipped, group in groupby(block, lambda line: is_comment(line[1])):
            if has_text and not is_skipped:
                yield [(number, _split_fields(line)) for number, line in group]


def _split_fields(line: str) -> list[str]:
    line = line.rstrip(" \t")
    if "\t" in line:
        return line.split("\t", _MAX_FIELDS)
    return re.split(" +", line.lstrip(" "), maxsplit=_MAX_FIELDS)


def _has_word_ids(sentence: Sentence) -> bool:
    if not all(len(fields) > 2 and _WORD_ID.fullmatch(fields[0]) for _, fields in sentence):
        return False
    ids = [fields[0] for _, fields in sentence if fields[0].isdecimal()]
    return ids in (build_numbered_header(len(ids)), ["0", *build_numbered_header(len(ids) - 1)])


def _is_conll(sentences: list[Sentence]) -> bool:
    """Whether there are several sentences, one column count, no spaces in fields and no header."""
    words = [fields for _, fields in chain.from_iterable(sentences)]
    return (
        2 < len(sentences) < len(words) / 2
        and "text" not in map(str.lower, words[0])
        and {len(fields) for fields in words} == {max(len(words[0]), 2)}
        and not any(" " in field.strip() for fields in words for field in fields)
    )
