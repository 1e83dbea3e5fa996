"""Infers from a table's header which columns hold its texts, and which its label."""

import logging
import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from ernie_mt.corpus.tables.base import Table
from ernie_mt.corpus.tables.conll import ConllTable, ConlluTable
from ernie_mt.corpus.tables.formats import RecordTable
from ernie_mt.utils.errors import DataError

logger = logging.getLogger(__name__)

# Conventional column names, each list in order of precedence.
_PAIR_NAMES = [
    *(("text_a", "text_b"), ("text1", "text2"), ("text_1", "text_2"), ("text", "text_pair")),
    *(("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("sentence_a", "sentence_b")),
    *(("question1", "question2"), ("premise", "hypothesis"), ("question", "sentence")),
    ("#1 string", "#2 string"),
]
PASSAGE_NAMES = ["passage", "positive", "context", "document"]
_RETRIEVAL_NAMES = [
    (query, passage)
    for query in ("query", "question", "anchor")
    for passage in (*PASSAGE_NAMES, "answer", "text", "title")
]
_TEXT_NAMES = [
    *("text", "sentence", "review", "content", "comment", "body", "message", "tweet"),
    *("utterance", "document", "question", "query", "text_a", "文本", "句子"),
]
_WORD_NAMES = ["tokens", "words"]
_ANSWER_NAMES = ["answers", "answer", "answer_text"]
SCORE_NAMES = ["score", "similarity", "similarity_score", "rating"]
# A column with an explicit name is the label, whatever other columns there are.
_EXPLICIT_LABELS = ["label", "labels", "gold_label", "is_duplicate", "标签"]
_LIKELY_LABELS = ["class", "category", "target", *SCORE_NAMES]
_DERIVED_SUFFIXES = ("_text", "_name", "_names")  # Of a column that repeats the label in words.
_TAG_NAMES = ["tags", "ner_tags", "labels"]
_LABEL_NAMES = {*_EXPLICIT_LABELS, *_LIKELY_LABELS, *_TAG_NAMES}
_KNOWN_NAMES = {
    *(name for pair in [*_PAIR_NAMES, *_RETRIEVAL_NAMES] for name in pair),
    *(*_TEXT_NAMES, *_WORD_NAMES, *_LABEL_NAMES, "id", "idx", "index"),
}
_ID = re.compile(r"|unnamed.*|index|idx|__index_level_\d+__|(.*[_ ]|[a-z]|gu)?id\d?", re.IGNORECASE)
_METADATA = re.compile(
    r"genre|file_?name|year|date|time(stamp)?|source\d?|split|lang(uage)?|author|user(_?name)?"
    r"|url|dataset|domain|.*_index",
    re.IGNORECASE,
)
_NEGATIVES = re.compile(
    r"(hard[_ ]?)?neg(ative)?s?([_ ]?(\d+|passages?|ctxs|contexts?|documents?|docs?|texts?))?",
    re.IGNORECASE,
)
_SAMPLED_ROWS = 1000
_MAX_SAMPLED_CLASSES = 100


class Columns(NamedTuple):
    """The names of a table's text columns and label column."""

    texts: list[str]
    label: str | None  # None for queries and their passages.


def is_known_name(name: str) -> bool:
    """Whether `name` is conventional for a text, label or id column."""
    return name.lower() in _KNOWN_NAMES


def is_label_name(name: str) -> bool:
    """Whether `name` is conventional for a column of classes, scores or tags."""
    return name.lower() in _LABEL_NAMES


def exclude_id_columns(header: Sequence[str]) -> list[str]:
    """Return the names in `header` other than those of id, index and unnamed columns."""
    return [name for name in header if not _ID.fullmatch(name)]


def find_text_columns(table: Table) -> list[str] | None:
    """Return the text columns that have conventional names, or None."""
    if isinstance(table, ConllTable):
        return [table.word_column]
    pairs = [] if table.holds_words else [*_PAIR_NAMES, *_RETRIEVAL_NAMES]
    singles = [(name,) for name in (_WORD_NAMES if table.holds_words else _TEXT_NAMES)]
    return _find_first_group(table, [*pairs, *singles])


def has_answer_spans(table: Table) -> bool:
    """Whether the header is that of questions, passages, and answers within the passages."""
    has_texts = len(find_text_columns(table) or ()) == 2
    has_spans = any(map(table.find_column, ("answers", "answer_start")))
    return has_texts and has_spans and not any(map(table.find_column, _EXPLICIT_LABELS))


def select_columns(
    table: Table, texts: Sequence[str], label: str | None, kind: str | None
) -> Columns:
    """Return the text and label columns, or raise a DataError if they are ambiguous.

    Args:
        texts: The user's text columns, by name or number; inferred if empty.
        label: The user's label column, by name or number; inferred if None.
        kind: The task's `TableFormat.kind`, or None if the task is not known yet.
    """
    label = label and table.resolve_column(label)
    is_pair_task = kind == "pair"
    selected = list(map(table.resolve_column, texts)) or find_text_columns(table) or []
    selected = [name for name in selected if texts or name != label]
    if not label and kind == "span":
        label = _require_one_label(table, _find_columns(table, _ANSWER_NAMES))
        selected = [name for name in selected if texts or name != label]
    if not label and not kind and (negatives := find_negative_columns(table, selected)):
        is_pair_task = not any(map(table.find_column, _EXPLICIT_LABELS))
        if is_pair_task and len(selected) == 1:
            raise DataError(
                f"{table.path}: {_format_names(negatives)} could hold labels or hard negatives; "
                "pass --label_column, or --text_column twice, for the query and its passage"
            )
    if not label and not is_pair_task:
        label = _select_label_column(table, selected, kind)
        if not (label or texts) and kind and selected[1:] and selected[1].lower() == "answer":
            label = selected.pop()
    others = [name for name in _find_label_candidates(table, []) if name != label]
    others = [name for name in others if not (is_pair_task and _NEGATIVES.fullmatch(name))]
    if not selected and (label or is_pair_task) and len(others) <= 2:
        selected = others
    is_retrieval = is_pair_task or (not kind and (texts or _are_retrieval_columns(table, selected)))
    if selected and label not in selected and (label or (is_retrieval and len(selected) == 2)):
        # A column without a name, such as pandas' index, can be named only by number.
        return Columns([name or str(table.header.index(name) + 1) for name in selected], label)
    unknown = "label column" if selected and not is_pair_task else "text columns"
    raise DataError(
        f"{table.path}: cannot infer the {unknown} from the header "
        f"({_format_names(table.header)}); pass the columns' names, or their numbers from 1, to "
        "--text_column and --label_column"
    )


def report_unused_columns(table: Table, used: Sequence[str | None]) -> None:
    """Log the columns of `table` that are not in `used`."""
    if unused := [name or "(unnamed)" for name in table.header if name not in used]:
        logger.info(f"Unused column(s): {_format_names(unused)}")


def find_negative_columns(table: Table, texts: Sequence[str]) -> list[str]:
    """Return the columns other than `texts` whose names are conventional for hard negatives."""
    return [name for name in table.header if _NEGATIVES.fullmatch(name) and name not in texts]


def _select_label_column(table: Table, texts: list[str], kind: str | None) -> str | None:
    others = _find_label_candidates(table, texts)
    if isinstance(table, ConlluTable):
        return "upos"
    if isinstance(table, ConllTable):
        if not table.has_word_ids:
            return others[-1] if others else None
        return _require_one_label(table, others[1:])
    explicit_names = _TAG_NAMES if table.holds_words else _EXPLICIT_LABELS
    if explicit := _find_columns(table, explicit_names, texts):
        return _require_one_label(table, explicit)
    if table.find_column("#1 string") and (quality := table.find_column("quality")):  # MRPC.
        return quality
    if not table.holds_words and (likely := _find_columns(table, _LIKELY_LABELS, texts)):
        derived = {(name + suffix).lower() for name in likely for suffix in _DERIVED_SUFFIXES}
        options = [
            name
            for name in others
            if name in likely or not (_METADATA.fullmatch(name) or name.lower() in derived)
        ]
        if len(options) > 1:
            options = [name for name in options if _can_be_label(table, name, name in likely, kind)]
        return _require_one_label(table, options or likely)
    remaining = [name for name in table.header if name not in texts]
    # Beside one text, even `topic_id` is a label; beside a query and a passage, it is not.
    if len(remaining) == len(texts) == 1 and re.search("[_ ]id$", remaining[0], re.IGNORECASE):
        return remaining[0]
    others = [name for name in others if not _NEGATIVES.fullmatch(name)]
    if not kind and _are_retrieval_columns(table, texts):  # Their metadata is not a class.
        others = [name for name in others if not _METADATA.fullmatch(name)]
    return others[0] if texts and len(others) == 1 else None


def _can_be_label(table: Table, column: str, has_label_name: bool, kind: str | None) -> bool:
    """Whether the first values of `column` suit a task of `kind`."""
    record = table.first_record if isinstance(table, RecordTable) else {}
    if isinstance(record.get(column), dict | list) or table.header.count(column) > 1:
        return has_label_name
    cells = (str(cell).strip() for _, [cell] in islice(table.read_rows([column]), _SAMPLED_ROWS))
    values = list(filter(None, cells))
    has_fractions = any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", value) for value in values)
    if kind == "class" and has_fractions:
        return False
    if kind == "score" and not any(re.fullmatch(r"-?[\d.]+", value) for value in values):
        return False
    class_count = len(set(values))
    return has_label_name or 1 < class_count <= min(max(len(values) / 2, 2), _MAX_SAMPLED_CLASSES)


def _are_retrieval_columns(table: Table, texts: list[str]) -> bool:
    return texts == _find_first_group(table, _RETRIEVAL_NAMES)


def _require_one_label(table: Table, candidates: list[str]) -> str | None:
    if len(candidates) > 1:
        raise DataError(
            f"{table.path}: each of the columns {_format_names(candidates)} could be the label; "
            "name one with --label_column"
        )
    return next(iter(candidates), None)


def _find_label_candidates(table: Table, texts: Sequence[str]) -> list[str]:
    names = exclude_id_columns(table.header)
    return [name for name in names if name not in texts and name.lower() != "title"]


def _find_columns(table: Table, names: Sequence[str], excluded: Sequence[str] = ()) -> list[str]:
    return [column for column in map(table.find_column, names) if column and column not in excluded]


def _find_first_group(table: Table, candidates: Sequence[Sequence[str]]) -> list[str] | None:
    for names in candidates:
        if len(columns := _find_columns(table, names)) == len(names):
            return columns
    return None


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(name[:30] for name in names[:20]) + ", ..." * (len(names) > 20)
