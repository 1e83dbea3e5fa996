"""The data loader, its state, and prefetching."""

import json
from collections import Counter

import numpy as np
import pytest
from helpers import EXAMPLE_TASKS, build_loader, make_documents, write_jsonl

import ernie_mt
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.prefetch import prefetch
from ernie_mt.batching.workers import iterate_batches
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import load_task_group
from ernie_mt.utils.errors import InputError

WEIGHTED_TASKS = [
    task | {"prob": prob} for task, prob in zip(EXAMPLE_TASKS, (6, 3, 1), strict=True)
]


def build_schema(group="mlm", max_seq_len=64, batch_size=512):
    return FeedSchema(load_task_group(group), (2, None), 300, max_seq_len, batch_size, 0.15)


def test_loader_shards_yield_disjoint_examples(corpus):
    loader = build_loader(corpus, build_schema(), shard_count=3)
    batches = [batch for step in range(1, 11) for batch in loader.get_batches(step)]
    spans = [example.segments[0] for batch in batches for example in batch.examples]
    assert len(spans) == len(set(spans)) > 200


@pytest.fixture(scope="module")
def loader_run(corpus):
    """The task counts of steps 1 to 500, the state after them as JSON, and the next 59 steps."""
    loader = build_loader(corpus, build_schema(WEIGHTED_TASKS), 3, shard_count=2)
    batches = (batch for step in range(1, 501) for batch in loader.get_batches(step))
    task_counts = Counter(batch.spec.task_name for batch in batches)
    state_json = json.dumps(list(loader.state_dict().values()))
    return task_counts, state_json, {step: loader.get_batches(step) for step in range(501, 560)}


def test_loader_task_frequencies_match_prob(loader_run):
    task_counts, _, _ = loader_run
    actual = [task_counts[task["task_name"]] for task in WEIGHTED_TASKS]
    assert actual == pytest.approx([600, 300, 100], abs=40)


def test_load_state_dict_from_json_reproduces_next_steps(loader_run, corpus):
    _, state_json, next_steps = loader_run
    loader = build_loader(corpus, build_schema(WEIGHTED_TASKS), 3, shard_count=2)
    loader.load_state_dict(dict(enumerate(json.loads(state_json))))
    for step, expected_batches in next_steps.items():
        for actual, expected in zip(loader.get_batches(step), expected_batches, strict=True):
            np.testing.assert_equal(actual.feeds, expected.feeds)


def test_load_state_dict_from_earlier_buffer_discards_cached_buffer(corpus):
    def get_buffer_index(states):
        return states[0]["mlm"][0]["pool_number"]

    loader = build_loader(corpus, build_schema(batch_size=4096))
    loader.get_batches(1)
    states, step = loader.state_dict(), 2
    expected = loader.get_batches(step)[0].feeds
    while get_buffer_index(loader.state_dict()) == get_buffer_index(states):
        step += 1
        loader.get_batches(step)
    loader.load_state_dict(states)
    np.testing.assert_equal(loader.get_batches(2)[0].feeds, expected)


@pytest.fixture(scope="module")
def titled_corpus(tokenizer_directory, tmp_path_factory):
    """Long documents with titles and discourse markers, so that every task has examples."""
    directory = tmp_path_factory.mktemp("titled")
    texts = make_documents(300, sentences=(1, 120))
    rows = [{"text": text.replace("At", "But"), "title": text[7:30]} for text in texts]
    text_file = write_jsonl(directory / "text.jsonl", rows)
    ernie_mt.prepare(text_file, tokenizer_directory, directory / "corpus")
    return Corpus(directory / "corpus")


@pytest.mark.parametrize("group", ["mlm", "bert", "ernie2"])
def test_loader_batch_size_8192_is_97_percent_full(group, titled_corpus):
    loader = build_loader(titled_corpus, build_schema(group, 512, 8192))
    token_counts = [loader.get_batches(step)[0].tokens for step in range(1, 41)]
    assert np.mean(token_counts) > 0.97 * 8192
    assert max(token_counts) <= 8192


def test_feed_schema_batch_size_below_max_seq_len_raises():
    with pytest.raises(InputError, match="batch_size"):
        build_schema(batch_size=32)


def test_feed_schema_contrastive_batch_size_too_small_raises_with_minimum():
    with pytest.raises(InputError, match=r"batch_size.*256"):
        build_schema(EXAMPLE_TASKS, batch_size=128)


def test_prefetch_preserves_order():
    assert list(prefetch(iter(range(10)))) == list(range(10))


def test_prefetch_with_failing_iterator_raises_after_earlier_items():
    items = prefetch(6 // divisor for divisor in (3, 2, 1, 0))
    assert [next(items) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(items)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_iterate_batches_with_worker_processes_matches_thread(worker_count, corpus):
    def collect_steps(worker_count):
        schema = build_schema(EXAMPLE_TASKS)
        loader = build_loader(corpus, schema, shard_count=6, local_shards=[1, 3, 5])
        loader.get_batches(1)
        steps = []
        for batches, states in iterate_batches(loader, range(2, 9), worker_count, None):
            feeds = [batch.feeds for batch in batches]
            dtypes = [{name: array.dtype.name for name, array in feed.items()} for feed in feeds]
            steps.append((feeds, dtypes, states))
        return steps

    np.testing.assert_equal(collect_steps(worker_count), collect_steps(0))
