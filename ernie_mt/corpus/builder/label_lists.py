"""Parses a cell that holds a row's labels: a list, a list written as text, or separated labels."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ernie_mt.corpus.tables.base import Cell
from ernie_mt.tokenization.document import normalize_text
from ernie_mt.utils.errors import DataError

SERIALIZED_LIST = re.compile(
    r"""\[\s*((['"\d]|np\.).*)?\]|\(['"\d].*,.*\)|\{['"\d].*\}""", re.DOTALL
)
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\((['\"\d].*)?\)|set\(\)", re.DOTALL)
_QUOTED = re.compile(r"""'([^'\\]*)'|"([^"\\]*)\"""")
_NUMPY_SCALAR = re.compile(r"np\.\w+\((.*?)\)(?=\s*(,|$))")
_INTEGERS = re.compile(r"\d+(\.0*)?(\s+\d+(\.0*)?)+")
_SEPARATORS = ",;|，；、"
_FLAGS = dict.fromkeys(["0", "0.", "0.0", "false"], False)
_FLAGS |= dict.fromkeys(["1", "1.", "1.0", "true"], True)


class ListFormat(NamedTuple):
    """How a column lists labels. The field names are task options."""

    label_separator: str | None = None  # Between the labels of a string without brackets.
    multi_hot: bool = False  # Whether a list has a 0 or a 1 for each label.


def parse_label_list(cell: Cell, list_format: ListFormat, location: str) -> list[str]:
    """Return the labels in `cell`; with `multi_hot`, the indices of its ones."""
    if isinstance(cell, str) and not (cell.strip() or list_format.label_separator):
        raise DataError(
            f"{location}: the labels are missing; write [] for a row to which none applies, or "
            "pass --skip_unlabelled true"
        )
    labels = _split_cell(cell, list_format.label_separator, location)
    if list_format.multi_hot:
        if not (labels and _are_flags(labels)):
            raise DataError(f"{location}: expected a 0 or a 1 for each label, not {cell!s:.60}")
        return [str(index) for index, flag in enumerate(labels) if _FLAGS[flag.lower()]]
    if len(set(labels)) < len(labels) or not all(labels):
        raise DataError(
            f"{location}: a label is empty or repeated in {cell!s:.60}; list each label once, or "
            "give every row a 0 or a 1 for each label"
        )
    return labels


def infer_list_format(cells: Iterable[tuple[str, Cell]], separator: str | None) -> ListFormat:
    """Return the format of a column's (location, cell) pairs. `separator` is the user's."""
    located = [(location, cell) for location, cell in cells if cell != ""]
    separator = separator or _infer_separator(located)
    lists = [_split_cell(cell, separator, location) for location, cell in located]
    if not (lists and all(len(labels) > 1 and _are_flags(labels) for labels in lists)):
        return ListFormat(separator)
    for (location, _), labels in zip(located, lists, strict=True):
        if len(labels) != len(lists[0]):
            raise DataError(
                f"{location}: {len(labels)} zeros and ones, but the first row has {len(lists[0])}"
            )
    return ListFormat(separator, multi_hot=True)


def _infer_separator(cells: list[tuple[str, Cell]]) -> str | None:
    locations: dict[str, str] = {}
    first_location = None
    for location, cell in cells:
        if isinstance(cell, str) and not _BRACKETED.fullmatch(cell.strip()):
            first_location = first_location or location
            candidates = [" "] if _INTEGERS.fullmatch(cell.strip()) else _SEPARATORS
            for separator in filter(cell.__contains__, candidates):
                locations.setdefault(separator, location)
    if len(locations) > 1:
        raise DataError(
            f"{[*locations.values()][1]}: labels could be separated by "
            f"{' or '.join(map(repr, locations))}; name one with --label_separator"
        )
    has_lists = any(isinstance(cell, list) for _, cell in cells)
    if first_location and not (locations or has_lists):
        raise DataError(
            f"{first_location}: no row has several labels separated by one of {_SEPARATORS}; pass "
            "--label_separator, or --task classification. If each label has its own column, merge "
            "the columns into one list"
        )
    return next(iter(locations), None)


def _split_cell(cell: Cell, separator: str | None, location: str) -> list[str]:
    if isinstance(cell, str):
        text = cell.strip()
        if _BRACKETED.fullmatch(text):
            cell = _split_serialized(text.removeprefix("set")[1:-1].strip(), location)
        else:
            cell = list(filter(str.strip, text.split(separator) if separator else [text]))
    return [normalize_text(label.strip()) for label in cell]


def _split_serialized(text: str, location: str) -> list[str]:
    """Split the inside of a list as Python, JSON or NumPy writes it; NumPy omits the commas."""
    text = _NUMPY_SCALAR.sub(r"\1", text)
    if not text.startswith(("'", '"')):
        labels = text.split() if _INTEGERS.fullmatch(text) else text.split(",")
        return list(filter(str.strip, labels))
    if _QUOTED.sub("", text).strip(", \r\n"):
        raise DataError(
            f"{location}: cannot split {text[:60]} into labels; save the table as JSON Lines"
        )
    return [single or double for single, double in _QUOTED.findall(text)]


def _are_flags(labels: list[str]) -> bool:
    return all(label.lower() in _FLAGS for label in labels)
