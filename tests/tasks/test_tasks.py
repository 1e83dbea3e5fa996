"""Tasks and task groups. Each sentence states its own origin, so labels can be recomputed."""

from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import shortcuts
from helpers import (
    build_batches,
    decode_span,
    find_origins,
    list_token_labels,
    make_documents,
    sample_one_epoch,
    write_jsonl,
)

import ernie_mt
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import build_uniform_mixtures
from ernie_mt.batching.probe import probe_tasks
from ernie_mt.corpus.documents import Documents, split_held_out
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import Example, Task, load_task_group, register
from ernie_mt.tasks.base import TASK_REGISTRY
from ernie_mt.tasks.group import list_builtin_groups
from ernie_mt.utils.errors import DataError, InputError


def compute_distance_label(first, second):
    """Each segment is a list of (document, sentence) origins."""
    (document, first_start), (_, first_end) = first[0], first[-1]
    if second[0][0] != document:
        return 2
    if second[0][1] == first_end + 1:
        return 0
    assert second[0][1] > first_end + 1 or second[-1][1] < first_start - 1
    return 1


def compute_permutation_label(*segments):
    sorted_segments = sorted(segments)
    origins = [origin for segment in sorted_segments for origin in segment]
    document, first_sentence = origins[0]
    assert origins == [(document, first_sentence + i) for i in range(len(origins))]
    orders = [order for count in range(1, 5) for order in permutations(range(count))]
    return orders.index(tuple(sorted_segments.index(segment) for segment in segments))


def prepare_corpus(texts, tokenizer_directory, directory):
    text_file = write_jsonl(directory / "text.jsonl", texts)
    ernie_mt.prepare(text_file, tokenizer_directory, directory / "corpus")
    return Corpus(directory / "corpus")


@pytest.fixture(scope="module")
def short_sentence_corpus(tokenizer_directory, tmp_path_factory):
    texts = make_documents(1200, sentences=(3, 14), words=(4, 9))
    return prepare_corpus(texts, tokenizer_directory, tmp_path_factory.mktemp("short"))


@pytest.fixture(scope="module")
def varied_length_corpus(tokenizer_directory, tmp_path_factory):
    texts = make_documents(1500, sentences=(1, 30), words=(1, 25))
    return prepare_corpus(texts, tokenizer_directory, tmp_path_factory.mktemp("varied"))


@pytest.mark.parametrize(
    ("name", "compute_label", "num_labels"),
    [
        ("next_sentence", lambda *pair: {0: 0, 2: 1}[compute_distance_label(*pair)], 2),
        ("sentence_distance", compute_distance_label, 3),
        ("sentence_order", lambda *pair: compute_permutation_label(*pair) - 1, 2),
        ("sentence_reordering", compute_permutation_label, 33),
    ],
)
def test_sentence_task_labels_match_text(name, compute_label, num_labels, short_sentence_corpus):
    corpus = short_sentence_corpus
    examples = sample_one_epoch(name, Documents(corpus))
    for segments, label, *_ in examples:
        assert label == compute_label(*(find_origins(corpus, span) for span in segments))
    assert {example.label for example in examples} == set(range(num_labels))


@pytest.mark.parametrize("name", ["sentence_distance", "sentence_order", "sentence_reordering"])
def test_sentence_task_lengths_do_not_leak_label(name, varied_length_corpus):
    accuracy, baseline = shortcuts.measure_leakage(name, varied_length_corpus, 96, 6000)
    assert abs(accuracy - baseline) < 0.03


def test_shortcut_classifier_with_shorter_negatives_exceeds_baseline(corpus):
    def truncate_negative(example):
        first, (start, stop) = example.segments
        return Example([first, (start, stop - 4 if example.label == 2 else stop)], example.label)

    examples = shortcuts.sample_examples("sentence_distance", Documents(corpus), 96, 4000)
    examples = list(map(truncate_negative, examples))
    accuracy, baseline = shortcuts.compute_accuracies(examples[:2000], examples[2000:])
    assert accuracy - baseline > 0.03


@pytest.fixture(scope="module")
def overlap_batch(corpus):
    entries = [{"task_name": "sentence_reordering"}, {"task_name": "token_overlap"}]
    return build_batches(entries, corpus)[0]


def test_token_overlap_labels_match_other_segments(overlap_batch, corpus):
    expected = []  # By row.
    for example in overlap_batch.examples:
        segments = [corpus.tokens[start:stop].tolist() for start, stop in example.segments]
        expected.append(None)  # [CLS]
        for segment in segments:
            other_ids = [token for other in segments if other is not segment for token in other]
            expected += [token in other_ids if other_ids else None for token in segment]
            expected.append(None)  # [SEP]
    for _, row, label in list_token_labels(overlap_batch, 1):
        assert label == expected[row]


def test_token_overlap_labels_only_unmasked_tokens(overlap_batch, corpus):
    for offset, row, _ in list_token_labels(overlap_batch, 1):
        assert overlap_batch.feeds["src_ids"][row] == corpus.tokens[offset]


def test_token_task_sample_is_15_percent_of_tokens(overlap_batch):
    sample_size = len(overlap_batch.feeds["token_pos"])
    assert sample_size == pytest.approx(0.15 * overlap_batch.tokens, abs=1)
    assert len(list_token_labels(overlap_batch, 1)) >= sample_size


def test_token_task_sample_excludes_masked_positions(overlap_batch):
    assert not set(overlap_batch.feeds["token_pos"]) & set(overlap_batch.feeds["mask_pos"])


def test_probe_tasks_token_task_without_labels_raises(corpus):
    group = load_task_group([{"task_name": "mlm"}, {"task_name": "token_overlap"}])
    mixtures = build_uniform_mixtures(Documents(corpus), group)
    with pytest.raises(DataError, match="token_overlap"):
        probe_tasks(mixtures, FeedSchema(group, [None], 300, 96, 512, 0.2))


@pytest.fixture(scope="module")
def mlm_spans(corpus):
    return [span for (span,), *_ in sample_one_epoch("mlm", Documents(corpus))]


def test_mlm_splits_only_documents_above_max_seq_len(mlm_spans, corpus):
    example_counts = Counter(find_origins(corpus, span)[0][0] for span in mlm_spans)
    for document, length in enumerate(np.diff(corpus.sentences[corpus.documents])):
        assert (example_counts[document] == 1) == (length <= 94)


def test_mlm_example_is_within_one_document(mlm_spans, corpus):
    for span in mlm_spans:
        assert len({document for document, _ in find_origins(corpus, span)}) == 1


def test_mlm_example_ends_at_sentence_boundary(mlm_spans, corpus):
    assert all(decode_span(corpus, span).endswith(".") for span in mlm_spans)


def test_mlm_with_very_long_documents_and_sentences_uses_each_token_once(build_corpus):
    [long_document] = make_documents(1, sentences=(6000, 6000))
    corpus = build_corpus([long_document, "kalomiren " * 3000, "ka", *make_documents(50)])
    use_counts = np.zeros(len(corpus.tokens), int)
    for example in sample_one_epoch("mlm", Documents(corpus), max_seq_len=32):
        assert example.length <= 32
        use_counts[slice(*example.segments[0])] += 1
    assert (use_counts == 1).all()


@pytest.mark.parametrize("is_held_out", [False, True])
def test_sentence_distance_negatives_stay_within_split(is_held_out, corpus):
    examples = sample_one_epoch("sentence_distance", split_held_out(corpus)[is_held_out])
    spans = [span for example in examples for span in example.segments]
    documents = {document for span in spans for document, _ in find_origins(corpus, span)}
    held_out = set(corpus.held_out.tolist())
    assert {document in held_out for document in documents} == {is_held_out}


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (Example([(0, 5)], 2), "label 2"),
        (Example([(0, 5)]), "label None"),
        (Example([(0, 5)], 1, [3]), "segment_ids"),
        (Example([(0, 5), (5, 9)], 1), "2 segments"),
        (Example([(-4, 5)], 1), r"\(-4, 5\)"),
    ],
)
def test_registered_task_with_invalid_example_raises(example, message, corpus, request):
    @register("invalid_task")
    class InvalidTask(Task):
        num_labels = 2

        def example(self, passage, documents, max_seq_len, rng):
            return example

    request.addfinalizer(lambda: TASK_REGISTRY.pop("invalid_task"))
    with pytest.raises(InputError, match=f"invalid_task.*{message}"):
        sample_one_epoch("invalid_task", Documents(corpus))


def test_load_task_group_builtin_groups_have_expected_tasks():
    assert {name: load_task_group(name).names for name in list_builtin_groups()} == {
        "mlm": ["mlm"],
        "bert": ["next_sentence"],
        "continual": [
            "knowledge_masking",
            "capitalisation",
            "token_document",
            "sentence_reordering",
        ],
        "ernie2": [
            *["knowledge_masking", "sentence_distance", "sentence_reordering"],
            *["discourse_relation", "ir_relevance"],
            *["capitalisation", "token_document", "token_overlap"],
        ],
    }


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "list"),
        ([{"task_name": "mlm", "porb": 1}], "entry 1: .*porb.*prob"),
        ([{"task_name": "sentence_oder"}], "sentence_oder.*sentence_order"),
        ([{"task_name": "mlm"}, {"task_name": "mlm"}], "entry 2: .*task_name mlm"),
        ([{"task_name": "mlm", "prob": 0}], "prob is 0"),
        ([{"task_name": "mlm", "lm_weight": 0}], "entry 1: .*lm_weight"),
        ([{"task_name": "sentence_distance", "num_labels": 4}], "num_labels.*4.*3"),
        ([{"task_name": "token_overlap"}], "prob is 0"),
        ([{"task_name": "mlm"}, {"task_name": "token_overlap", "lm_weight": 0}], "2: lm_weight"),
        ([{"task_name": "mlm", "options": {"a": 1}}], "entry 1: options: unknown key a"),
        ([{"task_name": "mlm", "table": "a.tsv"}], "mlm.*table"),
        ([{"task_name": "mlm", "data_func": "qt_3cls"}], "data_func.*train_filelist"),
        ([{"task_name": "a", "train_filelist": "a", "data_func": "qt3cls"}], "mean qt_3cls"),
        ([{"task_name": "mlm", "prob": 1, "stages": [1]}], "prob and stages"),
        ([{"task_name": "mlm", "stages": [0, 0]}], "stages is 0"),
        ([{"task_name": "mlm", "stages": [1, 1]}, {"task_name": "next_sentence"}], "2: stages"),
        (
            [{"task_name": "mlm"}, {"task_name": "token_document", "first_stage": 2}],
            "2: first_stage",
        ),
        ([{"task_name": "../up", "task": "mlm"}], "task_name"),
    ],
)
def test_load_task_group_invalid_entry_raises_with_key(entries, message):
    with pytest.raises(InputError, match=message):
        load_task_group(entries)
