"""Reads and compares what training runs write."""

import numpy as np
from helpers import read_metrics
from safetensors.numpy import load_file
from visualdl import LogReader

# The titles under which a run reports what it did with the tensors of its `init_checkpoint`.
NEW_TENSORS = "Newly initialized tensors"
GROWN_TENSORS = "Grown tensors"
UNUSED_TENSORS = "Unused tensors"
NEW_TASK_EMBEDDINGS = "New task embeddings"


def format_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def list_saved_steps(run):
    """Checkpoints that were renamed as corrupt have a suffix, and are not listed."""
    paths = (path for path in run.glob("step_*") if not path.suffix)
    return sorted(int(path.name.removeprefix("step_")) for path in paths)


def read_untimed_metrics(run, split):
    timed = dict.fromkeys(["seconds", "data_wait_seconds", "tokens_per_second"], 0)
    return [record | timed for record in read_metrics(run, split)]


def read_dashboard_losses(run):
    [log] = (run / "visualdl").iterdir()
    return LogReader(file_path=str(log)).get_data("scalar", "train/loss")


def assert_identical_checkpoints(actual, expected):
    for filename in ("model.safetensors", "optimizer.safetensors"):
        np.testing.assert_equal(load_file(actual / filename), load_file(expected / filename))
