"""ERNIE 2.0's tasks. Each word here is one token, so labels can be recomputed from the raw text."""

import random
import re
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest
from helpers import (
    SYLLABLES,
    build_batches,
    decode_span,
    list_token_labels,
    sample_one_epoch,
    write_jsonl,
    write_vocab,
)

import ernie_mt
from ernie_mt.corpus.documents import Documents, split_documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.utils.errors import InputError

WORDS = ["".join(syllables) for syllables in product(SYLLABLES, repeat=3)]
# Sentence prefixes, and the discourse relation of those that are markers.
PREFIX_LABELS = {
    **{"However, ": 0, "But ": 0, "For example, ": 1, "In addition, ": 2, "Therefore ": 3},
    **{"In addition to ": None, "Instead of ": None, "Butter ": None, "": None},
}


def split_words(text):
    return re.findall(r"\w+|\S", text)


@pytest.fixture(scope="module")
def records():
    rng = random.Random(0)

    def generate_sentence(topic):
        words = [rng.choice(topic) for _ in range(rng.randint(3, 9))]
        words = [word.title() if rng.random() < 0.2 else word for word in words]
        text = rng.choice(list(PREFIX_LABELS)) + " ".join(words) + "."
        return text[0].upper() + text[1:]

    def generate_record(topic):
        sentences = [generate_sentence(topic) for _ in range(rng.randint(2, 16))]
        return {"title": " ".join(topic[:2]), "sentences": sentences}

    topics = [rng.sample(WORDS, 40) for _ in range(300)]
    return [generate_record(topic) for topic in topics]


def prepare_corpus(records, directory, cased):
    rows = [{"title": record["title"], "text": " ".join(record["sentences"])} for record in records]
    words = [*WORDS, *(word for row in rows for word in split_words(row["text"]))]
    vocab = write_vocab(directory / "vocab.txt", words if cased else map(str.lower, words))
    ernie_mt.prepare(write_jsonl(directory / "text.jsonl", rows), vocab, directory / "corpus")
    return Corpus(directory / "corpus")


@pytest.fixture(scope="module")
def uncased_corpus(records, tmp_path_factory):
    return prepare_corpus(records, tmp_path_factory.mktemp("uncased"), cased=False)


@pytest.fixture(scope="module")
def cased_corpus(records, tmp_path_factory):
    return prepare_corpus(records, tmp_path_factory.mktemp("cased"), cased=True)


@pytest.fixture(scope="module")
def source_words(records):
    """Each word of the text and its document index, by corpus offset."""
    return [
        (word, document)
        for document, record in enumerate(records)
        for word in split_words(" ".join(record["sentences"]))
    ]


def list_capitalisation_labels(corpus, task_name):
    """Return the corpus offset, the model's input token and the label of each labelled token."""
    batches = build_batches([{"task_name": task_name}, {"task_name": "capitalisation"}], corpus, 3)
    return [
        (offset, corpus.tokenizer.backend.id_to_token(batch.feeds["src_ids"][row]), label)
        for batch in batches
        for offset, row, label in list_token_labels(batch, 1)
    ]


@pytest.mark.parametrize("corpus_name", ["uncased_corpus", "cased_corpus"])
@pytest.mark.parametrize("task_name", ["mlm", "sentence_distance"])
def test_capitalisation_labels_match_source_text(task_name, corpus_name, source_words, request):
    label_counts = Counter()
    corpus = request.getfixturevalue(corpus_name)
    for offset, _, label in list_capitalisation_labels(corpus, task_name):
        word, _ = source_words[offset]
        assert word.isalpha()
        assert label == word[0].isupper()
        label_counts[label] += 1
    assert min(label_counts[0], label_counts[1]) > 100


@pytest.mark.parametrize("task_name", ["mlm", "sentence_distance"])
def test_capitalisation_uncased_input_has_no_capitals(task_name, uncased_corpus):
    tokens = {token for _, token, _ in list_capitalisation_labels(uncased_corpus, task_name)}
    assert {token for token in tokens if not token.islower()} == {"[MASK]"}


@pytest.mark.parametrize("task_name", ["mlm", "sentence_distance"])
def test_capitalisation_cased_input_masks_labelled_words(task_name, cased_corpus, source_words):
    labels = list_capitalisation_labels(cased_corpus, task_name)
    assert {token == source_words[offset][0] for offset, token, _ in labels} == {False}


def test_capitalisation_partly_masked_cased_word_has_no_label(build_corpus, tmp_path):
    vocab = write_vocab(tmp_path / "vocab.txt", ["Ka", "ka", "##lo"])
    corpus = build_corpus(["Kalo kalo " * 20], tokenizer=vocab)
    entries = [{"task_name": "mlm"}, {"task_name": "capitalisation"}]
    [batch] = build_batches(entries, corpus, mask_rate=0.5)
    labels = list_token_labels(batch, 1)
    for offset, row, _ in labels:
        piece_index = offset % 2  # Every word has two pieces.
        input_ids = batch.feeds["src_ids"][row - piece_index :][:2]
        assert (input_ids != corpus.tokens[offset - piece_index :][:2]).all()
    assert 100 < len(labels) < batch.masked / 2


@pytest.mark.parametrize("task_name", ["mlm", "sentence_reordering", "ir_relevance"])
def test_token_document_labels_match_rest_of_document(task_name, uncased_corpus, source_words):
    entries = [{"task_name": task_name}, {"task_name": "token_document"}]
    [batch] = build_batches(entries, uncased_corpus)
    span_by_row = []
    for example in batch.examples:
        span_by_row.append(None)  # [CLS]
        for start, stop in example.segments:
            span_by_row += [(start, stop)] * (stop - start) + [None]  # [SEP]
    label_counts = Counter()
    for offset, row, label in list_token_labels(batch, 1):
        start, stop = span_by_row[row]
        word, document = source_words[offset]
        outside = source_words[:start] + source_words[stop:]
        context = {other.lower() for other, index in outside if index == document}
        assert label == (word.lower() in context)
        label_counts[label] += 1
    assert min(label_counts[0], label_counts[1]) > 50


def test_discourse_relation_each_marker_yields_example_without_marker(uncased_corpus, records):
    expected = []
    for record in records:
        for previous, sentence in pairwise(record["sentences"]):
            prefix = max(filter(sentence.startswith, PREFIX_LABELS), key=len)
            if (label := PREFIX_LABELS[prefix]) is not None:
                rest = sentence.removeprefix(prefix)
                expected.append((split_words(previous.lower()), split_words(rest.lower()), label))
    actual = [
        (*(split_words(decode_span(uncased_corpus, span)) for span in segments), label)
        for segments, label, *_ in sample_one_epoch("discourse_relation", Documents(uncased_corpus))
    ]
    assert sorted(actual) == sorted(expected)
    assert len(actual) > 1000


@pytest.mark.parametrize("kind", ["sentencepiece", "wordpiece", "char"])
def test_discourse_relation_with_any_tokenizer_matches_chinese_and_english(
    kind, build_corpus, tmp_path
):
    text = "天很冷。但是，他出门了。但丁写了诗。因此，書很多。"
    text += "It was cold. However, he left. Butter melts."
    (tmp_path / "a.txt").write_text(text)
    ernie_mt.train_tokenizer(tmp_path / "a.txt", tmp_path / "tokenizer", kind=kind)
    corpus = build_corpus([text], tokenizer=tmp_path / "tokenizer")
    labels = {
        decode_span(corpus, segments[1]).replace(" ", ""): label
        for segments, label, *_ in sample_one_epoch("discourse_relation", Documents(corpus))
    }
    assert labels == {"他出门了。": 0, "書很多。": 3, "heleft.": 0}


def test_discourse_relation_markers_file_replaces_defaults(uncased_corpus, tmp_path):
    (tmp_path / "markers.txt").write_text("\ufeffButter\r\n\r\ninstead of | In addition to\r\n")
    options = {"markers": str(tmp_path / "markers.txt")}
    examples = sample_one_epoch("discourse_relation", Documents(uncased_corpus), options=options)
    last_marker_words = {
        (decode_span(uncased_corpus, (start - 1, start)), label)
        for (_, (start, _)), label, *_ in examples
    }
    assert last_marker_words == {("butter", 0), ("of", 1), ("to", 1)}


def test_discourse_relation_marker_in_two_classes_raises():
    with pytest.raises(InputError, match="'But'"):
        sample_one_epoch("discourse_relation", None, options={"markers": ["but", "so|But"]})


IR_HELD_OUT = np.arange(0, 300, 3)


@pytest.fixture(scope="module", params=[False, True], ids=["train", "held_out"])
def is_held_out(request):
    return request.param


@pytest.fixture(scope="module")
def ir_examples(is_held_out, uncased_corpus, records, source_words):
    """Each example's query document, result document, whether they share a word, and label."""
    document_by_title = {record["title"]: index for index, record in enumerate(records)}
    documents = split_documents(uncased_corpus, IR_HELD_OUT)[is_held_out]
    examples = []
    for (title, (start, stop)), label, *_ in sample_one_epoch("ir_relevance", documents):
        query = decode_span(uncased_corpus, title)
        [result_document] = {document for _, document in source_words[start:stop]}
        has_match = any(word.lower() in query.split() for word, _ in source_words[start:stop])
        examples.append((document_by_title[query], result_document, has_match, label))
    return examples


def test_ir_relevance_from_titles_labels_match_source_text(ir_examples):
    for query_document, result_document, has_match, label in ir_examples:
        assert label == (0 if result_document == query_document else 1 if has_match else 2)


def test_ir_relevance_from_titles_stays_within_split(ir_examples, is_held_out):
    documents = {document for example in ir_examples for document in example[:2]}
    assert {document in IR_HELD_OUT for document in documents} == {is_held_out}


def test_ir_relevance_from_titles_has_balanced_labels(ir_examples):
    label_counts = Counter(label for *_, label in ir_examples)
    assert min(label_counts[label] for label in range(3)) > 0.2 * len(ir_examples)
