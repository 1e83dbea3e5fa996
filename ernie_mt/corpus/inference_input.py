"""Reads the input of `predict` and `embed`: exactly one item for each line, row or sentence."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ernie_mt.config.downstream import ApplySettings
from ernie_mt.corpus.builder.labelled import WORD_SEPARATOR, parse_number, require_text, split_words
from ernie_mt.corpus.tables.base import Cell, Table
from ernie_mt.corpus.tables.columns import (
    exclude_id_columns,
    find_text_columns,
    is_known_name,
    is_label_name,
    report_unused_columns,
)
from ernie_mt.corpus.tables.conll import CONLL_SUFFIXES, ConllTable, ConlluTable
from ernie_mt.corpus.tables.delimited import DelimitedTable
from ernie_mt.corpus.tables.formats import TABLE_SUFFIXES, open_table
from ernie_mt.corpus.tables.headers import detect_header, open_columns
from ernie_mt.corpus.tables.parquet import PARQUET_SUFFIX
from ernie_mt.tokenization.document import normalize_text
from ernie_mt.utils.errors import DataError, InputError
from ernie_mt.utils.files import get_suffix, read_lines

logger = logging.getLogger(__name__)


class InferenceInput(NamedTuple):
    """An open input file, and its items in order."""

    table: Table | None  # None for plain text.
    items: Iterator[Cell]  # Each is a text, a pair of texts, or a sentence's words.


@contextmanager
def open_input(
    path: Path,
    options: ApplySettings,
    trained_columns: Sequence[str] | None = (),
    is_tagger: bool = False,
) -> Iterator[InferenceInput]:
    """Yield the items of `path`, which is plain text or a table, in a file or a pipe.

    Args:
        trained_columns: The text columns that the task was trained on. If empty, an item is a text.
            If None, the file decides between texts and pairs.
        is_tagger: Whether an item may be a list of words.
    """
    with _make_seekable(path) as seekable_path:
        if trained_columns is None:
            trained_columns = _infer_columns(seekable_path, options)
        text_count = len(trained_columns) or 1
        table, columns = _detect_table(seekable_path, options, trained_columns, is_tagger)
        if not table:
            rows = _read_plain_rows(seekable_path, options.encoding, text_count)
        elif len(columns) != text_count:
            raise DataError(
                f"{path} has text in {' and '.join(columns)}, but {text_count} column(s) are "
                "needed; name each with --text_column"
            )
        else:
            logger.info(f"Reading {path}: text from column {' and '.join(columns)}")
            report_unused_columns(table, columns)
            rows = _read_table_rows(table, columns, is_tagger)
        yield InferenceInput(table, (_build_item(cells, is_tagger) for cells in rows))


@contextmanager
def _make_seekable(path: Path) -> Iterator[Path]:
    """Copy a pipe to a temporary file, as detecting the format reads the input more than once."""
    if path.is_file():
        yield path
        return
    with path.open("rb") as pipe, TemporaryDirectory() as directory:
        copy = Path(directory, path.name)
        with copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        try:
            yield copy
        except InputError as error:
            raise type(error)(str(error).replace(str(copy), str(path))) from None


def _infer_columns(path: Path, options: ApplySettings) -> Sequence[str]:
    """Return one text column or two: the user's, the header's, or those of the first line."""
    if options.text_column:
        return options.text_column[:2]
    lines = (line for _, line in read_lines(path, options.encoding) if line.strip())
    first_line = None if get_suffix(path) == PARQUET_SUFFIX else next(lines, "")
    if first_line == "":
        return ()
    table = open_table(path, options.encoding, options.quoting)
    is_plain = isinstance(table, DelimitedTable) and get_suffix(path) not in TABLE_SUFFIXES
    if isinstance(table, ConllTable) and get_suffix(path) in CONLL_SUFFIXES:
        return ()
    if not (is_plain or isinstance(table, ConllTable)) and (columns := find_text_columns(table)):
        return columns
    if isinstance(table, DelimitedTable) and _has_known_header(table, ()):
        return find_text_columns(table) or ()
    cells = (first_line or "").split("\t")
    if len(cells) == 1:
        return ()
    if len(cells) > 2 or any(parse_number(cell) is not None for cell in cells):
        raise DataError(
            f"{path}: the model takes texts or pairs, and the first line has {len(cells)} columns; "
            "give the number of each text column, from 1, to --text_column"
        )
    logger.info(
        f"Reading {path} as pairs, as its first line has a tab; --text_column overrides that"
    )
    return ("text_a", "text_b")


def _detect_table(
    path: Path, options: ApplySettings, trained_columns: Sequence[str], is_tagger: bool
) -> tuple[Table | None, Sequence[str]]:
    """Return the table and its text columns; the table is None if the file is plain text."""
    suffix, text_count = get_suffix(path), len(trained_columns) or 1
    lines = read_lines(path, options.encoding)
    if suffix != PARQUET_SUFFIX and not any(line.strip() for _, line in lines):
        return None, ()
    if names := options.text_column:
        table = open_columns(path, options.encoding, names, options.header, options.quoting)
        return table, list(map(table.resolve_column, names))

    table = open_table(path, options.encoding, options.quoting)
    if isinstance(table, ConllTable):
        # A list of two-word names can look like CoNLL.
        if not (is_tagger or suffix in CONLL_SUFFIXES or isinstance(table, ConlluTable)):
            return None, ()
        trained = is_tagger and not table.has_word_ids and trained_columns[0] in table.header[:-1]
        return table, trained_columns if trained else [table.word_column]
    if not isinstance(table, DelimitedTable):
        columns = _find_named_columns(table, trained_columns)
    elif suffix not in TABLE_SUFFIXES and not (options.header or options.quoting):
        if options.header is False or not _has_known_header(table, trained_columns):
            return None, ()
        columns = _find_named_columns(table, trained_columns)
    elif _has_header(table, options.header, trained_columns):
        columns = _find_named_columns(table, trained_columns)
    else:
        table = table.copy_without_header()
        columns = table.header if len(table.header) == text_count else None
        if not columns and trained_columns and all(map(table.find_column, trained_columns)):
            columns = trained_columns
    others = [name for name in exclude_id_columns(table.header) if not is_label_name(name)]
    if not columns and len(others) == text_count:
        columns = others
    if not columns:
        raise DataError(
            f"{path}: cannot infer the text column from the header; pass its name, or its number "
            "from 1, to --text_column, or use a .txt file with one text per line"
        )
    return table, columns


def _find_named_columns(table: Table, trained_columns: Sequence[str]) -> Sequence[str] | None:
    names = [table.find_column(name) for name in trained_columns if not name.isdecimal()]
    return list(filter(None, names)) if names and all(names) else find_text_columns(table)


def _has_header(table: DelimitedTable, header: bool | None, trained_columns: Sequence[str]) -> bool:
    if header is not None:
        return header
    columns = _find_named_columns(table, trained_columns) or ()
    if columns and not all(map(is_known_name, columns)):  # The task was trained on these.
        return True
    if columns and not any(" " in name or name.isdecimal() for name in table.header):
        return True
    # Plain text with a tab inside each pair is often named .tsv.
    return detect_header(table, default=False if table.delimiter == "\t" else None)


def _has_known_header(table: DelimitedTable, trained_columns: Sequence[str]) -> bool:
    """Whether a file without a table's suffix starts with a header."""
    names = [name.strip('" ') for name in table.first_line.split(table.delimiter)]
    known = {name.lower() for name in trained_columns if not name.isdecimal()}
    if not any(is_known_name(name) or name.lower() in known for name in names):
        return False
    # A line of prose with commas in it may have a column name between two commas.
    if any(
        " " in name and not name.startswith("#") and name.lower() not in known for name in names
    ):
        return False
    # A .txt file of one column is plain text, but a pipe has no suffix to indicate that.
    is_table = len(names) > 1 or not get_suffix(table.path)
    return is_table and bool(_find_named_columns(table, trained_columns))


def _read_table_rows(table: Table, columns: Sequence[str], is_tagger: bool) -> Iterator[list[Cell]]:
    for number, cells in table.read_rows(columns):
        if table.holds_words:
            yield cells if is_tagger else [" ".join(split_words(cell)) for cell in cells]
        else:
            # Not normalized here, as an answer is a substring of the passage in the file.
            yield [require_text(cell, table.format_location(number)) for cell in cells]


def _read_plain_rows(path: Path, encoding: str, text_count: int) -> Iterator[list[Cell]]:
    """A lone CR is white space within a line, unless the file has no other line ending."""
    lines = read_lines(path, encoding, newline="\n")
    first_lines = list(islice(lines, 2))
    lines = chain(first_lines, lines) if len(first_lines) > 1 else read_lines(path, encoding)
    for number, line in lines:
        texts = line.split("\t") if line.strip() else [""] * text_count
        if text_count > 1 and len(texts) != text_count:
            raise DataError(f"{path}, line {number}: expected two texts with a tab between them")
        yield [text.removesuffix("\r") for text in (texts if text_count > 1 else [line])]


def _build_item(cells: list[Cell], is_tagger: bool) -> Cell:
    if len(cells) > 1:
        return list(map(str, cells))
    [cell] = cells
    if is_tagger and isinstance(cell, str):
        cell = normalize_text(cell)  # A character-level tagger splits it before it is tokenized.
    return split_words(cell) if is_tagger and WORD_SEPARATOR in cell else cell
