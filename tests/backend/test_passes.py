import random

import numpy as np
import paddle
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import ALL_TASKS, SMALL, SMALL_MODERN

from ernie_mt.backend import ops, passes
from ernie_mt.backend.session import Session
from ernie_mt.nn.dropout import Dropout
from ernie_mt.nn.layers import ComputeConfig
from ernie_mt.training import accumulator

CONFIG_COUNT = 8
MODEL_CHOICES = {
    "block": ["post_norm", "pre_norm", "rezero"],
    "positions": ["learned", "rotary"],
    "attention_windows": [[None, None], [2, None], [None, 5], [3, 9]],
    "feed_forward": ["plain", "gated"],
    "bias": [False, True],
    "weight_sharing": [False, True],
    "pooler": ["tanh", "norm"],
    "hidden_size": [16, 20],
    "hidden_dropout_prob": [0.0, 0.1, 0.1, 0.3],
    "attention_probs_dropout_prob": [0.0, 0.1, 0.5, 0.5],
}
RUNTIME_CHOICES = {
    "compute": [ComputeConfig(), ComputeConfig(recompute=True)] * 3
    + [ComputeConfig(native_operators=True), ComputeConfig(native_operators=True, recompute=True)],
    "tasks": [ALL_TASKS, ALL_TASKS[:1], ALL_TASKS[1:2], [ALL_TASKS[2] | {"lm_weight": 0}]],
    "threads": [1, 2],
    "fixed_shapes": [False, False, False, True],
    "use_dynamic_loss_scaling": [False, True],
}


def sample_options(choices, index):
    """Config `index` of a seeded sample in which every choice of every option occurs."""
    options = {}
    for name, values in choices.items():
        repeated = (values * CONFIG_COUNT)[:CONFIG_COUNT]
        options[name] = random.Random(name).sample(repeated, CONFIG_COUNT)[index]
    return options


def count_operators(harness, name):
    return sum(op.name() == name for op in harness.engine.accumulator.program.global_block().ops)


@pytest.mark.parametrize("index", range(CONFIG_COUNT))
def test_optimized_program_with_sampled_config_matches_unoptimized(index, corpus, monkeypatch):
    monkeypatch.setattr(accumulator, "MIN_SLICE_TOKENS", 1)
    model_config = SMALL_MODERN | sample_options(MODEL_CHOICES, index)
    options = sample_options(RUNTIME_CHOICES, index)
    optimized = EngineHarness(model_config, corpus, dropout=True, **options)
    monkeypatch.setattr(passes, "optimize_program", lambda program, on_gpu: None)
    unoptimized = EngineHarness(model_config, corpus, dropout=True, **options)
    for task_id in unoptimized.group.sampled_tasks:
        batch = unoptimized.build_batch(task_id, seed=index)
        expected_losses, expected_gradients = unoptimized.compute_losses_and_gradients(batch)
        losses, gradients = optimized.compute_losses_and_gradients(batch)
        assert losses == expected_losses
        assert_same_gradients(gradients, expected_gradients)


def test_optimized_program_has_fewer_operators(corpus, monkeypatch):
    optimized = EngineHarness(SMALL, corpus)
    monkeypatch.setattr(passes, "optimize_program", lambda program, on_gpu: None)
    unoptimized = EngineHarness(SMALL, corpus)
    for name in ("pd_op.add_n", "pd_op.add_grad", "pd_op.embedding_grad", "pd_op.full"):
        assert count_operators(optimized, name) < count_operators(unoptimized, name)


def test_optimized_program_with_several_dropout_rates_keeps_each_scale(static):
    session, rates = Session(threads=1), [0.1, 0.5, 0.1]
    with session.build_program() as (main, _):
        dropout = Dropout(paddle.zeros([1]), fed_masks=True)
        outputs = [dropout.apply_to_states(paddle.ones([1, 8]), rate) for rate in rates]
        passes.optimize_program(main, on_gpu=False)
    masks = session.run_program(main, dict.fromkeys(dropout.sites, np.uint8([255])), outputs)
    assert [mask.max() for mask in masks] == pytest.approx([1 / (1 - rate) for rate in rates])


@pytest.mark.parametrize("in_list", [False, True])
def test_share_constants_skips_an_overwritten_constant(in_list, static):
    session = Session(threads=1)
    with session.build_program() as (main, _):
        overwritten, constant = paddle.ones([2]), paddle.ones([2])
        if in_list:
            gradient, *moments = (paddle.full([2], value) for value in (2.0, 3.0, 4.0))
            learning_rate, *powers = (paddle.full([1], value) for value in (0.1, 0.5, 0.6))
            options = {"betas": (0.9, 0.98), "epsilon": 1e-6, "weight_decay": 0, "on_gpu": False}
            ops.apply_adamw_in_place(
                overwritten, gradient, moments, powers, learning_rate, **options
            )
        else:
            ops.scale_in_place(overwritten, 3.0)
        result = constant + 1
    passes.share_constants(main)
    assert session.run_program(main, fetches=[result])[0].tolist() == [2, 2]


def test_accumulate_eagerly_keeps_an_addition_after_a_read_of_its_total(static):
    session = Session(threads=1)
    with session.build_program() as (main, startup):
        total, increment = ops.declare_variable("total", [1]), paddle.ones([1])
        previous_total = total + 0
        ops.add_in_place(total, increment)
        passes.accumulate_eagerly(main)
    session.run_program(startup)
    assert session.run_program(main, fetches=[previous_total])[0].tolist() == [0]


def test_share_constants_merges_only_equal_constants(static):
    session = Session(threads=1)
    with session.build_program() as (main, _):
        x = paddle.assign(np.float32([1, 2, 3, 4]))
        fetches = [x * 2, x * 2 + 1, x * 2.0001, x.reshape([2, 2]), (x * 2).reshape([2, 2])]
        fetches += [x.reshape([4, 1]), paddle.full([1], 2, "int32") + 0]
    operator_count = len(main.global_block().ops)
    passes.share_constants(main)
    assert len(main.global_block().ops) <= operator_count - 3
    x = np.float32([1, 2, 3, 4])
    expected = [x * 2, x * 2 + 1, x * np.float32(2.0001), x.reshape(2, 2), 2 * x.reshape(2, 2)]
    np.testing.assert_equal(
        session.run_program(main, fetches=fetches), [*expected, x[:, None], [2]]
    )
