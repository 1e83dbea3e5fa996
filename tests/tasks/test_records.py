"""ERNIE's records. Each segment's two tokens encode its record index and its segment index."""

from collections import Counter
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytest
from helpers import build_batches, format_record, sample_one_epoch, write_records, write_vocab

import ernie_mt
from ernie_mt.corpus.builder import records
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.utils.errors import InputError

RECORD_COUNT = 4000
ENTRY = {"task_name": "pairs", "train_filelist": "unread", "num_labels": 2}
# Every 50th record has an empty segment.
LINES = [format_record([[10 + index], [7] * (index % 50)], index % 2) for index in range(200)]


class DecodedExample(NamedTuple):
    record_indices: tuple[int, ...]  # By segment.
    segment_indices: tuple[int, ...]
    label: int
    stored_label: int  # Of the first segment's record.

    @property
    def has_one_record(self):
        return len(set(self.record_indices)) == 1


@pytest.fixture
def prepare_records(tmp_path):
    def prepare_corpus(lines, whole_word_prob=1.1, **settings):
        vocab = write_vocab(tmp_path / "vocab.txt", (f"w{i}" for i in range(RECORD_COUNT + 20)))
        file_list = write_records(tmp_path, "train", lines, whole_word_prob)
        ernie_mt.prepare(
            file_list, vocab, tmp_path / "corpus", filelist=True, overwrite=True, **settings
        )
        return Corpus(tmp_path / "corpus")

    return prepare_corpus


@pytest.fixture
def sample_records(prepare_records):
    """Sample one epoch from records whose labels cycle through `labels`."""

    def sample_examples(labels, num_labels, count_segments=lambda label: 2, **entry):
        stored_labels = [labels[index % len(labels)] for index in range(RECORD_COUNT)]
        lines = [
            format_record([[10 + record, 5 + i] for i in range(count_segments(label))], label)
            for record, label in enumerate(stored_labels)
        ]
        corpus = prepare_records(lines)
        entry |= {"train_filelist": "unread", "num_labels": num_labels}
        examples = []
        # With a `train_filelist`, the name of a registered task has no effect.
        for spans, label, *_ in sample_one_epoch("sentence_order", Documents(corpus), **entry):
            record_indices = tuple(corpus.tokens.item(start) - 10 for start, _ in spans)
            segment_indices = tuple(corpus.tokens.item(start + 1) - 5 for start, _ in spans)
            stored_label = stored_labels[record_indices[0]]
            examples.append(DecodedExample(record_indices, segment_indices, label, stored_label))
        return examples

    return sample_examples


def assert_frequencies(outcomes, expected):
    counts = Counter(outcomes)
    actual = {outcome: count / counts.total() for outcome, count in counts.items()}
    assert actual == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("data_func", [None, "sent_distance"])
def test_record_task_without_transform_yields_stored_records(data_func, sample_records):
    examples = sample_records(range(4), 4, data_func=data_func)
    assert sorted(examples) == [((i, i), (0, 1), i % 4, i % 4) for i in range(RECORD_COUNT)]


def test_multi_sent_sorted_label_identifies_permutation(sample_records):
    orders = [order for count in (2, 3, 4) for order in permutations(range(count))]
    examples = sample_records([0, 2, 8], 32, {0: 2, 2: 3, 8: 4}.get, data_func="multi_sent_sorted")
    assert all(example.has_one_record for example in examples)
    actual = {(example.label, example.segment_indices) for example in examples}
    assert actual == set(enumerate(orders))


def test_sent_rel_16cls_swaps_and_negatives_have_documented_rates(sample_records):
    def classify_example(example):
        if not example.has_one_record:
            assert example.label == 15
            return "negative"
        if example.segment_indices == (0, 1):
            assert example.label == example.stored_label
            return "unchanged"
        assert example.segment_indices == (1, 0)
        assert (example.stored_label, example.label) in [(1, 2), (2, 1), (13, 14), (14, 13)]
        return "swapped"

    examples = sample_records([0, 1, 2, 13, 14], 16, data_func="sent_rel_16cls")
    expected = {"negative": 0.2, "swapped": 0.4 * 4 / 5, "unchanged": 0.8 - 0.4 * 4 / 5}
    assert_frequencies(map(classify_example, examples), expected)


@pytest.mark.parametrize(
    ("data_func", "negative_rates"),
    [
        ("qt_3cls", {(0, 1): 0.5}),
        ("qa_3cls", dict.fromkeys([(0, 0), (0, 1), (1, 0), (1, 1)], 0.125)),
    ],
)
def test_query_data_func_makes_half_of_examples_negative(data_func, negative_rates, sample_records):
    outcomes = []
    for example in sample_records([1, 2], 3, data_func=data_func):
        assert example.label == (example.stored_label if example.has_one_record else 0)
        outcomes.append("unchanged" if example.has_one_record else example.segment_indices)
    assert_frequencies(outcomes, negative_rates | {"unchanged": 0.5})


def test_next_sent_3cls_swaps_half_of_positive_pairs(sample_records):
    examples = sample_records([0, 1], 3, data_func="next_sent_3cls")
    outcomes = ((stored_label, order, label) for _, order, label, stored_label in examples)
    assert_frequencies(outcomes, {(0, (0, 1), 0): 0.5, (1, (0, 1), 1): 0.25, (1, (1, 0), 2): 0.25})


def test_generate_neg_sample_adds_one_negative_per_positive(sample_records):
    examples = sample_records([0, 1], 2, options={"generate_neg_sample": True})
    outcomes = Counter(
        (first == second, (first % 2, second % 2), order, label)
        for (first, second), order, label, _ in examples
    )
    # Whether both segments are from one record, their stored labels, their order, and the label.
    expected = [(True, (0, 0), (0, 1), 0), (True, (1, 1), (0, 1), 1), (False, (1, 1), (0, 1), 0)]
    assert outcomes == dict.fromkeys(expected, RECORD_COUNT // 2)


@pytest.mark.parametrize("hack_old_data", [False, True])
def test_record_feeds_without_masking_equal_record_fields(hack_old_data, prepare_records):
    line = format_record([[7, 8, 9], [11], [13, 14]], 1, [1, 0, 1], hack_old_data)
    corpus = prepare_records([line], hack_old_data=hack_old_data)
    [batch] = build_batches([ENTRY | {"lm_weight": 0}], corpus, max_seq_len=16, batch_size=16)
    names = ["src_ids", "sent_ids", "pos_ids", "task_label_0"]
    fields = line.split(";")
    assert [" ".join(map(str, batch.feeds[name])) for name in names] == [*fields[:3], fields[-1]]


@pytest.mark.parametrize(("prob", "expected_counts"), [(1.1, {0, 3}), (-1.0, {0, 1, 2, 3})])
def test_file_list_probability_selects_whole_word_masking(prob, expected_counts, prepare_records):
    corpus = prepare_records([format_record([[7, 8, 10, 9], [11]], 0)], prob)
    [batch] = build_batches([ENTRY], corpus, mask_rate=0.4)
    is_masked = np.isin(np.arange(batch.tokens), batch.feeds["mask_pos"]).reshape(-1, 8)
    assert set(is_masked[:, 1:4].sum(axis=1)) == expected_counts


def test_record_above_max_seq_len_truncates_longest_segment(prepare_records):
    corpus = prepare_records([format_record([[7, 8], range(20, 40), range(50, 58)], 0)])
    [batch] = build_batches([ENTRY | {"lm_weight": 0}], corpus, max_seq_len=16, batch_size=16)
    assert batch.feeds["src_ids"].tolist() == [1, 7, 8, 2, *range(20, 25), 2, *range(50, 55), 2]


def test_prepare_records_with_workers_matches_single_process(prepare_records, monkeypatch):
    expected = prepare_records(LINES).digest
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 1000)
    assert prepare_records(LINES, threads=2).digest == expected


def test_prepare_records_with_empty_segments_reports_count(prepare_records, capsys):
    prepare_records(LINES)
    assert "Skipped 4 of 200 records" in capsys.readouterr().err


def test_prepare_records_with_workers_locates_invalid_line(prepare_records, monkeypatch):
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line 201: 1 field"):
        prepare_records([*LINES, "1 2"], threads=2)
