"""The learning rate by step."""

import pytest
from helpers import read_metrics

import ernie_mt
from ernie_mt.optim.schedule import compute_learning_rate
from ernie_mt.run_config.builders import DECAY_FRACTION
from ernie_mt.run_config.configs import SchedulerConfig


@pytest.mark.parametrize(
    ("name", "warmup_steps", "expected"),
    [
        ("linear_warmup_decay", 4, [0.25, 1, 0.85, 0.25, 0.01]),
        ("noam_decay", 4, [0.25, 1, 0.5, (4 / 76) ** 0.5, 0.2]),
        ("warmup_stable_decay", 4, [0.25, 1, 1, 0.5, 0.02]),
        ("linear_warmup_decay", 0, [1, 1, 1, 1, 1]),
    ],
)
def test_learning_rate_of_each_scheduler_follows_its_formula(name, warmup_steps, expected):
    config = SchedulerConfig(name, 1.0, warmup_steps, 100, DECAY_FRACTION)
    learning_rates = [compute_learning_rate(config, step) for step in (1, 4, 16, 76, 100)]
    assert learning_rates == pytest.approx(expected)


def test_train_with_decay_share_decays_over_that_fraction(fast_settings, tmp_path):
    overrides = {"lr_scheduler": "warmup_stable_decay", "decay_share": 0.4, "num_train_steps": 10}
    ernie_mt.train(**fast_settings | overrides, out=tmp_path)
    peak = fast_settings["learning_rate"]
    factors = [record["learning_rate"] / peak for record in read_metrics(tmp_path, "train")]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
