"""Infers from a table of questions how question answering decodes its answers."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ernie_mt.corpus.builder.labelled import TableFormat
from ernie_mt.corpus.builder.questions import read_question_rows
from ernie_mt.tasks.answer_metrics import is_chinese, split_answer
from ernie_mt.tasks.question_answering import DEFAULT_ANSWER_TOKENS
from ernie_mt.utils.errors import DataError

logger = logging.getLogger(__name__)

_TOKENS_PER_WORD = 2


def infer_answer_options(path: Path, table_format: TableFormat, encoding: str) -> dict[str, Any]:
    """Return `unanswerable` and `max_answer_tokens` for the training table at `path`."""
    lengths, unanswerable_count = [], 0
    for row in read_question_rows(path, table_format, encoding):
        if row.is_usable(table_format) and row.labels:
            lengths.append(len(split_answer(row.labels[0], is_chinese(row.texts[1]))))
        elif row.is_usable(table_format):
            unanswerable_count += 1
    if not lengths:
        raise DataError(f"{path} has no question with an answer in {table_format.label}")
    if unanswerable_count:
        logger.info(
            f"{unanswerable_count:,} of the {unanswerable_count + len(lengths):,} questions in "
            f"{path} have no answer, and count as unanswerable"
        )
    limit = max(int(_TOKENS_PER_WORD * np.quantile(lengths, 0.99)), DEFAULT_ANSWER_TOKENS)
    return {"unanswerable": unanswerable_count > 0, "max_answer_tokens": limit}
