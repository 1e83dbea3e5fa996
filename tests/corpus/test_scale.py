"""Corpora of over 2^32 tokens, in sparse files."""

import numpy as np
import pytest
from helpers import build_loader, make_documents
from sparse_corpus import prepend_blank_documents

import ernie_mt
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import DataLoader, build_uniform_mixtures
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import ir_relevance, load_task_group

TOKEN_OFFSET = 2**32 + 2**20


@pytest.fixture
def corpora(build_corpus, tmp_path):
    """A corpus, its copy after TOKEN_OFFSET tokens of blank documents, and the count of those."""
    texts = make_documents(200)
    small = build_corpus([{"text": text, "title": " ".join(text.split()[3:6])} for text in texts])
    blank_count = prepend_blank_documents(small.directory, TOKEN_OFFSET, tmp_path / "large")
    return small, Corpus(tmp_path / "large"), blank_count


def test_loader_past_4_billion_tokens_gives_same_feeds(corpora, monkeypatch):
    monkeypatch.setattr(
        ir_relevance, "MAX_RARE_FREQUENCY", 0
    )  # The blanks would make every token rare.
    small, large, blank_count = corpora
    entries = load_task_group("ernie2").dump_entries()
    group = load_task_group([task for task in entries if task["task_name"] != "discourse_relation"])
    feed_schema = FeedSchema(group, [None], small.tokenizer.vocab_size, 64, 512, 0.2)
    documents = Documents(large, [range(blank_count, len(large))])
    small_loader = build_loader(small, feed_schema)
    large_loader = DataLoader(build_uniform_mixtures(documents, group), feed_schema, 0)
    task_names = set()
    for step in range(1, 40):
        [expected], [actual] = small_loader.get_batches(step), large_loader.get_batches(step)
        expected_start = expected.examples[0].segments[0][0] + TOKEN_OFFSET
        assert actual.examples[0].segments[0][0] == expected_start
        np.testing.assert_equal(actual.feeds, expected.feeds)
        task_names.add(actual.spec.task_name)
    assert len(task_names) == 4


def test_train_on_large_corpus_starts_without_scanning_documents(
    corpora, fast_settings, tmp_path, monkeypatch
):
    small, large, _ = corpora
    monkeypatch.delattr(Corpus, "_scan_hashes")
    monkeypatch.delattr(Corpus, "tokenized_text")
    settings = fast_settings | {"task_group_json": "mlm", "learning_rate": 0, "num_train_steps": 2}
    expected = ernie_mt.train(**settings | {"corpus": small.directory}, out=tmp_path / "small run")
    actual = ernie_mt.train(**settings | {"corpus": large.directory}, out=tmp_path / "large run")
    assert actual["lm_loss"] == expected["lm_loss"]
