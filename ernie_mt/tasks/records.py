"""The task of an entry with a `train_filelist`: ERNIE's labelled records and their transforms."""

import random
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import factorial
from typing import NamedTuple

import numpy as np

from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.schema import RecordKind
from ernie_mt.tasks.base import Example, Passage, Task, TaskOptions
from ernie_mt.tasks.packed import PackedTokens
from ernie_mt.tasks.sentence_reordering import list_permutations
from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.utils.errors import ConfigError, DataError, suggest_closest

WHOLE_RECORD = 1 << 40  # A `passage_tokens` at which no record is split.
_FIRST_LABEL_BY_SEGMENT_COUNT = {2: 0, 3: 2, 4: 8}
_UNRELATED_LABEL = 15
_MAX_ATTEMPTS = 100

RecordSampler = Callable[[], Example | None]  # Samples another record.


def load_record(index: int, documents: Documents) -> Example:
    """Return record `index` with its stored label and segment ids."""
    corpus, sentences = documents.corpus, documents.sentences_of(index)
    offsets = corpus.sentences[sentences.start : sentences.stop + 1].tolist()
    segment_ids = corpus.segment_ids[sentences.start : sentences.stop].tolist()
    return Example(list(pairwise(offsets)), corpus.labels.item(index), segment_ids)


def sample_other_record(index: int, documents: Documents, rng: random.Random) -> Example | None:
    """Return a random record whose hash differs from that of record `index`, or None."""
    sentence = documents.sentence_elsewhere(index, rng)
    return None if sentence is None else load_record(documents.document_of(sentence), documents)


def check_labels(
    task: Task,
    documents: Documents,
    get_max_label: Callable[[RecordKind], int] = lambda kind: kind.label,
) -> None:
    """Raise a DataError if a record's label is outside `range(task.num_labels)`.

    Args:
        get_max_label: Returns the highest label that the `data_func` can derive from a record.
    """
    if not task.num_labels:
        return
    for kind, location in documents.corpus.record_kinds.items():
        if (max_label := get_max_label(kind)) >= task.num_labels or kind.label < 0:
            detail = f", and data_func makes {max_label}" if max_label > kind.label else ""
            raise DataError(
                f"{location}: the label is {kind.label}{detail}, but num_labels of "
                f"{task.spec.task_name} is {task.num_labels}"
            )


def _keep_record(record: Example, sample_other: RecordSampler, rng: random.Random) -> Example:
    return record


def _permute_record(record: Example, sample_other: RecordSampler, rng: random.Random) -> Example:
    count = len(record.segments)
    permutation_index = rng.randrange(factorial(count))
    segments = [record.segments[index] for index in list_permutations(count)[permutation_index]]
    return Example(segments, _FIRST_LABEL_BY_SEGMENT_COUNT[count] + permutation_index)


def _augment_relation(record: Example, sample_other: RecordSampler, rng: random.Random) -> Example:
    draw = rng.random()
    if draw < 0.4 and record.label:
        return Example(record.segments[::-1], _invert_relation(int(record.label)))
    if draw >= 0.8 and (other := sample_other()):
        return Example([rng.choice(other.segments), rng.choice(record.segments)], _UNRELATED_LABEL)
    return record


def _invert_relation(label: int) -> int:
    """Return the label of the swapped pair: 1 and 2 are inverses, as are 3 and 4, and so on."""
    return label + 1 if label % 2 else max(label - 1, 0)


def _augment_query(record: Example, sample_other: RecordSampler, rng: random.Random) -> Example:
    if rng.random() < 0.5 and (other := sample_other()):
        query_record, title_record = rng.sample([record, other], 2)
        return Example([query_record.segments[0], title_record.segments[1]], 0)
    return record


def _augment_qa_pair(record: Example, sample_other: RecordSampler, rng: random.Random) -> Example:
    if rng.random() < 0.5 and (other := sample_other()):
        return Example([rng.choice(other.segments), rng.choice(record.segments)], 0)
    return record


def _swap_segments(record: Example, sample_other: RecordSampler, rng: random.Random) -> Example:
    should_swap = record.label == 1 and rng.random() < 0.5
    return Example(record.segments[::-1], 2) if should_swap else record


class DataFunc(NamedTuple):
    """One of ERNIE's `data_func` transforms, and the records that it accepts."""

    transform: Callable[[Example, RecordSampler, random.Random], Example]
    accepts: Callable[[RecordKind], bool] = lambda kind: kind.segment_count == 2
    needs: str = "two segments"  # Describes `accepts` in the error message.
    get_max_label: Callable[[RecordKind], int] = lambda kind: kind.label


_IDENTITY = DataFunc(_keep_record, accepts=lambda kind: True)
DATA_FUNCS = {
    "sent_distance": _IDENTITY,
    "multi_sent_sorted": DataFunc(
        _permute_record,
        lambda kind: _FIRST_LABEL_BY_SEGMENT_COUNT.get(kind.segment_count) == kind.label,
        "label 0, 2 or 8 with 2, 3 or 4 segments",
        lambda kind: kind.label + factorial(kind.segment_count) - 1,
    ),
    "sent_rel_16cls": DataFunc(
        _augment_relation,
        get_max_label=lambda kind: max(kind.label, _invert_relation(kind.label), _UNRELATED_LABEL),
    ),
    "qt_3cls": DataFunc(_augment_query),
    "qa_3cls": DataFunc(_augment_qa_pair),
    "next_sent_3cls": DataFunc(
        _swap_segments, get_max_label=lambda kind: 2 if kind.label == 1 else kind.label
    ),
}


class RecordOptions(TaskOptions):
    """`generate_neg_sample` adds a negative pair (label 0) for each label-1 record."""

    generate_neg_sample: bool = False


class RecordTask(Task):
    """Uses each record as an example, after the entry's `data_func`."""

    needs = "records"
    Options = RecordOptions

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        if spec.data_func and spec.data_func not in DATA_FUNCS:
            suggestion = suggest_closest(spec.data_func, DATA_FUNCS)
            raise ConfigError(f"data_func {spec.data_func} is unknown; {suggestion}")
        if spec.num_labels == 1:
            raise ConfigError("num_labels is 1, but records have class labels; set it to 2 or more")
        self.num_labels = spec.num_labels
        self.data_func = DATA_FUNCS[spec.data_func] if spec.data_func else _IDENTITY
        if self.options.generate_neg_sample:
            if spec.data_func or spec.num_labels != 2:
                raise ConfigError("generate_neg_sample needs num_labels 2, and no data_func")
            self.data_func = DataFunc(_keep_record)
        # For a graph that is built without data. Training uses the records' segment counts.
        self.max_segments = 4 if self.data_func.transform is _permute_record else 2

    def check(self, documents: Documents) -> None:
        for kind, location in documents.corpus.record_kinds.items():
            if not self.data_func.accepts(kind):
                raise DataError(
                    f"{location}: label {kind.label} with {kind.segment_count} segment(s), but "
                    f"{self.spec.data_func or 'generate_neg_sample'} needs {self.data_func.needs}"
                )
        check_labels(self, documents, self.data_func.get_max_label)

    def passage_tokens(self, max_seq_len: int) -> int:
        return WHOLE_RECORD

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> list[Example]:
        sample_other = partial(sample_other_record, passage.document, documents, rng)
        record = load_record(passage.document, documents)
        record = self.data_func.transform(record, sample_other, rng)
        if self.options.generate_neg_sample and record.label == 1:
            for _ in range(_MAX_ATTEMPTS):
                if not (other := sample_other()):
                    break
                if other.label == 1:
                    return [record, Example([record.segments[0], other.segments[1]], 0)]
        return [record if self.num_labels else record._replace(label=None)]

    def whole_word_probs(self, tokens: PackedTokens, documents: Documents) -> float | np.ndarray:
        """Return the file list's probability for each example's first record, as [examples]."""
        record_indices = documents.documents_at(tokens.source[tokens.position == 1])
        return documents.corpus.whole_word_probs[record_indices]
