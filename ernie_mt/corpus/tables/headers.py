"""Decides whether the first row of a CSV or TSV file is a header."""

import re
import statistics
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from ernie_mt.corpus.tables.base import Table
from ernie_mt.corpus.tables.columns import is_known_name
from ernie_mt.corpus.tables.delimited import COLUMN_NAME, DelimitedTable, Quoting
from ernie_mt.corpus.tables.formats import open_table
from ernie_mt.utils.errors import DataError

_SAMPLED_ROWS = 1000
_MAX_NAME_CHARACTERS = 80
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_IDENTIFIER = re.compile(r"[A-Za-z_][\w.-]{0,30}|", re.ASCII)


def open_columns(
    path: Path, encoding: str, columns: Sequence[str], header: bool | None, quoting: Quoting | None
) -> Table:
    """Open the table in `path` for reading `columns`, which are names or numbers from 1.

    `header` and `quoting` apply to CSV and TSV, and are detected if None. A column that is given by
    name implies a header.
    """
    table = open_table(path, encoding, quoting)
    if not isinstance(table, DelimitedTable):
        return table
    if header is None:
        header = not columns or not all(map(str.isdecimal, columns)) or detect_header(table)
    return table if header else table.copy_without_header()


def detect_header(table: DelimitedTable, default: bool | None = None) -> bool:
    """Return whether the first row is a header, by comparing it with the next rows.

    If it resembles them, the result is `default`. Raises a DataError if that is None, or if the row
    is plausible as both a header and data.
    """
    first_row = table.header
    names = list(filter(None, first_row))
    if names == list(map(str, range(len(names)))) or all(map(is_known_name, names)):
        return True  # pandas numbers unnamed columns from 0.
    sample = (cells for _, cells in islice(table.read_cells(), _SAMPLED_ROWS))
    rows = [cells for cells in sample if any(cells) and cells != first_row]
    columns = [
        (name, values)
        for index, name in enumerate(first_row)
        if name and (values := [cells[index].strip() for cells in rows if cells[index].strip()])
    ]
    numeric = [name for name, values in columns if all(map(_NUMBER.fullmatch, values))]
    if not all(map(_NUMBER.fullmatch, numeric)):
        return True
    if numeric or (len(names) > 1 and any(name in values for name, values in columns)):
        return False
    if any(is_known_name(part) for name in names for part in name.split("_")):
        return True
    if all(map(_IDENTIFIER.fullmatch, names)):
        if sum(all(map(_IDENTIFIER.fullmatch, cells)) for cells in rows) < len(rows) / 2:
            return True
    elif max(map(len, names)) > _MAX_NAME_CHARACTERS or not any(map(COLUMN_NAME.fullmatch, names)):
        # The header of a one-column CSV file can be prose, such as a survey's question.
        if len(first_row) > 1 or table.delimiter == "\t":
            return False
    elif default is not None and not (columns and all(_can_be_name(*pair) for pair in columns)):
        return default
    raise DataError(
        f"{table.path}: the first row ({', '.join(first_row)[:60]}) could be a header or data; "
        "pass --header true or --header false"
    )


def _can_be_name(cell: str, values: list[str]) -> bool:
    """Whether `cell` is a short phrase that has a known name in it, or is shorter than `values`."""
    words = cell.split()
    if len(words) > 3 or not COLUMN_NAME.fullmatch(cell):
        return False
    return any(map(is_known_name, words)) or 2 * len(cell) <= statistics.median(map(len, values))
