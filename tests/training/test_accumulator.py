"""Threads that each take a slice of a micro-batch."""

import numpy as np
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import EXAMPLE_TASKS, SMALL, SMALL_MODERN

from ernie_mt.batching.slices import slice_batch
from ernie_mt.training import accumulator

DROPOUT_RATES = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3}
MODEL_CONFIGS = {
    "post_norm": SMALL,
    "windowed, hidden size 36": SMALL_MODERN | {"hidden_size": 36, "num_attention_heads": 3},
}
TASK_IDS = range(len(EXAMPLE_TASKS))


@pytest.fixture(scope="module", params=MODEL_CONFIGS.values(), ids=MODEL_CONFIGS)
def model_config(request):
    return request.param | DROPOUT_RATES


@pytest.fixture(scope="module")
def unsliced(model_config, corpus):
    return EngineHarness(model_config, corpus, dropout=True)


def assert_same_results(harness, expected_harness):
    for task_id in TASK_IDS:
        batch = expected_harness.build_batch(task_id)
        expected_losses, expected_gradients = expected_harness.compute_losses_and_gradients(batch)
        losses, gradients = harness.compute_losses_and_gradients(harness.build_batch(task_id))
        assert losses == pytest.approx(expected_losses, rel=1e-5)
        assert_same_gradients(gradients, expected_gradients)


def test_gradients_with_dropout_on_three_threads_match_one_thread(
    model_config, unsliced, corpus, monkeypatch
):
    monkeypatch.setattr(accumulator, "MIN_SLICE_TOKENS", 1)
    sliced = EngineHarness(model_config, corpus, dropout=True, threads=3)
    assert len(sliced.engine.accumulator.session_pool) == 3
    assert_same_results(sliced, unsliced)


def test_gradients_with_dropout_and_fixed_shapes_match_unpadded(model_config, unsliced, corpus):
    padded = EngineHarness(model_config, corpus, dropout=True, fixed_shapes=True)
    assert_same_results(padded, unsliced)


def test_slice_batch_with_contrastive_task_returns_one_slice(unsliced):
    batches = map(unsliced.build_batch, TASK_IDS)
    counts = [len(slice_batch(batch.feeds, unsliced.feed_schema, 3)) for batch in batches]
    assert counts == [1 if task.get("contrastive") else 3 for task in EXAMPLE_TASKS]


def test_training_on_two_threads_is_bit_reproducible(corpus):
    def train_weights():
        harness = EngineHarness(
            SMALL_MODERN | DROPOUT_RATES, corpus, dropout=True, threads=2, optimizer="muon"
        )
        for step in range(1, 9):
            harness.accumulate_batch(harness.build_batch(step % len(EXAMPLE_TASKS), step))
            harness.update_weights(step, learning_rate=0.01)
        return harness.read_weights()

    np.testing.assert_equal(train_weights(), train_weights())
