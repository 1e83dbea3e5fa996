"""Opens a TSV, CSV, JSON, JSON Lines, Parquet or CoNLL file as a table."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ernie_mt.corpus.tables.base import Cell, Rows, Table
from ernie_mt.corpus.tables.conll import open_conll
from ernie_mt.corpus.tables.delimited import DELIMITED_SUFFIXES, DelimitedTable, Quoting
from ernie_mt.corpus.tables.json_lines import get_text_field, is_json, iterate_json_objects
from ernie_mt.corpus.tables.parquet import PARQUET_SUFFIX, iterate_parquet_records, read_label_names
from ernie_mt.corpus.tables.squad import flatten_questions, has_nested_questions
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import get_suffix, read_lines

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = DELIMITED_SUFFIXES | JSON_SUFFIXES
_SAMPLED_LINES = 1000


def open_table(path: Path, encoding: str, quoting: Quoting | None = None) -> Table:
    """Open `path` in the format of its suffix and first lines. `quoting` is for CSV and TSV."""
    if not path.is_file():
        raise DataError(f"{path} is not a file")
    suffix = get_suffix(path)
    if suffix == PARQUET_SUFFIX:
        return RecordTable(path, encoding)
    lines = read_lines(path, encoding)
    first = next(((number, line) for number, line in lines if line.strip()), None)
    if not first:
        raise DataError(f"{path} is empty")
    if suffix in JSON_SUFFIXES or is_json(first[1]):
        return RecordTable(path, encoding)
    first_lines = [first, *islice(lines, _SAMPLED_LINES)]
    conll = open_conll(path, encoding, first_lines)
    return conll or DelimitedTable(path, encoding, first_lines, quoting)


class RecordTable(Table):
    """A JSON, JSON Lines or Parquet file. The first record's keys are the header.

    In SQuAD's nested layout, a record is a question.
    """

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path, encoding)
        self._is_parquet = get_suffix(path) == PARQUET_SUFFIX
        self._unit = "row" if self._is_parquet else "line"  # What records are numbered by.
        _, first = next(self.read_records(), (0, {}))
        if not first:
            raise DataError(f"{path} is empty")
        self.first_record, self.header = first, list(first)
        self.holds_words = isinstance(first.get("tokens", first.get("words")), list)

    def format_location(self, line: int) -> str:
        return f"{self.path}, {self._unit} {line}"

    def get_label_names(self, column: str) -> list[str]:
        return read_label_names(self.path, column) if self._is_parquet else []

    def read_records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each record's number, for `format_location`, and its values."""
        if self._is_parquet:
            return iterate_parquet_records(self.path)
        objects = iterate_json_objects(self.read_lines(), self.path)
        first = list(islice(objects, 1))
        if not (first and has_nested_questions(first[0][1])):
            return chain(first, objects)
        self._unit = "question"
        groups = (
            flatten_questions(record, f"{self.path}, line {number}")
            for number, record in chain(first, objects)
        )
        return enumerate(chain.from_iterable(groups), 1)

    def read_rows(self, names: Sequence[str]) -> Rows:
        keys = [self.resolve_column(name) for name in names]
        for number, record in self.read_records():
            location = self.format_location(number)
            if missing := [key for key in keys if key not in record]:
                raise DataError(f"{location}: no {missing[0]}; expected the keys {', '.join(keys)}")
            yield number, [_format_cell(record[key], key, location) for key in keys]


def _format_cell(value: Any, key: str, location: str) -> Cell:
    def format_item(item: Any) -> str:
        if isinstance(item, bool):
            return json.dumps(item)
        return get_text_field({key: item}, key, location)

    return list(map(format_item, value)) if isinstance(value, list) else format_item(value)
