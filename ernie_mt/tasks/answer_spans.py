"""Splits a passage into overlapping windows, and finds the best answer over all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ernie_mt.tasks.metrics import compute_softmax
from ernie_mt.tokenization.offsets import NormalizedText

MAX_OVERLAP = 128


class WindowedPassage(NamedTuple):
    """A passage, its tokens' character spans, and the tokens of each window."""

    passage: NormalizedText
    offsets: Sequence[tuple[int, int]]
    windows: Sequence[range]


class Answer(NamedTuple):
    """A substring of the passage, empty for no answer, and its probability within its window."""

    text: str
    probability: float


def split_windows(question_length: int, passage_length: int, max_seq_len: int) -> list[range]:
    """Return ranges of passage tokens that fit beside the question, or beside its first tokens.

    A window has at least half of the text tokens, so truncation shortens only the question.
    """
    max_text_tokens = max_seq_len - 3
    size = max_text_tokens - min(question_length, max_text_tokens // 2)
    overlap = min(size // 2, MAX_OVERLAP)
    starts = range(0, max(passage_length - overlap, 1), size - overlap)
    return [range(start, min(start + size, passage_length)) for start in starts]


def find_best_answer(
    logits: np.ndarray, item: WindowedPassage, max_tokens: int, allows_no_answer: bool
) -> Answer:
    """Return the span of up to `max_tokens` with the highest sum of its start and end logits.

    Args:
        logits: [rows, 2] the start and end logits of each window's [CLS] and passage tokens.
        allows_no_answer: Whether the answer is empty if [CLS] scores higher in every window.
    """
    spans, nulls = [], []
    stops = np.cumsum([1 + len(window) for window in item.windows])
    for window, rows in zip(item.windows, np.split(logits, stops[:-1]), strict=True):
        start_probabilities, end_probabilities = compute_softmax(rows.T)
        nulls.append((rows[0].sum(), start_probabilities[0] * end_probabilities[0]))
        width = min(max_tokens, len(window))
        end_logits = np.pad(rows[1:, 1], (0, width - 1), constant_values=-np.inf)
        scores = rows[1:, :1] + sliding_window_view(end_logits, width)  # [start, length - 1]
        first, distance = divmod(int(scores.argmax()), width)
        last = first + distance
        probability = start_probabilities[1 + first] * end_probabilities[1 + last]
        spans.append((scores.max(), probability, window[first], window[last]))
    (score, probability, first, last), (null_score, null_probability) = max(spans), min(nulls)
    if allows_no_answer and null_score > score:
        return Answer("", float(null_probability))
    text = item.passage.slice_raw(item.offsets[first][0], item.offsets[last][1])
    return Answer(text.strip(), float(probability))
