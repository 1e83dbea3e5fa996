"""A run skips isolated steps that are not finite, and stops if its ranks disagree."""

import numpy as np
import pytest
from helpers import read_metrics
from training_helpers import assert_identical_checkpoints

import ernie_mt
from ernie_mt import DivergenceError, Trainer
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.utils.errors import JobError


@pytest.fixture
def corrupt_steps(monkeypatch):
    """A function that gives the steps with these numbers a loss of NaN."""
    train_step = Trainer.train_step

    def patch_trainer(*steps):
        def run_step(trainer, batches):
            if trainer.state.step + 1 in steps:
                nan = {"lm_weight": np.float32([np.nan])}
                batches = [batch._replace(feeds=batch.feeds | nan) for batch in batches]
            train_step(trainer, batches)

        monkeypatch.setattr(Trainer, "train_step", run_step)

    return patch_trainer


def test_skipped_steps_are_logged_and_resume_exactly(
    corrupt_steps, fast_settings, tmp_path, caplog
):
    corrupt_steps(2, 5)
    settings = fast_settings | {"lr_scheduler": "noam_decay"}
    ernie_mt.train(**settings, out=tmp_path / "whole")
    assert caplog.text.count("Skipped a step") == 2
    records = read_metrics(tmp_path / "whole", "train")
    assert [record.get("skipped_steps", 0) for record in records] == [0, 1, 1, 1, 2, 2]
    assert ["loss" in record for record in records] == [1, 0, 1, 1, 0, 1]
    for step_count in (3, 6):
        ernie_mt.train(**settings | {"num_train_steps": step_count}, out=tmp_path / "resumed")
    assert_identical_checkpoints(tmp_path / "resumed/step_6", tmp_path / "whole/step_6")


def test_limit_counts_the_steps_before_a_resume(corrupt_steps, fast_settings, tmp_path):
    corrupt_steps(2, 5)
    settings = fast_settings | {"max_non_finite_steps": 1, "out": tmp_path}
    ernie_mt.train(**settings | {"num_train_steps": 3})
    with pytest.raises(DivergenceError, match=r"step 5: .* not finite.*step_3 is intact"):
        ernie_mt.train(**settings)
    assert ernie_mt.train(**settings | {"max_non_finite_steps": 2})["step"] == 6


def test_ranks_with_different_gradient_norms_stop(fast_settings, tmp_path, monkeypatch):
    def add_other_rank(process_group, item):
        has_norm = isinstance(item, tuple) and isinstance(item[-1], float)
        return [item, (*item[:-1], item[-1] * 1.01)] if has_norm else [item]

    monkeypatch.setattr(ProcessGroup, "all_gather", add_other_rank)
    with pytest.raises(JobError, match="gradient norms differ"):
        ernie_mt.train(**fast_settings, out=tmp_path)
