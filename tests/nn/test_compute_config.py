"""Recompute, half precision and the native operators of a GPU, as far as a CPU can run them."""

import numpy as np
import paddle
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import SMALL, SMALL_MODERN, write_json

import ernie_mt
from ernie_mt.backend import ops
from ernie_mt.nn.layers import ComputeConfig

MODEL_CONFIGS = {
    "post_norm": SMALL | {"num_hidden_layers": 3},
    "pre_norm": SMALL_MODERN
    | {"num_hidden_layers": 3, "attention_windows": [2, None, None], "hidden_dropout_prob": 0.2},
}


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("model_config", MODEL_CONFIGS.values(), ids=MODEL_CONFIGS)
@pytest.mark.parametrize(
    ("baseline", "variant", "dropout"),
    [
        (ComputeConfig(), ComputeConfig(recompute=True), True),
        (
            ComputeConfig(native_operators=True),
            ComputeConfig(native_operators=True, recompute=True),
            True,
        ),
        (
            ComputeConfig(),
            ComputeConfig(native_operators=True),
            False,
        ),  # The two draw different masks.
    ],
    ids=["recompute", "recompute with native operators", "native operators"],
)
def test_gradients_with_another_compute_config_are_unchanged(
    baseline, variant, dropout, model_config, fixed_shapes, corpus
):
    def compute_results(compute):
        harness = EngineHarness(
            model_config, corpus, fixed_shapes=fixed_shapes, dropout=dropout, compute=compute
        )
        return harness.compute_losses_and_gradients(harness.build_batch(1))

    expected_losses, expected_gradients = compute_results(baseline)
    losses, gradients = compute_results(variant)
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert_same_gradients(gradients, expected_gradients)


def build_bfloat16_accumulator(corpus):
    """It is only inspected, as few processors can run it."""
    compute = ComputeConfig(precision="bfloat16")
    harness = EngineHarness(MODEL_CONFIGS["post_norm"], corpus, compute=compute, dropout=True)
    return harness.engine.accumulator


def is_bfloat16(value):
    return value.initialized() and value.is_dense_tensor_type() and value.dtype == paddle.bfloat16


def test_bfloat16_on_a_cpu_is_used_only_in_the_large_matrix_products(corpus):
    accumulator = build_bfloat16_accumulator(corpus)
    operators = accumulator.program.global_block().ops
    names = [op.name() for op in operators if any(map(is_bfloat16, op.results()))]
    assert set(names) == {"pd_op.cast", "pd_op.matmul", "pd_op.matmul_grad"}
    # Per block, 6 dense layers and 2 for each of 3 tile groups; 2 in the LM head; the pooler.
    assert names.count("pd_op.matmul") == 3 * (6 + 6) + 2 + 1


def test_bfloat16_model_keeps_parameters_and_metrics_in_float32(corpus):
    model = build_bfloat16_accumulator(corpus).model
    values = [*model.parameters.values(), *model.metrics.values()]
    assert {value.dtype for value in values} == {paddle.float32}


@pytest.mark.skipif(not ops.has_cpu_bfloat16(), reason="the processor has no bfloat16")
def test_bfloat16_training_reaches_the_float32_loss(fast_settings, tmp_path):
    settings = fast_settings | {
        "num_train_steps": 40,
        "ernie_config_path": write_json(tmp_path / "model.json", SMALL_MODERN),
    }
    float32_loss, bfloat16_loss = (
        ernie_mt.train(**settings, use_amp=use_amp, out=tmp_path / str(use_amp))["lm_loss"]
        for use_amp in (False, True)
    )
    assert bfloat16_loss != float32_loss
    assert bfloat16_loss == pytest.approx(float32_loss, abs=0.02)
    assert bfloat16_loss < np.log(300) - 0.5
