"""The batch-size warm-up and the data stages, in the loader."""

import pickle

import numpy as np
import pytest
from helpers import ALL_TASKS, build_loader

from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.schedule import BatchSchedule, DataStage
from ernie_mt.tasks import load_task_group

SCHEDULE = BatchSchedule(batch_size=2048, micro_batches=3, initial_size=256, warmup_steps=7)


def test_warmup_fills_micro_batches_that_grow_linearly(corpus):
    schema = FeedSchema(load_task_group("mlm"), [None], 300, 32, 2048, 0.2)
    loader = build_loader(corpus, schema, shard_count=3, batch_schedule=SCHEDULE)
    for step, capacity in enumerate([256, 512, 768, 1024, 1280, 1536, 1792, 2048, 2048], 1):
        assert all(capacity - 32 < batch.tokens <= capacity for batch in loader.get_batches(step))


@pytest.mark.parametrize("step_count", [1, 4, 7, 8, 50])
def test_count_tokens_and_count_steps_agree_with_the_sum_of_the_steps(step_count):
    expected = 3 * sum(map(SCHEDULE.get_batch_size, range(1, step_count + 1)))
    assert SCHEDULE.count_tokens(step_count) == expected
    assert SCHEDULE.count_steps(expected) == step_count
    assert step_count < SCHEDULE.count_steps(expected + 1) <= step_count + 1


def build_staged_loader(corpus, entries, settings, stage_ends, fixed_shapes=False):
    group = load_task_group(entries)
    weights = {name: [1.0] for name in group.names}
    schema = FeedSchema(group, [40, None, None], 300, 96, 2048, 0.4, fixed_shapes)
    stages = [DataStage(length, rate, weights) for length, rate in settings]
    return build_loader(corpus, schema, stage_ends=stage_ends, data_stages=stages)


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_stages_change_the_length_and_mask_rate_within_one_feed_schema(fixed_shapes, corpus):
    settings = [(24, 0.4), (96, 0.1), (16, 0.2)]
    loader = build_staged_loader(corpus, "mlm", settings, [2, 4], fixed_shapes)
    for step in range(1, 7):
        [batch], (length, rate) = loader.get_batches(step), settings[(step - 1) // 2]
        assert 0.8 * length < max(example.length for example in batch.examples) <= length
        text_tokens = batch.tokens - 2 * len(batch.examples)
        assert batch.masked / text_tokens == pytest.approx(rate, abs=0.005)
        assert batch.feeds.keys() == loader.feed_schema.feeds.keys()
        assert len(batch.feeds["mask_pos"]) == (820 if fixed_shapes else batch.masked)


def test_new_length_starts_a_complete_epoch(corpus):
    loader = build_staged_loader(corpus, "mlm", [(16, 0.1), (96, 0.1)], [3])
    read_counts = np.zeros(corpus.text_token_count, int)
    for step in range(1, 40):
        [batch] = loader.get_batches(step)
        for [(start, stop)], *_ in batch.examples if step > 3 else ():
            read_counts[start:stop] += 1
        if read_counts.sum() > len(read_counts) + 2048:
            break
    assert set(read_counts) == {1, 2}


@pytest.mark.parametrize("resumed_step", range(1, 6))
def test_loader_restored_at_any_step_repeats_the_later_batches(resumed_step, corpus):
    arguments = corpus, ALL_TASKS, [(24, 0.4), (96, 0.1), (32, 0.2)], [2, 4]
    loader, restored = build_staged_loader(*arguments), build_staged_loader(*arguments)
    for step in range(1, resumed_step + 1):
        loader.get_batches(step)
    restored.load_state_dict(loader.state_dict())
    in_worker = pickle.loads(pickle.dumps(restored))
    for step in range(resumed_step + 1, 8):
        [expected] = loader.get_batches(step)
        for other in (restored, in_worker):
            np.testing.assert_equal(other.get_batches(step)[0].feeds, expected.feeds)
