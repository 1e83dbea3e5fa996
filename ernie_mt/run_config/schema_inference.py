"""Infers from labelled files the options that a task's entry omits: columns, labels and scale."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ernie_mt.checkpoint.model_directory import ModelInfo
from ernie_mt.config.fields import resolve_path, wrap_in_list
from ernie_mt.corpus.builder.label_lists import ListFormat, infer_list_format
from ernie_mt.corpus.builder.labelled import (
    NO_LABEL_MARKER,
    WORD_SEPARATOR,
    ReadOptions,
    Row,
    TableFormat,
    parse_number,
    parse_relevance,
    parse_score,
    read_rows,
)
from ernie_mt.corpus.builder.questions import list_offset_columns
from ernie_mt.corpus.builder.records import MAX_LABEL
from ernie_mt.corpus.tables.base import Table
from ernie_mt.corpus.tables.columns import (
    PASSAGE_NAMES,
    SCORE_NAMES,
    has_answer_spans,
    report_unused_columns,
    select_columns,
)
from ernie_mt.corpus.tables.headers import open_columns
from ernie_mt.run_config import label_checks
from ernie_mt.run_config.answer_options import infer_answer_options
from ernie_mt.run_config.retrieval_options import infer_retrieval_options
from ernie_mt.tasks import TaskSpec
from ernie_mt.tasks.base import TASK_REGISTRY
from ernie_mt.tasks.labelled import LabelledTask
from ernie_mt.tasks.metrics import is_span_tag
from ernie_mt.tasks.reranking import MIN_RELEVANCE
from ernie_mt.utils.errors import DataError

logger = logging.getLogger(__name__)

_MAX_LISTED_LABELS = 12
_SAMPLED_ROWS = 1000
_COLUMN_KEYS = ("text_column", "label_column")


def infer_task_name(path: Path, encoding: str, options: dict[str, Any]) -> str:
    """Return the task that the columns and labels of `path` imply, given the user's `options`.

    Raises a DataError that names the deciding flag if they fit several tasks, or none.
    """
    table = _open_table(path, encoding, options)
    if table.holds_words:
        return "tagging"
    if has_answer_spans(table) and not any(map(options.get, _COLUMN_KEYS)):
        return "question_answering"
    table_format = _infer_format(table, options, None)
    if not table_format.label:
        _require_passages(path, table_format, encoding)
        return "retrieval"
    _, [first_cell] = next(table.read_rows([table_format.label]), (0, [""]))
    if isinstance(first_cell, list):
        return "multi_label"
    sample = list(islice(_read_usable_rows(path, table_format, encoding), _SAMPLED_ROWS))
    if _are_tagged(sample):
        return "tagging"
    counts = Counter(row.labels[0] for row in _read_usable_rows(path, table_format, encoding))
    if table_format.options.label_names:
        return "classification"
    # With a decimal comma they are scores too, and will be rejected as such.
    numbers = {label: parse_number(label.replace(",", ".")) for label in counts}
    numeric_count = sum(counts[label] for label, number in numbers.items() if number is not None)
    has_fractions = any(number and not number.is_integer() for number in numbers.values())
    has_score_name = table_format.label.lower() in SCORE_NAMES
    # The majority decides, so that a stray "n/a" among scores is reported rather than made a class.
    if numeric_count > counts.total() / 2 and (has_fractions or has_score_name):
        return "regression"
    if label_checks.are_answer_spans(counts, sample):
        raise DataError(
            f"{path}: {table_format.label} holds spans of the text; pass --task question_answering "
            "or, if they are classes, --task classification"
        )
    if evidence := label_checks.describe_non_classes(counts):
        raise DataError(
            f"{path}: {table_format.label} {evidence}; if it is the label, pass --task "
            "classification or regression; otherwise name another --label_column, or pass --task "
            "retrieval"
        )
    if label := label_checks.find_multi_label(counts):
        raise DataError(
            f"{path}: {label[:40]!r} in {table_format.label} looks like a list of labels; "
            "pass --task multi_label or, if each value is one class, --task classification"
        )
    return "classification"


def infer_task_options(
    spec: TaskSpec, encoding: str, model: ModelInfo | None, is_resumed: bool
) -> TaskSpec:
    """Return `spec` with the options that it omits; unchanged unless it reads a labelled table.

    Args:
        model: The model that supplies the weights, if any.
        is_resumed: Whether the options stored in `model` are used instead of being inferred again.
    """
    passages = spec.options.get("passages")
    if spec.registered_name == "retrieval" and isinstance(passages, str | Path):
        options = spec.options | {"passages": str(resolve_path(passages))}
        spec = spec.model_copy(update={"options": options})
    task = TASK_REGISTRY[spec.registered_name] if spec.table else None
    if not (spec.table and task and issubclass(task, LabelledTask)):
        return spec
    entry = model and is_resumed and model.get_entry(spec.task_name)
    if entry and "table" in entry:  # An imported head has none.
        options = _merge_stored_options(
            spec.table, encoding, entry.get("options", {}), spec.options
        )
        return spec.model_copy(update={"options": options})
    table = _open_table(spec.table, encoding, spec.options)
    table_format = _infer_format(table, spec.options, task.kind)
    if task.kind in ("span", "relevance") and len(table_format.texts) != 2:
        raise DataError(
            f"{spec.table}: cannot infer the columns of the question or query, and of the passage; "
            "give --text_column twice, in that order"
        )
    inferred: dict[str, Any]
    if task.kind == "pair":
        inferred = infer_retrieval_options(table, table_format, spec.options, model)
        summary = "as query and passage"
    elif task.kind == "span":
        inferred = infer_answer_options(spec.table, table_format, encoding)
        summary = f"as question and passage, answers from {table_format.label}"
    elif task.kind == "relevance":
        _require_rankable_query(spec.table, table_format, encoding)
        inferred, summary = {}, f"as query and passage, relevance from {table_format.label}"
    elif task.kind == "score":
        inferred = _infer_scale(spec.table, table_format, encoding)
        summary = f"scores from {table_format.label}"
    else:
        inferred = {}
        if task.kind == "classes":
            list_format = _infer_list_format(table, table_format, spec.options)
            table_format = table_format._replace(list_format=list_format)
            inferred = list_format._asdict()
        user_labels = spec.options.get("labels") or table_format.options.label_names or ()
        inferred |= _infer_labels(table, spec.valid_table, table_format, [*map(str, user_labels)])
        summary = _summarize_labels(inferred["labels"], table_format)
    text_columns, label = table_format.texts, table_format.label
    texts = " and ".join(text_columns)
    logger.info(f"{spec.task_name} reads {spec.table}: text from column {texts}, {summary}")
    offset_columns = list_offset_columns(table) if task.kind == "span" else []
    negative_columns = inferred.get("negative_column") or []
    report_unused_columns(table, [*text_columns, label, *offset_columns, *negative_columns])
    columns = {"text_column": text_columns} | ({"label_column": label} if label else {})
    options = inferred if task.kind == "pair" else inferred | spec.options
    return spec.model_copy(update={"options": options | columns})


def _merge_stored_options(
    path: Path, encoding: str, stored: dict[str, Any], requested: dict[str, Any]
) -> dict[str, Any]:
    """A requested column that is the stored one, by number or in another case, is no change."""
    options = stored | requested
    for key in (*_COLUMN_KEYS, "negative_column"):
        if key in stored and options[key] != stored[key]:
            table = _open_table(path, encoding, options)
            columns = list(map(table.resolve_column, _get_column_names(options, key)))
            if columns == _get_column_names(stored, key):
                options[key] = stored[key]
    return options


def _get_column_names(options: dict[str, Any], key: str) -> list[str]:
    return [] if options.get(key) in (None, "") else list(map(str, wrap_in_list(options[key])))


def _open_table(path: Path, encoding: str, options: dict[str, Any]) -> Table:
    names = [name for key in _COLUMN_KEYS for name in _get_column_names(options, key)]
    return open_columns(path, encoding, names, options.get("header"), options.get("quoting"))


def _infer_format(table: Table, options: dict[str, Any], kind: Any) -> TableFormat:
    label = next(iter(_get_column_names(options, "label_column")), None)
    texts, label = select_columns(table, _get_column_names(options, "text_column"), label, kind)
    return TableFormat(texts, label, kind or "class", options=ReadOptions.from_options(options))


def _read_usable_rows(path: Path, table_format: TableFormat, encoding: str) -> Iterator[Row]:
    return (row for row in read_rows(path, table_format, encoding) if row.is_usable(table_format))


def _are_tagged(rows: Sequence[Row]) -> bool:
    """Whether each label cell holds one tag for each word of its text."""
    if any(WORD_SEPARATOR in row.labels[0] for row in rows):
        return True
    lengths = {(len(row.texts[0].split()), len(row.labels[0].split())) for row in rows}
    return (
        len(lengths) > 1
        and all(word_count == tag_count for word_count, tag_count in lengths)
        and len(tags := " ".join(row.labels[0] for row in rows).split()) > 2 * len(set(tags))
    )


def _require_passages(path: Path, table_format: TableFormat, encoding: str) -> None:
    column = table_format.texts[1]
    if column.lower() in PASSAGE_NAMES:
        return
    counts = Counter(row.texts[1] for row in _read_usable_rows(path, table_format, encoding))
    if label_checks.are_class_like(counts):
        raise DataError(
            f"{path}: {column} has only {len(counts):,} different values in {counts.total():,} "
            "rows, so it could hold classes or passages; pass --task classification or --task "
            "retrieval"
        )


def _require_rankable_query(path: Path, table_format: TableFormat, encoding: str) -> None:
    seen: set[tuple[str, bool]] = set()
    for row in _read_usable_rows(path, table_format, encoding):
        is_relevant = parse_relevance(row.labels[0], row.location) >= MIN_RELEVANCE
        if (row.texts[0], not is_relevant) in seen:
            return
        seen.add((row.texts[0], is_relevant))
    raise DataError(
        f"{path}: no query in {table_format.texts[0]} has both a relevant and an irrelevant "
        "passage; give the query to the first --text_column, or pass --task classification"
    )


def _infer_scale(path: Path, table_format: TableFormat, encoding: str) -> dict[str, Any]:
    rows = _read_usable_rows(path, table_format, encoding)
    scores = np.fromiter((parse_score(row.labels[0], row.location) for row in rows), float)
    if len(scores) < 2 or not np.ptp(scores):
        raise DataError(f"{path} needs rows with different scores in {table_format.label}")
    is_undecided = table_format.options.skip_unlabelled is None
    if is_undecided and set(scores[scores < 0]) == {-1} and scores.max() > 1:
        raise DataError(
            f"{path}: -1, the only negative value in {table_format.label}, could be a score, or "
            "mark a row without one; pass --skip_unlabelled false or --skip_unlabelled true"
        )
    return {"mean": float(scores.mean()), "deviation": float(scores.std())}


def _infer_list_format(
    table: Table, table_format: TableFormat, options: dict[str, Any]
) -> ListFormat:
    column = table.resolve_column(table_format.label or "")
    rows = table.read_rows([column])
    cells = ((table.format_location(number), cell) for number, [cell] in rows if cell != column)
    return infer_list_format(cells, options.get("label_separator"))


def _infer_labels(
    table: Table, valid_path: Path | None, table_format: TableFormat, user_labels: list[str]
) -> dict[str, Any]:
    locations: dict[str, str] = {}
    is_character: Counter[bool] = Counter()
    for row in _read_usable_rows(table.path, table_format, table.encoding):
        for label in row.labels:
            locations.setdefault(label, row.location)
        is_character.update(len(text) == 1 for text in row.texts)
    labels = user_labels or _collect_labels(table, valid_path, table_format, locations)
    by_character = is_character[True] > 0.9 * is_character.total()
    is_tagging = table_format.kind == "tags"
    return {"labels": labels} | ({"by_character": by_character} if is_tagging else {})


def _collect_labels(
    table: Table, valid_path: Path | None, table_format: TableFormat, locations: dict[str, str]
) -> list[str]:
    """Return the sorted labels of both files. `locations` has those of the training file."""
    detects_markers = table_format.kind == "class" and table_format.options.skip_unlabelled is None
    if detects_markers:
        has_metadata = bool(table.get_label_names(table_format.label or ""))
        markers = label_checks.find_no_label_markers(locations, has_metadata)
        locations = {label: locations[label] for label in locations if label not in markers}
    if not 1 < len(locations) < MAX_LABEL:
        raise DataError(
            f"{table.path} has {len(locations):,} different label(s) in column "
            f"{table_format.label}; it needs from 2 to {MAX_LABEL - 1:,}"
        )
    valid_locations: dict[str, str] = {}
    for row in _read_usable_rows(valid_path, table_format, table.encoding) if valid_path else ():
        for label in row.labels:
            if label in locations or not (detects_markers and NO_LABEL_MARKER.fullmatch(label)):
                valid_locations.setdefault(label, row.location)
    label_checks.require_one_spelling(locations)
    unseen = _check_unseen_labels(table.path, locations, valid_locations)
    if table_format.kind == "tags":
        label_checks.require_named_tags(valid_locations | locations)
    elif table_format.kind == "class" and (multi_label := label_checks.find_multi_label(locations)):
        logger.warning(
            f"Each value of {table_format.label} is one class, even {multi_label[:40]!r}"
        )
    if unseen:
        logger.warning(
            f"{len(unseen)} label(s) of {valid_path}, such as {unseen[0]}, have no training example"
        )
    return sorted(
        [*locations, *unseen],
        key=lambda label: (parse_number(label) is None, parse_number(label), label),
    )


def _check_unseen_labels(
    train_path: Path, locations: dict[str, str], valid_locations: dict[str, str]
) -> list[str]:
    """Return the validation labels that training lacks. Raise if only their spelling is new."""

    def get_key(label: str) -> str | float:
        return label_checks.normalize_label(label) if (key := parse_number(label)) is None else key

    spellings = {get_key(label): label for label in locations}
    unseen = sorted(valid_locations.keys() - locations.keys())
    for label in unseen:
        if get_key(label) in spellings or len(unseen) == len(valid_locations):
            raise DataError(
                f"{valid_locations[label]}: the label {label[:40]!r} is not in {train_path}, which "
                f"has {spellings.get(get_key(label), min(locations))[:40]!r}; use one spelling"
            )
    return unseen


def _summarize_labels(labels: list[str], table_format: TableFormat) -> str:
    listed = ", ".join(labels[:_MAX_LISTED_LABELS]) + ", ..." * (len(labels) > _MAX_LISTED_LABELS)
    summary = f"{len(labels):,} labels from {table_format.label}: {listed}"
    if separator := table_format.list_format.label_separator:
        return f"{summary}; a row's are separated by {separator!r}, and an empty cell has none"
    if table_format.kind != "tags":
        return summary
    meaning = "over whole entities" if all(map(is_span_tag, labels)) else "the mean over tags"
    return f"{summary}; f1 is {meaning}"
