"""Checks that the values of a label column are classes or tags, each with one spelling."""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ernie_mt.corpus.builder.label_lists import SERIALIZED_LIST
from ernie_mt.corpus.builder.labelled import NO_LABEL_MARKER, Row, parse_number
from ernie_mt.tasks.metrics import is_span_tag
from ernie_mt.utils.errors import DataError

_FEW_CLASSES = 20
_MAX_CLASS_WORDS, _MAX_CLASS_CHARACTERS = 8, 60
_LABEL_SEPARATOR = re.compile(r"\s*[,;|/+#，、；]+\s*|\s+")
_LIST_SEPARATOR = re.compile(r"\s*[,;|，、；]\s*")


def find_no_label_markers(locations: Mapping[str, str], has_class_metadata: bool) -> set[str]:
    """Return the labels that mark unlabelled rows, or raise a DataError if one could be a class.

    `locations` maps each label to its first location. With `has_class_metadata`, Hugging Face
    `datasets` wrote the column, so -1 is a marker.
    """
    candidates = set(filter(NO_LABEL_MARKER.fullmatch, locations))
    others = locations.keys() - candidates
    markers = set()
    for label in sorted(candidates):
        is_marker = has_class_metadata or _is_marker(label, others)
        if is_marker is None:
            raise DataError(
                f"{locations[label]}: the label {label!r} could be a class, or mark a row without "
                "a label; pass --skip_unlabelled false or --skip_unlabelled true"
            )
        if is_marker:
            markers.add(label)
    return markers


def _is_marker(label: str, others: Collection[str]) -> bool | None:
    """Return None if both readings are plausible beside the `others` labels."""
    numbers = {number for number in map(parse_number, others) if number is not None}
    are_numbers = all(parse_number(other) is not None for other in others)
    if label in ("-", "--", "-1", "-1.0") and any(other.startswith("+") for other in others):
        return False
    if parse_number(label) == -1 and numbers:
        if numbers == {1} or min(numbers) < -1:
            return False
        return True if {0, 1, 2} <= numbers else None
    if len(others) < 2:
        return None if others else True
    return True if are_numbers or label == "-" or parse_number(label) == -1 else None


def normalize_label(label: str) -> str:
    """Return a key that the spellings of one label share. Leading zeros are significant."""
    if match := re.fullmatch(r"\+?(-?\d+)(\.0+)?", label):
        return match[1]
    return " ".join(label.casefold().split())


def require_one_spelling(locations: Mapping[str, str]) -> None:
    """Raise a DataError if two labels, the keys of `locations`, differ only in spelling."""
    spellings: dict[str, str] = {}
    for label, location in locations.items():
        if (first := spellings.setdefault(normalize_label(label), label)) != label:
            raise DataError(
                f"{location}: the label {label[:40]!r} is another spelling of {first[:40]!r} "
                f"({locations[first]}); use one spelling, or if they differ in meaning, list all "
                "labels with --label_names"
            )


def require_named_tags(locations: Mapping[str, str]) -> None:
    """Raise a DataError if the tags may mark entities, but `f1` could not count them."""
    if all(parse_number(tag) is not None for tag in locations):
        raise DataError(
            f"{next(iter(locations.values()))}: the tags are integers, so entities cannot be "
            "scored; give their names in order, such as --label_names O,B-PER,I-PER"
        )
    others = [tag for tag in locations if not is_span_tag(tag)]
    if others and any(tag.startswith("B-") for tag in locations):
        raise DataError(
            f"{locations[others[0]]}: the tag {others[0][:40]!r} is not in the BIO scheme of the "
            "others, so entities cannot be scored; correct it, or list all tags with --label_names "
            "to score the mean over tags"
        )


def find_multi_label(labels: Collection[str]) -> str | None:
    """Return a label that looks like several labels, if there is one."""
    list_items = Counter(item for label in labels for item in set(_LIST_SEPARATOR.split(label)))
    for label in labels:
        parts, items = _LABEL_SEPARATOR.split(label), _LIST_SEPARATOR.split(label)
        if (
            SERIALIZED_LIST.fullmatch(label)
            or (len(set(parts)) > 1 and all(part in labels for part in parts))
            or (len(items) > 1 and any(list_items[item] > 1 for item in items))
            or re.fullmatch(r"\d+([ ,;|]+\d+)+", label)
        ):
            return label
    return None


def are_answer_spans(counts: Counter[str], sample: Sequence[Row]) -> bool:
    """Whether the labels in `counts` are parts of the texts, as the first rows in `sample` show."""
    span_count = sum(row.labels[0] in max(row.texts, key=len) for row in sample if row.texts[1:])
    return len(counts) > 3 and span_count > 0.9 * len(sample) and not _are_numbers(counts)


def describe_non_classes(counts: Counter[str]) -> str | None:
    """Return why the labels, with their row `counts`, do not look like classes, or else None."""
    class_count, row_count = len(counts), counts.total()
    if class_count > max(row_count / 2, _FEW_CLASSES) or class_count > max(0.8 * row_count, 4):
        return f"has {class_count:,} different values in {row_count:,} rows"
    if counts and (
        statistics.median(len(label.split()) for label in counts) > _MAX_CLASS_WORDS
        or statistics.median(map(len, counts)) > _MAX_CLASS_CHARACTERS
    ):
        return "holds long texts"
    if class_count > _FEW_CLASSES and _are_numbers(counts):
        numbers = list(map(float, counts))
        if min(numbers) not in (-1, 0, 1) or max(numbers) > 2 * class_count:
            return f"holds {class_count:,} numbers from {min(numbers):g} to {max(numbers):g}"
    return None


def are_class_like(counts: Counter[str]) -> bool:
    """Whether the texts in `counts`, the second of each pair, repeat as classes do."""
    class_count, row_count = len(counts), counts.total()
    if counts and all(len(text.split()) <= 3 and len(text) <= 30 for text in counts):
        return class_count <= max(min(row_count / 2, _FEW_CLASSES), row_count / 10)
    return 0 < class_count <= min(row_count / 4, 10)


def _are_numbers(labels: Collection[str]) -> bool:
    return all(parse_number(label) is not None for label in labels)
