"""The interface that every table format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from ernie_mt.utils.errors import DataError, suggest_closest
from ernie_mt.utils.files import read_lines

Cell = str | list[str]  # A list holds a sentence's words, or their tags.
Rows = Iterator[tuple[int, list[Cell]]]  # Each row's line number and cells.


class Table(ABC):
    """A file of rows with named columns, which is read again for each iteration."""

    header: list[str]
    holds_words = False  # Whether a row is a sentence that is already split into words.

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.encoding = path, encoding

    @abstractmethod
    def read_rows(self, names: Sequence[str]) -> Rows:
        """Yield each row's line number, and its cells in the columns `names`."""

    def find_column(self, name: str) -> str | None:
        """Return the header's spelling of `name`, which may differ in letter case."""
        matches = [column for column in self.header if column.lower() == name.lower()]
        return name if name in matches else next(iter(matches), None)

    def resolve_column(self, name: str) -> str:
        """Return the header's entry for `name`: a column name, or else a number from 1."""
        if (column := self.find_column(name)) is not None:
            return column
        if not name.isdecimal():
            suggestion = suggest_closest(name, [column[:40] for column in self.header])
            raise DataError(f"{self.path} has no column {name}; {suggestion}")
        if not 1 <= int(name) <= len(self.header):
            raise DataError(f"{self.path} has no column {name}, only 1 to {len(self.header)}")
        return self.header[int(name) - 1]

    def get_label_names(self, column: str) -> list[str]:
        """Return the names that the file's metadata gives to the integers in `column`."""
        return []

    def format_location(self, line: int) -> str:
        """Return the path and `line`, as the start of an error message."""
        return f"{self.path}, line {line}"

    def read_lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line's number, from 1, and its text."""
        return read_lines(self.path, self.encoding)


def build_numbered_header(column_count: int) -> list[str]:
    """Return the column names of a headerless table: their numbers, from 1."""
    return [str(number) for number in range(1, column_count + 1)]
