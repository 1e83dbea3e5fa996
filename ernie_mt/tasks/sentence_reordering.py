"""Sentence reordering and sentence order: predict the permutation of a passage's segments."""

import random
from functools import cache
from itertools import permutations
from math import factorial

from ernie_mt.corpus.documents import Documents, Span
from ernie_mt.tasks.base import Example, Passage, Task, register
from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.utils.errors import ConfigError


def _count_labels(max_segments: int) -> int:
    return sum(factorial(count) for count in range(1, max_segments + 1))


_MAX_SEGMENTS_BY_NUM_LABELS = {_count_labels(count): count for count in range(2, 6)}


@register("sentence_reordering")
class SentenceReordering(Task):
    """Splits consecutive sentences into 1 to `max_segments` segments, and permutes them.

    The labels enumerate the permutations of one segment, then of two, and so on, each in
    lexicographic order.
    """

    needs = "a document with two sentences that fit in max_seq_len together"

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self.num_labels = num_labels = spec.num_labels or 33
        if num_labels not in _MAX_SEGMENTS_BY_NUM_LABELS:
            raise ConfigError(f"num_labels is {num_labels}; use 3, 9, 33 or 153 (2 to 5 segments)")
        self.max_segments = _MAX_SEGMENTS_BY_NUM_LABELS[num_labels]
        counts = range(1, self.max_segments + 1)
        orders = (order for count in counts for order in list_permutations(count))
        self.label_names = ["-".join(str(index + 1) for index in order) for order in orders]

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example | None:
        sentences = grow_sentence_range(passage, documents, self.room(max_seq_len), rng)
        if len(sentences) < 2:
            return None
        segment_count = rng.randint(1, min(self.max_segments, len(sentences)))
        segments, permutation_index = permute_segments(sentences, segment_count, documents, rng)
        return Example(segments, _count_labels(segment_count - 1) + permutation_index)


def grow_sentence_range(
    passage: Passage, documents: Documents, max_tokens: int, rng: random.Random
) -> range:
    """Return a sentence range of up to `max_tokens`, grown around a random sentence of `passage`.

    The passage itself would leak the order: it tends to start with a long sentence, which did not
    fit in the previous passage.
    """
    if not passage.sentences:
        return passage.sentences
    bounds = documents.sentences_of(passage.document)
    start = rng.choice(passage.sentences)
    run = range(start, start + 1)
    while run != bounds:
        grows_left = run.stop == bounds.stop or (run.start > bounds.start and rng.random() < 0.5)
        grown = range(run.start - 1, run.stop) if grows_left else range(run.start, run.stop + 1)
        if documents.offset(grown.stop) - documents.offset(grown.start) > max_tokens:
            break
        run = grown
    return run


def permute_segments(
    sentences: range, count: int, documents: Documents, rng: random.Random
) -> tuple[list[Span], int]:
    """Split `sentences` into `count` segments at random boundaries, and permute them.

    Returns:
        The permuted token spans, and the permutation's index in `list_permutations(count)`.
    """
    boundaries = [sentences.start, *sorted(rng.sample(sentences[1:], count - 1)), sentences.stop]
    offsets = [documents.offset(sentence) for sentence in boundaries]
    index = rng.randrange(factorial(count))
    return [(offsets[i], offsets[i + 1]) for i in list_permutations(count)[index]], index


@cache
def list_permutations(count: int) -> list[tuple[int, ...]]:
    """Return the permutations of `range(count)` in lexicographic order."""
    return list(permutations(range(count)))


@register("sentence_order")
class SentenceOrder(Task):
    """Two consecutive segments are in order (0), or swapped (1)."""

    num_labels = 2
    label_names = ("in order", "swapped")
    max_segments = 2
    needs = "a document with two sentences that fit in max_seq_len together"

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example | None:
        sentences = grow_sentence_range(passage, documents, self.room(max_seq_len), rng)
        if len(sentences) < 2:
            return None
        return Example(*permute_segments(sentences, 2, documents, rng))
