"""CSV and TSV files: their delimiter, first row and quoting."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

from ernie_mt.corpus.tables.base import Rows, Table, build_numbered_header
from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import MAX_DOCUMENT_CHARACTERS, get_suffix

Quoting = Literal["csv", "none"]
NumberedLines = list[tuple[int, str]]

DELIMITED_SUFFIXES = {".tsv", ".csv"}
COLUMN_NAME = re.compile(r"#?[^\W\d][\w .:/#()-]{0,30}|#\d [\w ]{1,20}|")
_MAX_TITLE_LINES = 3
_SAMPLED_ROWS = 50
_PROSE_PUNCTUATION = re.compile(r"\w \w+[,;|] |[,;|] \w+ \w")
_QUOTED_CELL = r'"(?:[^"]++|"")*+"'
_CSV_CELL = rf'(?:{_QUOTED_CELL}|[^"\t\n]*+)'
_CSV_RECORD = re.compile(rf"{_CSV_CELL}(?:\t{_CSV_CELL})*+\n")
_QUOTED_HEADER = re.compile(rf"{_QUOTED_CELL}(?:\t{_QUOTED_CELL})++")
# As Excel and pandas write a cell that holds a quotation mark.
_ESCAPED_CELL = re.compile(r'"(?:[^"]*"")+[^"]*"')


class DelimitedTable(Table):
    """A CSV or TSV file.

    Args:
        first_lines: A sample for format detection, from the first line that is not blank.
        quoting: Whether quotation marks enclose cells; detected if None.
        has_header: If false, the first row is data, and columns are named by number.
    """

    def __init__(
        self,
        path: Path,
        encoding: str,
        first_lines: NumberedLines,
        quoting: Quoting | None,
        has_header: bool = True,
    ) -> None:
        super().__init__(path, encoding)
        csv.field_size_limit(MAX_DOCUMENT_CHARACTERS)
        self._first_lines, self._requested_quoting = first_lines, quoting
        self.has_header = has_header
        lines = first_lines[_find_header_index(path, first_lines) :] if has_header else first_lines
        self._start_line, self.first_line = lines[0]
        self.delimiter = _detect_delimiter(path, [line for _, line in lines])

    @cached_property
    def header(self) -> list[str]:  # type: ignore[override]
        if '"' in self.first_line:
            _, cells = next(self._read_records(self._start_line))
        else:
            cells = self.first_line.split(self.delimiter)
        names = [cell.strip() for cell in cells]
        return names if self.has_header else build_numbered_header(len(names))

    def copy_without_header(self) -> "DelimitedTable":
        """Return a copy with its first line as data, and its columns named by number."""
        return DelimitedTable(
            self.path, self.encoding, self._first_lines, self._requested_quoting, has_header=False
        )

    def read_rows(self, names: Sequence[str]) -> Rows:
        columns = [self.resolve_column(name) for name in names]
        if repeated := [column for column in columns if self.header.count(column) > 1]:
            raise DataError(
                f"{self.format_location(self._start_line)}: the header needs one column "
                f"named {repeated[0]}, but has several; rename the others"
            )
        indices = [self.header.index(column) for column in columns]
        for number, cells in self.read_cells():
            yield number, [cells[index] for index in indices]

    def read_cells(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the number of each data row's last line, and all of its cells."""
        column_count = len(self.header)
        records = self._read_records(self._start_line if self.has_header else 1)
        for number, cells in islice(records, self.has_header, None):
            if len(cells) == column_count:
                yield number, cells
            elif "".join(cells).strip():
                first_row = "the header" if self.has_header else "the first row"
                fix = "; if quoted cells hold tabs or line breaks, pass --quoting csv"
                raise DataError(
                    f"{self.format_location(number)}: {len(cells)} columns, but {first_row} has "
                    f"{column_count}{fix if self.quoting == 'none' else ''}"
                )
            elif column_count == 1 or not self.has_header:  # A blank line is an empty row.
                yield number, [""] * column_count

    @cached_property
    def quoting(self) -> Quoting:
        """The requested quoting, or else the detected one."""
        if self._requested_quoting:
            return self._requested_quoting
        if self.delimiter != "\t" or _QUOTED_HEADER.fullmatch(self.first_line):
            return "csv"
        return self._detect_tsv_quoting()

    def _detect_tsv_quoting(self) -> Quoting:
        """Publishers write quotation marks literally; `csv`, pandas and Excel quote and escape.

        The file is quoted if all of it is valid that way, and some cell needs its quotes.
        """
        record_lines: list[str] = []

        def record_line(line: str) -> str:
            record_lines.append(line)
            return line

        lines = map(record_line, self._read_lines_from(self._start_line))
        reader = csv.reader(lines, delimiter="\t", strict=True)
        column_count, is_quoted, ambiguous_line = 0, False, 0
        try:
            for cells in reader:
                is_first = not column_count
                column_count = column_count or len(cells)
                if '"' in (source := "".join(record_lines)):
                    if len(cells) != column_count or not _CSV_RECORD.fullmatch(source):
                        return "none"
                    line_widths = {line.count("\t") + 1 for line in record_lines}
                    if line_widths != {column_count} or '""' in source:
                        is_quoted = True
                    elif len(record_lines) == 1:
                        is_quoted |= is_first and self.has_header
                    elif column_count == 1:
                        is_quoted = True
                    elif len(record_lines) == 2:  # More complete rows than two are not one cell.
                        ambiguous_line = ambiguous_line or self._start_line + reader.line_num - 2
                record_lines.clear()
        except csv.Error:
            return "none"
        if ambiguous_line and not is_quoted:
            raise DataError(
                f"{self.format_location(ambiguous_line)}: this line and the next are either two "
                "rows with literal quotation marks, or one row with a quoted cell; pass --quoting "
                "none or --quoting csv"
            )
        return "csv" if is_quoted else "none"

    def _read_lines_from(self, start: int) -> Iterator[str]:
        return (line + "\n" for number, line in self.read_lines() if number >= start)

    def _read_records(self, start: int) -> Iterator[tuple[int, list[str]]]:
        if self.quoting == "none":
            for number, line in enumerate(self._read_lines_from(start), start):
                cells = line[:-1].split(self.delimiter)
                yield number, cells if self._requested_quoting else list(map(_unescape_cell, cells))
            return
        reader = csv.reader(self._read_lines_from(start), delimiter=self.delimiter, strict=True)
        try:
            for cells in reader:
                yield start + reader.line_num - 1, cells
        except csv.Error as error:
            raise DataError(
                f"{self.format_location(start + reader.line_num - 1)}: {error}; if quotation marks "
                "are literal text, pass --quoting none"
            ) from None


def _find_header_index(path: Path, lines: NumberedLines) -> int:
    """Return the header's index in `lines`, past any one-cell title or Excel `sep=` line."""
    texts = [line for _, line in lines]
    indices = [index for index, line in enumerate(texts) if line.strip(" \t,;")]
    for index in indices[: _MAX_TITLE_LINES + 1] if get_suffix(path) in DELIMITED_SUFFIXES else ():
        line, delimiter = texts[index], _detect_delimiter(path, texts[index:])
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
        if sum(map(bool, cells)) > 1:
            if all(map(COLUMN_NAME.fullmatch, cells)) and _is_uniform(texts[index:], delimiter):
                return index
            break
        # The header of a single column, possibly after pandas' index; or a multi-line cell.
        if cells[-1].isalnum() or cells[-1].isidentifier() or line.count('"') % 2:
            break
    return next(iter(indices), 0)


def _detect_delimiter(path: Path, lines: list[str]) -> str:
    """Return the suffix's delimiter, unless only another one splits `lines` into columns."""
    default = "," if get_suffix(path) == ".csv" else "\t"
    if default == "\t" and (default in lines[0] or _PROSE_PUNCTUATION.search(lines[0])):
        return default
    unquoted = re.sub(r'"[^"]*("|$)', "", lines[0])
    others = sorted(",\t;|", key=unquoted.count, reverse=True)
    present = [delimiter for delimiter in [default, *others] if delimiter in unquoted]
    uniform = (delimiter for delimiter in present if _is_uniform(lines, delimiter))
    return next(uniform, others[0] if present and get_suffix(path) != ".tsv" else default)


def _is_uniform(lines: list[str], delimiter: str) -> bool:
    """Whether most of the first rows have the first one's column count."""
    rows = islice(csv.reader(lines, delimiter=delimiter), _SAMPLED_ROWS)
    counts = [len(cells) for cells in rows if any(cells)]
    return bool(counts) and counts.count(counts[0]) > 0.8 * len(counts)


def _unescape_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if '""' in cell and _ESCAPED_CELL.fullmatch(cell) else cell
