"""The objects of a JSON Lines file or a JSON array, and the text in them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ernie_mt.utils.errors import DataError
from ernie_mt.utils.files import INVALID_CHARACTERS, Lines

_ARRAY_START = re.compile(r'\s*\[\s*($|\{\s*($|"))')
_VALUE_START = re.compile(r"[^\s,]")


def is_json_object(line: str) -> bool:
    """Whether `line` is one complete JSON object."""
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def is_json(first_line: str) -> bool:
    """Whether `first_line` starts JSON Lines, or a JSON array of objects."""
    return is_json_object(first_line) or bool(_ARRAY_START.match(first_line))


def iterate_json_objects(lines: Lines, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and value of each object in JSON Lines or a JSON array."""
    for number, record in _decode_values(iter(lines), path):
        if not isinstance(record, dict):
            raise DataError(f'{path}, line {number}: expected an object, like {{"text": "..."}}')
        yield number, record


def _decode_values(lines: Iterator[tuple[int, str]], path: Path) -> Iterator[tuple[int, Any]]:
    is_first = True
    for number, line in lines:
        if not line.strip():
            continue
        if is_first and (line.lstrip().startswith("[") or _is_unclosed_object(line)):
            text = "\n".join([line, *(next_line for _, next_line in lines)])
            yield from _decode_document(text, number, path)
            return
        is_first = False
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _build_decode_error(error, path, number) from None
        yield number, value


def _is_unclosed_object(line: str) -> bool:
    return line.lstrip().startswith("{") and line.rstrip().endswith(("{", "[", '",'))


def _decode_document(text: str, number: int, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the elements of an array, or one indented object. `text` starts on line `number`."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _build_decode_error(error, path, number + getattr(error, "lineno", 1) - 1) from None
    if not isinstance(document, list):
        yield number, document
        return
    decoder, start, end = json.JSONDecoder(), 0, text.index("[") + 1
    for element in document:  # Decoded again only to find its line.
        previous_start, start = start, next(_VALUE_START.finditer(text, end)).start()
        number += text.count("\n", previous_start, start)
        end = decoder.raw_decode(text, start)[1]
        yield number, element


def _build_decode_error(error: Exception, path: Path, number: int) -> DataError:
    return DataError(
        f"{path}, line {number}: not JSON ({getattr(error, 'msg', error)}); write one object per "
        "line, or one array of objects"
    )


def get_text_field(record: dict[str, Any], key: str, location: str) -> str:
    """Return `record[key]` as text, or "" if it is missing. Errors start with `location`."""
    value = record.get(key)
    if isinstance(value, list | dict):
        raise DataError(f'{location}: "{key}" must be a string')
    # pandas writes a missing value as NaN.
    text = "" if value is None or value != value else str(value)
    if invalid := INVALID_CHARACTERS.search(text):
        raise DataError(f'{location}: "{key}" holds {invalid[0]!a}, not a character; remove it')
    return text
