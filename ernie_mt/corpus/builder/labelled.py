"""Reads the rows of a labelled table: their texts, and their labels as they are spelt."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ernie_mt.config.fields import wrap_in_list
from ernie_mt.corpus.builder.label_lists import SERIALIZED_LIST, ListFormat, parse_label_list
from ernie_mt.corpus.tables.base import Cell, Table
from ernie_mt.corpus.tables.delimited import DelimitedTable, Quoting
from ernie_mt.corpus.tables.headers import open_columns
from ernie_mt.tokenization.document import normalize_text
from ernie_mt.utils.errors import DataError

REPEATED_HEADER = "that repeat the header"
MAX_SCORE = 1e30  # Scores are stored as float32.
WORD_SEPARATOR = "\x02"  # Between words, and between tags, in ERNIE's tagging files.
NO_LABEL_MARKER = re.compile(r"-1(\.0+)?|[-_?]|--|<?NA>?|None|\\N|(?i:#?n/a|nan|null|unlabell?ed)")
_SERIALIZED_TEXTS = re.compile(r"""\[\s*(['"].*['"]\s*)?\]""", re.DOTALL)

type LabelKind = Literal["number", "class", "classes", "score", "relevance", "tags", "pair", "span"]


class ReadOptions(NamedTuple):
    """The task options that decide how a file is read. None means detected."""

    header: bool | None = None
    quoting: Quoting | None = None
    label_names: Sequence[str] | None = None
    skip_unlabelled: bool | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "ReadOptions":
        """Select the read options from all of a task's `options`."""
        return cls(*map(options.get, cls._fields))


class PairFormat(NamedTuple):
    """The options of retrieval that decide which texts a row has."""

    negative_column: Sequence[str] | None = None  # A validation file may lack these.
    negative_count: int | None = None
    query_prefix: str | None = None
    passage_prefix: str | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "PairFormat":
        """Select these from all of a task's `options`."""
        return cls(*(options.get(name) or None for name in cls._fields))


class TableFormat(NamedTuple):
    """How a task reads its table. The class and field names are part of a corpus's digest."""

    texts: Sequence[str]  # The text columns.
    label: str | None  # The label column.
    kind: LabelKind
    labels: Sequence[str] = ()  # The classes or tags, as they are spelt.
    options: ReadOptions = ReadOptions()
    list_format: ListFormat = ListFormat()  # For the kind "classes".
    pair_format: PairFormat = PairFormat()  # For the kind "pair".

    def __repr__(self) -> str:
        """Part of the cache key of stored corpora, so later fields are omitted at default."""
        defaults = {
            "options": ReadOptions(),
            "list_format": ListFormat(),
            "pair_format": PairFormat(),
        }
        names = [
            name
            for name in self._fields
            if name not in defaults or getattr(self, name) != defaults[name]
        ]
        return f"TableFormat({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class Row(NamedTuple):
    """One example of a labelled table, before tokenization."""

    texts: list[str]  # For tags, the words. A pair's are followed by its negatives.
    labels: list[str]  # One; none for a pair; or a row's tags, classes or answers.
    location: str
    skip_reason: str | None = None
    answer_span: tuple[int, int] | None = None  # In the characters of the second text.
    correction: str | None = None  # What was changed to make the row usable.

    def is_usable(self, table_format: TableFormat) -> bool:
        """Whether the row has no `skip_reason` and no empty text."""
        return not self.skip_reason and (table_format.kind == "tags" or all(self.texts))


def read_rows(path: Path, table_format: TableFormat, encoding: str) -> Iterator[Row]:
    """Yield every row of `path` that is not blank, including those with a `skip_reason`."""
    text_count, label_column = len(table_format.texts), table_format.label
    options = table_format.options
    names = [*table_format.texts, *filter(None, [label_column])]
    table = open_columns(path, encoding, names, options.header, options.quoting)
    columns = list(map(table.resolve_column, names))
    label_names = _get_label_names(table, table_format)
    known_labels, is_tagging = set(table_format.labels), table_format.kind == "tags"
    is_multi_label = table_format.kind == "classes"
    negative_columns = list(
        filter(table.find_column, table_format.pair_format.negative_column or ())
    )
    for number, all_cells in table.read_rows([*names, *negative_columns]):
        location, cells = table.format_location(number), all_cells[: len(names)]
        if is_repeated_header(table, columns, cells, location):
            yield Row([], [], location, REPEATED_HEADER)
            continue
        if is_multi_label:
            if row := _parse_multi_label_row(cells, table_format, label_names, location):
                yield row
            continue
        if is_tagging:
            texts, labels = _parse_tagged_cells(cells, location)
        else:
            if label_column and isinstance(cells[-1], list):
                raise DataError(
                    f"{location}: {label_column} holds a list; give each row one label, pass "
                    "--task multi_label, or name another --label_column"
                )
            strings = [get_cell_text(cell, location) for cell in cells]
            texts, labels = strings[:text_count], strings[text_count:]
        if not (any(texts) or any(labels)):
            continue
        if labels and _is_unlabelled(labels[0], table_format, known_labels):
            yield Row(texts, labels, location, f"without a label ({label_column} is {labels[0]!r})")
            continue
        if not all(labels) and any(texts):
            fix = "delete the row" if is_tagging else "pass --skip_unlabelled true"
            raise DataError(f"{location}: {label_column} is empty; give a label, or {fix}")
        if label_names:
            labels = [_get_label_name(label, label_names, location) for label in labels]
        if table_format.kind == "pair":
            texts = _complete_pair(
                texts, all_cells[len(names) :], table_format.pair_format, location
            )
        yield Row(texts, labels, location)


def _complete_pair(
    texts: list[str], negative_cells: list[Cell], pair_format: PairFormat, location: str
) -> list[str]:
    """Return the query, the passage and the negatives that are not empty, with their prefixes."""
    negatives = []
    for cell in negative_cells:
        if isinstance(cell, str) and _SERIALIZED_TEXTS.fullmatch(cell):
            raise DataError(
                f"{location}: the negatives are a list written as a string; give each its own "
                "column, or save the table as JSON Lines or Parquet"
            )
        negatives += [get_cell_text(text, location) for text in wrap_in_list(cell)]
    texts = texts + list(filter(None, negatives))[: pair_format.negative_count or 0]
    prefixes = [pair_format.query_prefix] + [pair_format.passage_prefix] * (len(texts) - 1)
    return [text and (prefix or "") + text for prefix, text in zip(prefixes, texts, strict=True)]


def require_text(cell: Cell, location: str) -> str:
    """Return `cell`, or raise a DataError that starts with `location` if it is a list."""
    if not isinstance(cell, str):
        raise DataError(f"{location}: expected one text or one label, but the cell is a list")
    return cell


def get_cell_text(cell: Cell, location: str) -> str:
    """Like `require_text`, stripped and normalized."""
    return normalize_text(require_text(cell, location).strip())


def split_words(cell: Sequence[str]) -> list[str]:
    """Return the normalized words. A string is split at WORD_SEPARATOR, or else at white space."""
    if isinstance(cell, str):
        cell = cell.split(WORD_SEPARATOR if WORD_SEPARATOR in cell else None)
    return [normalize_text(word.strip()) for word in cell]


def _parse_tagged_cells(cells: list[Cell], location: str) -> tuple[list[str], list[str]]:
    if all(isinstance(cell, str) and SERIALIZED_LIST.fullmatch(cell) for cell in cells):
        raise DataError(
            f"{location}: the words and tags are lists written as strings; save the table as "
            "JSON Lines or Parquet"
        )
    words, tags = map(split_words, cells)
    if len(words) != len(tags):
        raise DataError(f"{location}: {len(words)} word(s), but {len(tags)} tag(s)")
    return words, tags


def _parse_multi_label_row(
    cells: list[Cell], table_format: TableFormat, label_names: Sequence[str], location: str
) -> Row | None:
    """Return None for a blank row."""
    *text_cells, cell = cells
    texts = [get_cell_text(text_cell, location) for text_cell in text_cells]
    if not (any(texts) or cell):
        return None
    if isinstance(cell, str) and _is_unlabelled(cell.strip(), table_format, set()):
        return Row(texts, [], location, f"without labels ({table_format.label} is {cell!r})")
    labels = parse_label_list(cell, table_format.list_format, location)
    if label_names:
        labels = [_get_label_name(label, label_names, location) for label in labels]
    return Row(texts, labels, location)


def is_repeated_header(table: Table, columns: list[str], cells: list[Cell], location: str) -> bool:
    """Concatenated files leave their headers, and byte-order marks, among the rows."""
    if not (isinstance(table, DelimitedTable) and table.has_header):
        return False
    names = [table.find_column(str(cell).strip('\ufeff" ')) for cell in cells]
    if names != columns and None not in names and len(set(names)) == len(names) > 1:
        raise DataError(
            f"{location}: the header is repeated with its columns in another order; give all rows "
            "the same order"
        )
    return names == columns


def _is_unlabelled(label: str, table_format: TableFormat, known_labels: set[str]) -> bool:
    if table_format.kind not in ("class", "classes", "score", "relevance") or label in known_labels:
        return False
    skip_unlabelled = table_format.options.skip_unlabelled
    if skip_unlabelled is None:  # Schema inference has excluded the markers from `known_labels`.
        return table_format.kind == "class" and bool(
            known_labels and NO_LABEL_MARKER.fullmatch(label)
        )
    return skip_unlabelled and (not label or bool(NO_LABEL_MARKER.fullmatch(label)))


def _get_label_names(table: Table, table_format: TableFormat) -> Sequence[str]:
    """Return the names that integer labels stand for: the user's, or for lists a file's own."""
    column = table_format.label and table.resolve_column(table_format.label)
    file_names = table.get_label_names(column) if column else []
    if user_names := list(map(str, table_format.options.label_names or ())):
        if user_names != file_names and sorted(user_names) == sorted(file_names):
            raise DataError(
                f"{table.path} numbers its labels in another order than label_names: "
                f"{','.join(file_names)[:200]}"
            )
        return user_names
    has_integers = any(map(str.isdecimal, table_format.labels))
    return file_names if table_format.kind in ("tags", "classes") and not has_integers else ()


def _get_label_name(label: str, label_names: Sequence[str], location: str) -> str:
    if not (match := re.fullmatch(r"(\d{1,9})(\.0+)?", label)):
        return label
    if int(match[1]) >= len(label_names):
        raise DataError(
            f"{location}: the label {label} has no name; --label_names covers 0 to "
            f"{len(label_names) - 1}"
        )
    return label_names[int(match[1])]


def parse_number(text: str) -> float | None:
    """Return `text` as a number of magnitude below MAX_SCORE, or None."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.fabs(number) < MAX_SCORE else None


def parse_score(text: str, location: str) -> float:
    """Return `text` as a number, or raise a DataError that starts with `location`."""
    if (score := parse_number(text)) is None:
        raise DataError(f"{location}: the score {text[:40]!r} is not a number written like 3.5")
    return score


def parse_relevance(text: str, location: str) -> float:
    """Like `parse_score`, for a boolean or a number from 0 to 1."""
    relevance = {"true": 1.0, "false": 0.0}.get(text.lower(), parse_number(text))
    if relevance is None or not 0 <= relevance <= 1:
        raise DataError(
            f"{location}: the relevance {text[:40]!r} is not true, false or a number from 0 to 1; "
            "convert the labels, or pass --task regression or classification"
        )
    return relevance
