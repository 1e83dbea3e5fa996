"""Flattens SQuAD's nested layout, of articles, paragraphs and questions, into rows."""

from collections.abc import Iterator
from typing import Any

from ernie_mt.utils.errors import DataError

Record = dict[str, Any]

_NESTING_KEYS = ("data", "paragraphs", "qas")


def has_nested_questions(record: Record) -> bool:
    """Whether `record` is a data set, an article or a paragraph that holds questions."""
    return any(
        isinstance(child, dict) and ("question" in child or has_nested_questions(child))
        for key in _NESTING_KEYS
        if "question" not in record and isinstance(record.get(key), list)
        for child in record[key]
    )


def flatten_questions(record: Any, location: str) -> Iterator[Record]:
    """Yield each question of `record`, with the other keys of the objects that enclose it."""
    if not isinstance(record, dict):
        raise DataError(f"{location}: expected an object, not {ascii(record)[:40]}")
    key = next((key for key in _NESTING_KEYS if isinstance(record.get(key), list)), None)
    if key is None or "question" in record:
        yield record
        return
    inherited = {name: value for name, value in record.items() if name not in (key, "version")}
    for child in record[key]:
        yield from (inherited | question for question in flatten_questions(child, location))
