"""The values in `metrics.jsonl`."""

import math

import numpy as np
import pytest
from helpers import SMALL_MODERN, read_metrics, write_json

import ernie_mt
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.run_config.costs import count_flops


@pytest.fixture
def modern_settings(fast_settings, tmp_path):
    """Their model has no dropout and no task embedding."""
    return fast_settings | {"ernie_config_path": write_json(tmp_path / "model.json", SMALL_MODERN)}


@pytest.fixture
def valid_record(trained_run):
    [record] = read_metrics(trained_run, "valid")
    return record


def test_train_loss_is_the_weighted_sum_of_logged_losses(trained_run):
    loss_weights = {"sentence_distance": 2, "sentence_reordering": 1, "token_overlap": 3}
    for record in read_metrics(trained_run, "train"):
        lm_weight = 0.5 if "sentence_distance/loss" in record else 1
        expected = lm_weight * record["lm_loss"] + record["contrastive_loss"]
        expected += sum(
            weight * record.get(f"{task}/loss", 0) for task, weight in loss_weights.items()
        )
        assert record["loss"] == pytest.approx(expected, rel=1e-6)


def test_valid_record_has_the_running_totals(valid_record):
    assert 0.9 * 6 * 512 < valid_record["tokens"] <= 6 * 512
    assert valid_record["seconds"] > 0


def test_valid_record_has_metrics_of_each_task(valid_record):
    assert {"mlm/acc", "sentence_reordering/acc", "token_overlap/chance"} <= valid_record.keys()


def test_valid_loss_of_untrained_head_is_that_of_uniform_predictions(valid_record):
    assert valid_record["sentence_distance/loss"] == pytest.approx(math.log(3), abs=0.1)


def test_evaluate_on_training_text_reproduces_validation(trained_run, text_file, valid_record):
    metrics = ernie_mt.evaluate(trained_run, text_file, threads=1)
    assert "lm_loss" in metrics
    assert metrics == {name: valid_record[name] for name in metrics}


def test_valid_lm_loss_with_other_tasks_and_batching_is_unchanged(modern_settings, tmp_path):
    frozen = modern_settings | {"learning_rate": 0, "num_train_steps": 1}
    expected = ernie_mt.train(**frozen, out=tmp_path / "first")["lm_loss"]
    overrides = {"task_group_json": "bert", "batch_size": 64, "mask_rate": 0.4, "micro_batches": 2}
    assert ernie_mt.train(**frozen | overrides, out=tmp_path / "second")["lm_loss"] == expected


def test_losses_with_fixed_shapes_match_variable_shapes(modern_settings, tmp_path):
    variable_run, fixed_run = tmp_path / "variable", tmp_path / "fixed"
    ernie_mt.train(**modern_settings, out=variable_run, fixed_shapes=False)
    ernie_mt.train(**modern_settings, out=fixed_run, fixed_shapes=True)
    for split in ("train", "valid"):
        expected = [record["loss"] for record in read_metrics(variable_run, split)]
        actual = [record["loss"] for record in read_metrics(fixed_run, split)]
        assert actual == pytest.approx(expected, rel=1e-4)


def test_contrastive_loss_after_100_steps_has_halved(modern_settings, tmp_path):
    group = [{"task_name": "mlm", "contrastive": True, "lm_weight": 0}]
    overrides = {"num_train_steps": 100, "skip_steps": 10}
    overrides["task_group_json"] = write_json(tmp_path / "group.json", group)
    ernie_mt.train(**modern_settings | overrides, out=tmp_path / "run")
    losses = [record["contrastive_loss"] for record in read_metrics(tmp_path / "run", "train")]
    assert losses[-1] < losses[0] / 2


def test_throughput_covers_the_steps_since_the_last_line(fast_settings, tmp_path):
    settings = fast_settings | {"task_group_json": "mlm", "skip_steps": 3}
    batches = []

    class BatchRecorder(ernie_mt.Callback):
        def on_train_begin(self, trainer):
            record_step = trainer.monitor.record_step
            trainer.monitor.record_step = lambda step: (batches.extend(step), record_step(step))

    ernie_mt.train(**settings, peak_tflops=0.5, out=tmp_path, callbacks=[BatchRecorder()])
    first, second = read_metrics(tmp_path, "train")
    tokens, seconds = (second[key] - first[key] for key in ("tokens", "seconds"))
    assert second["tokens_per_second"] == pytest.approx(tokens / seconds)
    lengths = np.array([example.length for batch in batches[3:] for example in batch.examples])
    masked_count = sum(len(batch.feeds["mask_pos"]) for batch in batches[3:])
    flops = count_flops(ModelDirectory(tmp_path).info.network, lengths, masked_count)
    assert second["mfu"] == pytest.approx(flops / seconds / 0.5e12)


def test_mfu_is_omitted_without_a_known_peak(trained_run):
    assert "mfu" not in read_metrics(trained_run, "train")[0]
