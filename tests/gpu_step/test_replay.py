"""The GPU's programs, lowered by Paddle and replayed in PyTorch, against Paddle on the CPU."""

import numpy as np
import paddle
import pytest
from engine_harness import EngineHarness

from ernie_mt.config.presets import get_preset_config
from ernie_mt.nn.layers import FUSED_LINEAR, FUSED_ROPE, ComputeConfig
from ernie_mt.optim.buffers import GRADIENT_SUFFIX
from ernie_mt.training.comparison import TOLERANCES
from ernie_mt.utils.processes import RankInfo

pytest.importorskip("torch")
from gpu.interpreter import Interpreter, RecordedStep
from gpu.lowering import load_kernels, lower_program
from gpu.session import ReplaySession
from gpu_cost import estimate_step

LOSS_SCALE = 128.0
OPTIMIZERS = {"modern-tiny": "muon", "ernie-tiny": "adamw"}
VARIANTS = [
    pytest.param(preset, precision, recompute, id=f"{preset}-{precision}-{name}")
    for preset in OPTIMIZERS
    for precision in ("bfloat16", "float16")
    for name, recompute in (("stored", False), ("recompute", True))
]

pytestmark = pytest.mark.usefixtures("static")


def build_harness(preset, corpus, precision=None, recompute=False, is_plain=False, **options):
    """Without `precision`, Paddle runs it on the CPU."""
    config = get_preset_config(preset) | {"vocab_size": 300}
    options |= {"optimizer": OPTIMIZERS[preset], "init_loss_scaling": LOSS_SCALE}
    if precision:
        kernels = frozenset([] if is_plain else [FUSED_LINEAR, FUSED_ROPE])
        options["compute"] = ComputeConfig(True, precision, recompute, kernels)
        options |= {"session": ReplaySession(Interpreter("cpu", overwrite=True))}
    flash = bool(precision) and not is_plain
    return EngineHarness(config, corpus, flash=flash, weight_noise=0.02, **options)


def measure_errors(actual, expected):
    """Relative to each tensor's norm; the floor is for those that are zero in theory."""
    norms = {name: np.linalg.norm(value) for name, value in expected.items()}
    floor = 0.01 * max(norms.values())
    return [np.linalg.norm(actual[name] - expected[name]) / (norms[name] + floor) for name in norms]


def accumulate_all_tasks(harness):
    losses = [harness.accumulate_batch(harness.build_batch(i)) for i in harness.group.sampled_tasks]
    scale = harness.engine.updater.read_status().loss_scale or 1
    gradients = harness.engine.accumulator.read_gradients()
    return losses, {name: gradient / scale for name, gradient in gradients.items()}


def assert_step_matches_the_cpu(preset, corpus, precision, **options):
    reference, replay = (
        build_harness(preset, corpus),
        build_harness(preset, corpus, precision, **options),
    )
    for step in (1, 2):
        weights = reference.read_weights()
        replay.set_weights(weights)
        expected_losses, expected = accumulate_all_tasks(reference)
        losses, gradients = accumulate_all_tasks(replay)
        for actual_metrics, metrics in zip(losses, expected_losses, strict=True):
            for name in (name for name in metrics if name.endswith("loss")):
                assert actual_metrics[name] == pytest.approx(metrics[name], rel=0.01, abs=0.005), (
                    name
                )
        assert max(measure_errors(gradients, expected)) < TOLERANCES[precision]

        # Both optimizers normalize, which would amplify the rounding of the smallest gradients.
        scale = replay.engine.updater.read_status().loss_scale or 1
        for name, gradient in expected.items():
            replay.session.set_variable(name + GRADIENT_SUFFIX, gradient * scale)
        updates = []
        for harness in (replay, reference):
            assert harness.update_weights(step, learning_rate=1e-3).skipped_steps == 0
            updates.append({name: x - weights[name] for name, x in harness.read_weights().items()})
        has_half_muon = (OPTIMIZERS[preset], precision) == ("muon", "bfloat16")
        assert max(measure_errors(*updates)) < (0.1 if has_half_muon else 1e-3)


@pytest.mark.parametrize(("preset", "precision", "recompute"), VARIANTS)
def test_replayed_loss_gradients_and_update_match_the_cpu(preset, precision, recompute, corpus):
    assert_step_matches_the_cpu(preset, corpus, precision, recompute=recompute)


@pytest.mark.parametrize("preset", OPTIMIZERS)
def test_replayed_step_without_the_gpu_only_kernels_matches_the_cpu(preset, corpus):
    assert_step_matches_the_cpu(preset, corpus, "bfloat16", is_plain=True)


@pytest.mark.parametrize(("preset", "precision", "recompute"), VARIANTS)
def test_lowered_step_on_a_cluster_has_one_transfer_and_no_fallback(
    preset, precision, recompute, corpus
):
    options = {"dropout": True, "rank_info": RankInfo(0, 4), "micro_batches": 8}
    harness = build_harness(preset, corpus, precision, recompute, **options)
    batches, session = [harness.build_batch(0), harness.build_batch(1)], harness.session
    setup_calls, session.calls, session.interpreter = session.calls, [], None
    harness.train_step(batches)
    operators = [op for method, *call in session.calls if method == "run_program" for op in call[0]]
    names = {op.name for op in operators}
    assert {"flashmask_attention_grad", "all_reduce_", "broadcast_", "adamw_"} <= names
    # An operator without a kernel runs on the host, between two copies.
    assert not [name for name in names if "memcpy" in name]
    step = RecordedStep(setup_calls, session.calls, 1, 0, session.transfer_count)
    assert estimate_step(step, 4)["blocking_copy_count"] == 1
    # Paddle runs a product in place even if its accumulator is also a factor.
    assert not [op for op in operators if op.name == "baddbmm_" and op.inputs[0] in op.inputs[1:]]


def test_lowering_of_an_operator_without_a_kernel_shows_the_copies():
    load_kernels()
    with paddle.static.program_guard(program := paddle.static.Program()):
        x = paddle.static.data("x", [4], "float32")
        paddle.matmul((x * 2).lgamma(), x)
    assert {"memcpy_d2h", "memcpy_h2d"} <= {op.name for op in lower_program(program)}


def test_replayed_dropout_depends_on_the_seed_and_repeats_in_recompute(corpus):
    stored, recomputed = (
        build_harness("ernie-tiny", corpus, "bfloat16", recompute, dropout=True)
        for recompute in (False, True)
    )
    batch = stored.build_batch(0)
    reseeded = batch._replace(feeds=batch.feeds | {"dropout_seed": np.int32([12345])})
    _, expected = stored.compute_losses_and_gradients(batch)
    assert max(measure_errors(recomputed.compute_losses_and_gradients(batch)[1], expected)) < 0.01
    assert max(measure_errors(stored.compute_losses_and_gradients(reseeded)[1], expected)) > 0.1
