"""Reads a table of questions, passages and answers, and locates each answer in its passage."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ernie_mt.corpus.builder.labelled import (
    REPEATED_HEADER,
    Row,
    TableFormat,
    is_repeated_header,
    parse_number,
)
from ernie_mt.corpus.tables.base import Table
from ernie_mt.corpus.tables.formats import RecordTable
from ernie_mt.corpus.tables.headers import open_columns
from ernie_mt.corpus.tables.json_lines import get_text_field
from ernie_mt.tokenization.document import normalize_text
from ernie_mt.tokenization.offsets import NormalizedText
from ernie_mt.utils.errors import DataError

START_KEY, IMPOSSIBLE_KEY = "answer_start", "is_impossible"
_SERIALIZED = re.compile(r"""[\[{]+\s*['"].*[\]}]|\[\]""", re.DOTALL)


class _Answer(NamedTuple):
    text: str
    start: int | None  # In the passage as the file has it.


def read_question_rows(path: Path, table_format: TableFormat, encoding: str) -> Iterator[Row]:
    """Like `read_rows`. The texts are a question and its passage, and the labels its answers."""
    names, options = [*table_format.texts, table_format.label or ""], table_format.options
    table = open_columns(path, encoding, names, options.header, options.quoting)
    columns = list(map(table.resolve_column, names))
    for number, record in _read_records(table, columns):
        location = table.format_location(number)
        if missing := [column for column in columns if column not in record]:
            raise DataError(f"{location}: no {missing[0]}; expected the keys {', '.join(columns)}")
        if is_repeated_header(table, columns, [record[column] for column in columns], location):
            yield Row([], [], location, REPEATED_HEADER)
            continue
        question, raw_passage = (get_text_field(record, key, location) for key in columns[:2])
        passage = NormalizedText(raw_passage)
        candidates = _parse_candidates(record, columns[2], location)
        labels = [normalize_text(answer.text.strip()) for answer in candidates]
        row = Row([normalize_text(question.strip()), passage.text], labels, location)
        if candidates and all(row.texts):
            yield _locate_answer(row, candidates, passage, bool(options.skip_unlabelled))
        elif candidates or any(row.texts):
            yield row


def list_offset_columns(table: Table) -> list[str]:
    """Return the optional columns of `table` that qualify its answers."""
    return list(filter(None, map(table.find_column, (START_KEY, IMPOSSIBLE_KEY))))


def _read_records(table: Table, columns: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    if isinstance(table, RecordTable):
        return table.read_records()
    optional = list_offset_columns(table)
    keys = [*columns, *map(str.lower, optional)]
    rows = table.read_rows([*columns, *optional])
    return ((number, dict(zip(keys, cells, strict=True))) for number, cells in rows)


def _parse_candidates(record: dict[str, Any], column: str, location: str) -> list[_Answer]:
    """Accepts texts, {text, answer_start} objects, or one such object of two lists."""
    if str(record.get(IMPOSSIBLE_KEY)).strip().lower() in ("true", "1"):
        return []
    value, results = record[column], []
    for entry in _wrap_value(value):
        if not isinstance(entry, dict):
            entry = {"text": entry, START_KEY: record.get(START_KEY)}
        if "text" not in entry:
            raise DataError(f'{location}: an object in {column} has no "text"')
        starts = _wrap_value(entry.get(START_KEY))
        for index, item in enumerate(_wrap_value(entry["text"])):
            if (text := get_text_field({column: item}, column, location)).strip():
                start = parse_number(str(starts[index])) if index < len(starts) else None
                results.append(_Answer(text, None if start is None or start < 0 else int(start)))
    return results


def _wrap_value(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _locate_answer(
    row: Row, candidates: list[_Answer], passage: NormalizedText, skips_missing: bool
) -> Row:
    """Return `row` with the span of the first of `candidates` that is in `passage`."""
    for (raw_text, start), text in zip(candidates, row.labels, strict=True):
        if start is not None and passage.raw.startswith(raw_text, start):
            start += len(raw_text) - len(raw_text.lstrip())
            return row._replace(
                answer_span=passage.map_from_raw(start, start + len(raw_text.strip()))
            )
        pattern = r"\s+".join(map(re.escape, text.split()))
        matches = list(re.finditer(rf"(?<!\w){pattern}(?!\w)", passage.text, re.ASCII))
        if not (matches := matches or list(re.finditer(pattern, passage.text))):
            continue
        distances = [abs(match.start() - (start or 0)) for match in matches]
        if start is not None:
            row = row._replace(correction=f"whose {START_KEY} is wrong, by the nearest occurrence")
        elif len(matches) > 1:
            row = row._replace(correction=f"without {START_KEY}, by the first of its occurrences")
        return row._replace(answer_span=matches[distances.index(min(distances))].span())
    if _SERIALIZED.fullmatch(row.labels[0]):
        raise DataError(
            f"{row.location}: the answers are a list or an object written as a string; save the "
            "table as JSON Lines or Parquet"
        )
    if not skips_missing:
        raise DataError(
            f"{row.location}: the answer {row.labels[0][:40]!r} is not in the passage "
            f"({passage.text[:30]!r}...); correct it, or pass --skip_unlabelled true"
        )
    return row._replace(skip_reason="whose answer is not in the passage")
