import math
from itertools import islice
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import ALL_TASKS, EXAMPLE_TASKS, SMALL, SMALL_MODERN
from reference import Reference

from ernie_mt.backend.session import use_static_mode
from ernie_mt.batching import feed_dicts
from ernie_mt.batching.collator import collate_batch
from ernie_mt.corpus.documents import Documents
from ernie_mt.graph import create_model
from ernie_mt.graph.model import build_encoder, declare_feeds
from ernie_mt.nn.layers import ComputeConfig, GraphBuilder
from ernie_mt.tasks import Example
from ernie_mt.utils.errors import ConfigError

MODEL_CONFIGS = {
    "post_norm": SMALL | {"task_type_vocab_size": 4},
    "pre_norm": SMALL_MODERN | {"rope_theta": 500.0, "local_rope_theta": 40.0},
    "rezero": SMALL | {"block": "rezero", "hidden_act": "silu", "weight_sharing": False},
    "windowed_last_layer": SMALL_MODERN
    | {"attention_windows": [40, 3], "hidden_act": "gelu_tanh", "bias": True, "vocab_size": 320},
}
TASK_IDS = range(len(EXAMPLE_TASKS))


@pytest.fixture(scope="module", params=MODEL_CONFIGS.values(), ids=MODEL_CONFIGS)
def model_config(request):
    return request.param


@pytest.fixture(scope="module")
def harness(model_config, corpus):
    return EngineHarness(model_config, corpus)


@pytest.fixture(scope="module")
def fixed_shape_harness(model_config, corpus):
    return EngineHarness(model_config, corpus, fixed_shapes=True)


@pytest.mark.parametrize("task_id", TASK_IDS)
def test_model_losses_and_gradients_match_the_padded_reference(task_id, harness):
    batch = harness.build_batch(task_id)
    metrics, gradients = harness.compute_losses_and_gradients(batch)
    reference = Reference(harness.config, harness.read_weights())
    expected = reference.compute_losses(batch)
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(float(value), rel=1e-5), name
    inactive_names = metrics.keys() - expected.keys() - {"lm_acc", "weighted_lm_loss"}
    assert {metrics[name] for name in inactive_names} == {0.0}
    assert_same_gradients(gradients, reference.compute_gradients(expected["loss"]))


@pytest.mark.parametrize("task_id", TASK_IDS)
def test_model_with_fixed_shapes_gives_the_same_gradients(task_id, harness, fixed_shape_harness):
    batch = harness.build_batch(task_id)
    expected_metrics, expected_gradients = harness.compute_losses_and_gradients(batch)
    padded_batch = fixed_shape_harness.build_batch(task_id)
    metrics, gradients = fixed_shape_harness.compute_losses_and_gradients(padded_batch)
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)
    assert_same_gradients(gradients, expected_gradients)


def test_feeds_with_fixed_shapes_have_their_declared_shapes(fixed_shape_harness):
    declared = fixed_shape_harness.engine.accumulator.model.feeds
    expected = {name: list(feed.shape) for name, feed in declared.items()}
    for task_id in TASK_IDS:
        feeds = fixed_shape_harness.build_batch(task_id).feeds
        assert {name: list(feed.shape) for name, feed in feeds.items()} == expected


def test_last_layer_is_strided_only_without_fixed_shapes(harness, fixed_shape_harness):
    assert harness.feed_schema.tile_plans[-1].strided
    assert not fixed_shape_harness.feed_schema.tile_plans[-1].strided


def test_encoder_on_packed_examples_matches_separate_examples(harness, static):
    feeds, feed_schema = harness.build_batch(2).feeds, harness.feed_schema
    with harness.session.build_program() as (program, _):
        builder = GraphBuilder(harness.config)
        states, _ = build_encoder(builder, declare_feeds(feed_schema), feed_schema)

    def encode_examples(examples):
        rows, lengths = np.concatenate(examples), np.array([len(rows) for rows in examples])
        inputs = {name: feeds[name][rows] for name in ("src_ids", "sent_ids", "task_ids")}
        inputs = feed_schema.complete_feeds(inputs | {"mask_pos": np.arange(len(rows))}, lengths)
        return harness.session.run_program(program, inputs, [states["mask_pos"]])[0]

    examples = np.split(np.arange(len(feeds["src_ids"])), feeds["cls_pos"][1:])
    assert len(examples) > 5
    expected = np.concatenate([encode_examples([example]) for example in examples])
    np.testing.assert_allclose(encode_examples(examples), expected, atol=2e-5)


def test_last_layer_computes_only_the_rows_that_heads_read(harness, static):
    batch, accumulator = harness.build_batch(2), harness.engine.accumulator
    first_output, last_output = harness.session.run_program(
        accumulator.program,
        batch.feeds | {"metrics_row": np.array([0])},
        accumulator.model.checkpoints,
    )
    harness.update_weights(1, learning_rate=0.0)  # Clears the shared harness's gradient sums.
    row_count = batch.masked + len(batch.examples) + len(batch.feeds["token_pos"])
    assert (len(first_output), len(last_output)) == (batch.tokens, row_count)
    assert row_count < 0.4 * batch.tokens


def test_micro_batch_without_masked_tokens_adds_exactly_zero(harness, corpus):
    task, rng = harness.group.tasks[0], np.random.default_rng(0)
    batch = collate_batch([Example([(0, 2)])], task, 0, Documents(corpus), harness.feed_schema, rng)
    assert batch.masked == 0
    metrics, gradients = harness.compute_losses_and_gradients(batch)
    assert set(metrics.values()) == {0.0}
    assert not any(gradient.any() for gradient in gradients.values())


def test_lm_head_vocabulary_padding_gets_no_probability(corpus):
    harness = EngineHarness(SMALL, corpus, compute=ComputeConfig(native_operators=True))
    weights = harness.read_weights()
    weights["embeddings.word.weight"][:] = 0
    weights["lm_head.bias"][:] = -30  # Padding with logits of 0 would get all the probability.
    harness.set_weights(weights)
    metrics = harness.accumulate_batch(harness.build_batch(0))
    assert metrics["lm_loss"] == pytest.approx(math.log(300))


@pytest.fixture(scope="module", params=[False, True], ids=["dynamic shapes", "fixed shapes"])
def executor_run(request, corpus):
    """30 steps of `create_model` with Paddle's own executor and optimizer."""
    with use_static_mode(), paddle.static.scope_guard(paddle.static.Scope()):
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            model = create_model(
                SMALL, ALL_TASKS, fixed_shapes=request.param, max_seq_len=64, batch_size=512
            )
            paddle.optimizer.AdamW(5e-3).minimize(model.graph_vars[-1])
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        batches = list(islice(feed_dicts(corpus.directory, model.layout), 30))
        fetched = [executor.run(main, feed=feed, fetch_list=model.graph_vars) for feed in batches]
    return SimpleNamespace(model=model, batches=batches, fetched=fetched)


def test_create_model_with_a_plain_executor_reduces_the_lm_loss(executor_run):
    assert executor_run.fetched[-1][0] < executor_run.fetched[0][0] - 0.3


def test_create_model_result_unpacks_as_feeds_graph_vars_and_checkpoints(executor_run):
    feeds, graph_vars, checkpoints = executor_run.model
    assert feeds.keys() == executor_run.batches[0].keys()
    assert graph_vars is executor_run.model.graph_vars
    assert len(checkpoints) == 2


def test_create_model_graph_vars_are_in_ernies_order(executor_run):
    for feed, values in zip(executor_run.batches, executor_run.fetched, strict=True):
        lm_loss, lm_weight, *task_values, contrastive_loss, total_loss = values
        assert lm_weight == feed["lm_weight"]
        assert task_values[1::2] == [feed[f"task_weight_{index}"] for index in range(4)]
        assert (contrastive_loss > 0) == (feed["task_weight_1"] == 1)
        assert (total_loss == lm_loss) == (feed["task_weight_0"] == 1)


def test_create_model_with_legacy_ernie_configs_reads_no_data(static):
    config = SMALL | {"sent_type_vocab_size": 4, "task_type_vocab_size": 3, "epsilon": 1e-12}
    config |= {"preprocess_cmd": "", "postprocess_cmd": "dan", "param_share": "normal"}
    entry = {"task_name": "qt", "num_labels": 3, "constart": True, "train_filelist": "./absent"}
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        model = create_model(config, [entry])
    assert {"src_ids", "task_label_0", "task_weight_0", "batch_mask"} <= model.feeds.keys()
    assert model.parameters["heads.qt.weight"].shape == [32, 3]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("param_share", "outer_share"),
        ("postprocess_cmd", "an"),
        ("rel_pos_bin", 32),
        ("emb_size", 16),
        ("num_attention_heads", 5),
        ("attention_windows", [2]),
    ],
)
def test_create_model_with_an_unsupported_value_raises_config_error(key, value, static):
    with pytest.raises(ConfigError, match=key):
        create_model(SMALL | {key: value}, "mlm")
