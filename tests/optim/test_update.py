from types import SimpleNamespace

import numpy as np
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import SMALL, SMALL_MODERN

from ernie_mt.nn.layers import ComputeConfig


def orthogonalize_matrix(matrix):
    """Newton-Schulz iteration acts only on the singular values, so this uses an SVD."""
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    s = s / np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ vt


def set_lm_weight(batch, value):
    return batch._replace(feeds=batch.feeds | {"lm_weight": np.float32([value])})


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("clip_norm", "threads", "momentum", "on_gpu"),
    [(0.0, 1, None, False), (0.5, 2, 0.6, False), (0.5, 1, None, True)],
)
def test_optimizer_steps_match_the_published_algorithm(
    optimizer, clip_norm, threads, momentum, on_gpu, corpus, static
):
    muon_momentum, beta1 = momentum or 0.95, momentum or 0.9
    learning_rate, weight_decay = 0.01, 0.5
    settings = {"optimizer": optimizer, "clip_norm": clip_norm, "weight_decay": weight_decay}
    settings |= {"threads": threads, "momentum": momentum}
    model_config = SMALL_MODERN | {"bias": True}
    harness = EngineHarness(model_config, corpus, compute=ComputeConfig(on_gpu), **settings)
    expected = {name: value.astype("float64") for name, value in harness.read_weights().items()}
    moment1, moment2 = dict.fromkeys(expected, 0.0), dict.fromkeys(expected, 0.0)

    def compute_update(name, gradient, step):
        is_hidden_matrix = name.startswith(("layers", "lm_head.dense")) and gradient.ndim == 2
        if optimizer == "muon" and is_hidden_matrix:
            moment1[name] = muon_momentum * moment1[name] + gradient
            direction = orthogonalize_matrix(gradient + muon_momentum * moment1[name])
            return direction * 0.2 * np.sqrt(max(gradient.shape))
        moment1[name] = beta1 * moment1[name] + (1 - beta1) * gradient
        moment2[name] = 0.98 * moment2[name] + 0.02 * gradient**2
        denominator = np.sqrt(moment2[name] / (1 - 0.98**step)) + 1e-6
        return moment1[name] / (1 - beta1**step) / denominator

    for step in (1, 2, 3):
        harness.accumulate_batch(harness.build_batch(step - 1))
        gradients = harness.engine.accumulator.read_gradients()
        gradients = {name: gradient.astype("float64") for name, gradient in gradients.items()}
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        assert norm > clip_norm
        status = harness.update_weights(step, learning_rate)
        assert status.grad_norm == pytest.approx(norm, rel=1e-4)
        assert status.diverged_at == 0
        clip_factor = clip_norm / norm if clip_norm else 1
        for name, weight in expected.items():
            update = compute_update(name, gradients[name] * clip_factor, step)
            if weight.ndim == 2:
                update += weight_decay * weight
            is_head = name.startswith(("heads", "pooler"))
            weight -= learning_rate * (0.1 if optimizer == "muon" and is_head else 1) * update
        for name, weight in harness.read_weights().items():
            tolerance = 1e-3 * learning_rate
            np.testing.assert_allclose(weight, expected[name], atol=tolerance, err_msg=name)


def test_update_after_two_micro_batches_applies_their_mean_gradient(corpus):
    single = EngineHarness(SMALL, corpus)
    batches = [single.build_batch(1), single.build_batch(2)]
    first, second = (single.compute_losses_and_gradients(batch)[1] for batch in batches)

    harness = EngineHarness(SMALL, corpus, micro_batches=2, clip_norm=0)
    for batch in batches:
        harness.accumulate_batch(batch)
    harness.update_weights(1, learning_rate=0.0)
    # After one step, Adam's first moment is a tenth of the applied gradient.
    moments = harness.session.read_variables(harness.engine.updater.optimizer_state)
    applied = {name: 10 * moments[f"{name}.moment1"] for name in first}
    assert_same_gradients(applied, {name: (first[name] + second[name]) / 2 for name in first})


def run_steps(harness, lm_weights):
    """Return the status, weights and moments after a step of two micro-batches for each weight."""
    finite, results = harness.build_batch(0), []
    names = [*harness.engine.parameters, *harness.engine.updater.optimizer_state]
    for step, lm_weight in enumerate(lm_weights, 1):
        harness.train_step([set_lm_weight(finite, lm_weight), finite], step, learning_rate=0.01)
        results.append(
            (harness.engine.updater.read_status(), harness.session.read_variables(names))
        )
    return results


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(("value", "on_gpu"), [(np.nan, False), (np.inf, True), (np.nan, True)])
def test_isolated_non_finite_step_matches_a_run_without_that_step(optimizer, value, on_gpu, corpus):
    def build_harness():
        compute = ComputeConfig(on_gpu)
        return EngineHarness(SMALL, corpus, optimizer=optimizer, micro_batches=2, compute=compute)

    status, actual = run_steps(build_harness(), [1, value, 1])[-1]
    _, expected = run_steps(build_harness(), [1, 1])[-1]
    assert (status.diverged_at, status.skipped_steps, status.non_finite_steps) == (0, 1, 1)
    for name, tensor in expected.items():
        # A GPU cancels the moments' decay, which is exact only to rounding.
        tolerance = 1e-5 * np.abs(tensor).max() * on_gpu
        np.testing.assert_allclose(actual[name], tensor, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    ("limit", "lm_weights", "expected_step"),
    [(0, [1, np.nan], 2), (10, [1, np.nan, np.inf], 3), (2, [np.nan, 1, np.inf, 1, np.nan], 5)],
    ids=["no skipping", "two in a row", "over the limit"],
)
def test_diverged_run_applies_no_later_update(limit, lm_weights, expected_step, on_gpu, corpus):
    options = {"max_non_finite_steps": limit, "compute": ComputeConfig(on_gpu)}
    harness = EngineHarness(SMALL, corpus, micro_batches=2, **options)
    statuses, tensors = zip(*run_steps(harness, [*lm_weights, 1]), strict=True)
    assert [status.diverged_at for status in statuses[-3:]] == [0, expected_step, expected_step]
    for name in harness.engine.parameters:
        np.testing.assert_equal(tensors[-1][name], tensors[-3][name])


@pytest.fixture(scope="module")
def runs_by_device(corpus):
    """The results of a finite step and then an infinite one, with each device's operators."""
    runs = {}
    for device in ("cpu", "gpu"):
        harness = EngineHarness(
            SMALL, corpus, compute=ComputeConfig(device == "gpu"), max_non_finite_steps=0
        )
        batch = harness.build_batch(0)
        harness.accumulate_batch(batch)
        statuses = [harness.update_weights(1, learning_rate=0.01)]
        weights = harness.read_weights()
        harness.accumulate_batch(set_lm_weight(batch, np.inf))
        statuses.append(harness.update_weights(2, learning_rate=0.01))
        program_text = str(harness.engine.updater.programs[0])
        runs[device] = SimpleNamespace(statuses=statuses, weights=weights, program=program_text)
    return runs


def test_update_program_has_a_branch_only_on_a_cpu(runs_by_device):
    assert "pd_op.if" in runs_by_device["cpu"].program
    assert "pd_op.if" not in runs_by_device["gpu"].program


def test_update_with_gpu_operators_matches_the_cpu_update(runs_by_device):
    for name, weight in runs_by_device["cpu"].weights.items():
        np.testing.assert_allclose(runs_by_device["gpu"].weights[name], weight, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_update_with_infinite_loss_reports_the_step(device, runs_by_device):
    assert [status.diverged_at for status in runs_by_device[device].statuses] == [0, 2]


@pytest.fixture(scope="module")
def scaled_run(corpus):
    """The status and weights after each of two overflows, three finite steps and a NaN loss."""
    scaling = {"init_loss_scaling": 2.0**127, "decr_ratio": 2.0**-117, "incr_every_n_steps": 2}
    scaling |= {"max_non_finite_steps": 0}
    harness = EngineHarness(SMALL, corpus, use_dynamic_loss_scaling=True, **scaling)
    batches = [harness.build_batch(step % 3) for step in range(1, 6)]
    batches.append(set_lm_weight(harness.build_batch(0), np.nan))
    run = SimpleNamespace(statuses=[], weights=[])
    for step, batch in enumerate(batches, 1):
        harness.accumulate_batch(batch)
        run.statuses.append(harness.update_weights(step, learning_rate=0.01))
        run.weights.append(harness.read_weights())
    return run


def test_loss_scale_backs_off_after_overflows_and_grows_after_finite_steps(scaled_run):
    scales = [status.loss_scale for status in scaled_run.statuses[:5]]
    assert scales == [2**127, 1024, 1024, 2048, 2048]


def test_loss_scaling_counts_overflows_as_skipped_steps(scaled_run):
    assert [status.skipped_steps for status in scaled_run.statuses[:5]] == [1, 2, 2, 2, 2]


def test_loss_scaling_diverges_only_on_a_non_finite_loss(scaled_run):
    assert [status.diverged_at for status in scaled_run.statuses] == [0, 0, 0, 0, 0, 6]


def test_loss_scaling_weights_match_an_unscaled_run_without_the_skipped_steps(scaled_run, corpus):
    unscaled = EngineHarness(SMALL, corpus)
    for step, weights in enumerate(scaled_run.weights[:5], 1):
        if step > 2:
            unscaled.accumulate_batch(unscaled.build_batch(step % 3))
            unscaled.update_weights(step - 2, learning_rate=0.01)
        np.testing.assert_equal(weights, unscaled.read_weights())


def assert_first_adamw_update(harness, step, learning_rate=0.01):
    """With correct bias correction, a first update is `learning_rate * g / (|g| + ε)`."""
    previous_weights = harness.read_weights()
    scale = harness.engine.updater.read_status().loss_scale or 1
    harness.accumulate_batch(harness.build_batch(0, seed=step))
    gradients = harness.engine.accumulator.read_gradients()
    harness.update_weights(step, learning_rate)
    for name, weight in harness.read_weights().items():
        gradient = gradients[name] / scale
        expected = previous_weights[name] - learning_rate * gradient / (np.abs(gradient) + 1e-6)
        np.testing.assert_allclose(
            weight, expected, rtol=0, atol=1e-3 * learning_rate, err_msg=name
        )


def run_overflowing_step(harness, step):
    """Run a step whose loss is finite, and whose scaled gradient is not."""
    harness.accumulate_batch(set_lm_weight(harness.build_batch(0), 1e36))
    assert harness.update_weights(step, learning_rate=0.01).skipped_steps == 1


@pytest.mark.parametrize("on_gpu", [False, True])
def test_adamw_after_embedding_only_steps_restarts_its_state(on_gpu, corpus, static):
    settings = {"new_rows_steps": 3, "clip_norm": 0, "weight_decay": 0}
    harness = EngineHarness(
        SMALL, corpus, compute=ComputeConfig(on_gpu), new_tokens=[20, 21, 22], **settings
    )
    for step in (1, 2, 3):
        harness.train_step([harness.build_batch(0, seed=step)], step, learning_rate=0.01)
    assert_first_adamw_update(harness, step=4)


def test_bias_correction_after_an_overflow_excludes_the_skipped_step(corpus, static):
    harness = EngineHarness(
        SMALL, corpus, use_dynamic_loss_scaling=True, clip_norm=0, weight_decay=0
    )
    run_overflowing_step(harness, step=1)
    assert_first_adamw_update(harness, step=2)


def test_bias_correction_after_embedding_only_steps_ignores_their_overflows(corpus, static):
    settings = {"new_rows_steps": 2, "clip_norm": 0, "weight_decay": 0}
    harness = EngineHarness(
        SMALL, corpus, new_tokens=[20], use_dynamic_loss_scaling=True, **settings
    )
    run_overflowing_step(harness, step=1)
    harness.train_step([harness.build_batch(0)], step=2, learning_rate=0.01)
    assert_first_adamw_update(harness, step=3)
    assert harness.engine.updater.read_status().skipped_steps == 0


@pytest.mark.parametrize("resume_step", [1, 2, 3])
def test_resume_around_embedding_only_steps_is_bit_exact(resume_step, corpus, static):
    def build_harness():
        return EngineHarness(SMALL, corpus, new_tokens=[20, 21], new_rows_steps=2)

    uninterrupted, resumed = build_harness(), build_harness()
    variables = resumed.engine.parameters | resumed.engine.updater.optimizer_state
    for step in range(1, 5):
        for harness in (uninterrupted, resumed) if step > resume_step else (uninterrupted,):
            harness.train_step([harness.build_batch(0, seed=step)], step, learning_rate=0.01)
        if step == resume_step:
            resumed.session.write_variables(
                variables, uninterrupted.session.read_variables(variables), "checkpoint"
            )
    np.testing.assert_equal(
        resumed.session.read_variables(variables), uninterrupted.session.read_variables(variables)
    )
