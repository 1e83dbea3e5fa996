"""Infers the options of retrieval from its table and its initial model."""

import logging
from itertools import islice
from pathlib import Path
from typing import Any

from ernie_mt.checkpoint.model_directory import ModelInfo
from ernie_mt.corpus.builder.labelled import PairFormat, TableFormat, parse_number, read_rows
from ernie_mt.corpus.tables.base import Table
from ernie_mt.corpus.tables.columns import (
    PASSAGE_NAMES,
    find_negative_columns,
    find_text_columns,
    has_answer_spans,
)
from ernie_mt.corpus.tables.formats import TABLE_SUFFIXES, open_table
from ernie_mt.corpus.tables.parquet import PARQUET_SUFFIX
from ernie_mt.tasks.retrieval import DEFAULT_NEGATIVE_COUNT, MAX_NEGATIVE_COUNT, SearchOptions
from ernie_mt.utils.errors import DataError, parse_config
from ernie_mt.utils.files import get_suffix

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 1000


def has_retrieval_header(path: Path, encoding: str) -> bool:
    """Whether `path` is a table with conventional names for queries and for their passages."""
    if not (path.is_file() and get_suffix(path) in {*TABLE_SUFFIXES, PARQUET_SUFFIX}):
        return False
    table = open_table(path, encoding)
    columns = find_text_columns(table) or []
    is_pair = len(columns) == 2 and columns[1].lower() in PASSAGE_NAMES
    return is_pair and not (table.find_column("text") or has_answer_spans(table))


def infer_retrieval_options(
    table: Table, table_format: TableFormat, requested: dict[str, Any], model: ModelInfo | None
) -> dict[str, Any]:
    """Return the `requested` options, with the negatives, and `model`'s pooling and prefixes."""
    options: dict[str, Any] = {"pooling": "cls" if model and model.pooling == "cls" else "mean"}
    options |= {f"{role}_prefix": text for role, text in (model.prefixes if model else {}).items()}
    options |= requested
    parsed = parse_config(SearchOptions, options | {"text_column": table_format.texts}, "options")
    columns = list(map(table.resolve_column, parsed.negative_column or ()))
    columns = columns or find_negative_columns(table, table_format.texts)
    if {*columns} & {*table_format.texts}:
        raise DataError(f"{table.path}: --negative_column names the query's or passage's column")
    if not columns and parsed.negative_count:
        raise DataError(f"{table.path} has no column of negatives; name one with --negative_column")
    if not columns or parsed.negative_count == 0:
        return options

    table_format = table_format._replace(pair_format=PairFormat(columns, MAX_NEGATIVE_COUNT))
    rows = islice(read_rows(table.path, table_format, table.encoding), _SAMPLED_ROWS)
    texts = [text for row in rows for text in row.texts[2:]]
    if texts and all(parse_number(text) is not None for text in texts):
        raise DataError(
            f"{table.path}: {', '.join(columns)} holds numbers, not the texts of negatives; give "
            "a label to --label_column, or pass --negative_count 0 to leave them unused"
        )
    available_count = max(
        (len(row.texts) - 2 for row in read_rows(table.path, table_format, table.encoding)),
        default=0,
    )
    count = parsed.negative_count or min(available_count, DEFAULT_NEGATIVE_COUNT)
    logger.info(f"Hard negatives: up to {count} for each query, from {', '.join(columns)}")
    if count < available_count:
        logger.info(
            f"A query has up to {available_count:,}; --negative_count uses more than its first"
        )
    return options | {"negative_column": columns, "negative_count": count}
