"""Converts the records of JSON Lines, Parquet, CSV and TSV files into documents."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ernie_mt.corpus.store.schema import TITLE
from ernie_mt.corpus.tables.json_lines import get_text_field
from ernie_mt.corpus.text.wiki import clean_article, is_wikiextractor_record
from ernie_mt.tokenization.document import Document
from ernie_mt.tokenization.spans import HAN, UNSEGMENTED, CharacterSpan
from ernie_mt.utils.errors import DataError, suggest_closest

LocatedRecord = tuple[str, dict[str, Any]]  # The file and line, and the record.

_TEXT_NAMES = re.compile("(raw_|full_)?(text|contents?|body)|正文|文本", re.IGNORECASE)
_NOT_TEXT_NAMES = re.compile(r"title|url|source|date|timestamp|lang\w*|(\w*_)?id", re.IGNORECASE)
_TEXT_LIST_NAMES = re.compile("sentences|paragraphs", re.IGNORECASE)
_UNSPACED_CLAUSE = re.compile(f"[{HAN}{UNSEGMENTED}]{{5}}|[{HAN}{UNSEGMENTED}][。！？]")
_MIN_WORD_LIST_LENGTH = 4


def find_text_field(head: Sequence[LocatedRecord], requested: str | None) -> str:
    """Return `requested` or "text" if a record in `head` has it, else the only candidate."""
    if any((requested or "text") in record for _, record in head):
        return requested or "text"
    # Each field's first value that is not null.
    values: dict[str, Any] = {}
    for _, record in head:
        values |= {name: value for name, value in record.items() if _is_null(values.get(name))}
    location, names = head[0][0], [name[:40] for name in values]
    if requested:
        raise DataError(f"{location}: no field {requested}; {suggest_closest(requested, names)}")
    strings = [name for name in names if isinstance(values.get(name), str) and name.isidentifier()]
    lists = [name for name in names if isinstance(values.get(name), list)]
    nulls = [name for name in names if _is_null(values.get(name))]
    candidates = (
        list(filter(_TEXT_NAMES.fullmatch, strings))
        or list(filter(_TEXT_NAMES.fullmatch, lists + nulls))
        or list(filter(_TEXT_LIST_NAMES.fullmatch, lists))
        or [name for name in strings if not _NOT_TEXT_NAMES.fullmatch(name)]
    )
    if len(candidates) != 1:
        raise DataError(
            f'{location}: no field is named "text"; name the one that holds it with --text_field '
            f"({', '.join(names[:12])}), or save plain text as .txt"
        )
    return candidates[0]


def reject_word_lists(head: Sequence[LocatedRecord], text_field: str) -> None:
    """Raise DataError if the lists in `text_field` hold words, which would become sentences."""
    lists = [record[text_field] for _, record in head if isinstance(record.get(text_field), list)]
    items = [item for items in lists for item in items[:100] if isinstance(item, str) and item]
    word_count = sum(
        " " not in item and not _UNSPACED_CLAUSE.search(item) and not item[1:].endswith(".")
        for item in items
    )
    if len(items) >= _MIN_WORD_LIST_LENGTH and word_count > 0.8 * len(items):
        raise DataError(
            f'{head[0][0]}: "{text_field}" is a list of words, not of sentences or paragraphs; '
            "join them into a string, or name another field with --text_field"
        )


def list_unused_fields(names: Iterable[str], text_field: str, keep: Sequence[str]) -> list[str]:
    """Return the `names` that are not the text, the title, the spans or a field in `keep`."""
    used = {text_field, *keep}
    return [name for name in names if name not in used and name.lower() not in (TITLE, "spans")]


def convert_records(
    records: Iterable[LocatedRecord], text_field: str, keep: Sequence[str], is_requested: bool
) -> Iterator[Document]:
    """Yield a document for each record; a null or missing text gives an empty one.

    Args:
        keep: The fields to store in the document.
        is_requested: Whether the user named `text_field`, so that no other field can be meant.
    """
    for location, record in records:
        if text_field not in record and not is_requested:
            _reject_other_text_field(record, text_field, location)
        fields = {name: record[name] for name in keep if name in record}
        for name, value in fields.items():
            if isinstance(value, str):
                get_text_field(record, name, location)  # Rejects invalid characters.
        text = get_text(record, text_field, location)
        any_case = {name.lower(): value for name, value in record.items()} | record
        title, spans = get_text_field(any_case, TITLE, location), any_case.get("spans")
        if text_field == "text" and is_wikiextractor_record(record):
            yield clean_article(title, text.split("\n")).build_document()._replace(fields=fields)
        elif _is_null(spans) or not text:
            yield Document(text, title, fields)
        elif spans and isinstance(record[text_field], list):
            raise DataError(f'{location}: "spans" needs "{text_field}" to be a string, not a list')
        else:
            yield Document(text, title, fields, _parse_spans(spans, text, location))


def get_text(record: dict[str, Any], text_field: str, location: str) -> str:
    """Return `record`'s text. A list's items are joined by blank lines, which end sentences."""
    value = record.get(text_field)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) or _is_null(item) for item in items):
        raise DataError(f'{location}: "{text_field}" must be a string, a list of strings, or null')
    texts = (get_text_field({text_field: item}, text_field, location) for item in items)
    return "\n\n".join(filter(None, texts))


def _is_null(value: Any) -> bool:
    return value is None or value != value  # pandas writes a missing value as NaN.


def _reject_other_text_field(record: dict[str, Any], text_field: str, location: str) -> None:
    for name, value in record.items():
        if _TEXT_NAMES.fullmatch(name) and isinstance(value, str) and value:
            raise DataError(
                f'{location}: the record has "{name}" instead of "{text_field}"; rename the field, '
                f"or pass --text_field {text_field} to skip such records"
            )


def _parse_spans(value: Any, text: str, location: str) -> list[CharacterSpan]:
    spans = []
    for span in value if isinstance(value, list) else [None]:
        bounds = [span.get("start"), span.get("end")] if isinstance(span, dict) else span
        match bounds:
            case [int() | float() as start, int() | float() as stop, *_] if (
                0 <= start < stop <= len(text)
            ):
                spans.append((int(start), int(stop)))
            case _:
                raise DataError(
                    f'{location}: "spans" must be a list of [start, end] within the {len(text)} '
                    f'characters of "text", but has {json.dumps(span or value)[:60]}'
                )
    return spans
