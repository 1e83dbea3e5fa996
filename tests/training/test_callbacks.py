"""Users' callbacks, early stopping, and TensorBoard."""

import json
import logging
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import read_metrics
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ernie_mt
from ernie_mt.distributed.launcher import build_launcher_command


class Recorder(ernie_mt.Callback):
    def __init__(self, stop_step=None):
        self.events, self.records, self.step_count, self.stop_step = [], [], 0, stop_step

    def on_train_begin(self, trainer):
        self.events.append(("begin", trainer.state.step))

    def on_step_end(self, trainer):
        self.step_count += 1
        if trainer.state.step == self.stop_step:
            trainer.request_stop()

    def on_log(self, trainer, record):
        self.records.append(record)

    def on_evaluate(self, trainer, metrics):
        self.events.append(("evaluate", metrics["step"]))

    def on_save(self, trainer, checkpoint):
        self.events.append(("save", checkpoint.name))

    def on_train_end(self, trainer):
        self.events.append(("end", trainer.state.step))

    def close(self):
        self.events.append("close")

    def state_dict(self):
        return {"step_count": self.step_count}

    def load_state_dict(self, state):
        self.step_count = state["step_count"]


@pytest.fixture(scope="module")
def stopped_run(fast_settings, tmp_path_factory):
    """A run that a callback stops at step 3, between two logged steps, and that then resumes."""
    out = tmp_path_factory.mktemp("stopped")
    settings = fast_settings | {"skip_steps": 2, "validation_steps": 2, "out": out}
    first, second = Recorder(stop_step=3), Recorder()
    result = ernie_mt.train(**settings, callbacks=[first])
    ernie_mt.train(**settings, callbacks=[second], tensorboard=True)
    return out, result, first, second


def test_hooks_run_in_order(stopped_run):
    *_, first, second = stopped_run
    assert first.events == [("begin", 0), ("evaluate", 2), ("save", "step_3"), ("end", 3), "close"]
    assert second.events == [
        *[("begin", 3), ("evaluate", 4), ("evaluate", 6), ("save", "step_6"), ("end", 6), "close"]
    ]


def test_on_log_receives_each_line_of_the_metrics_file(stopped_run):
    out, _, first, second = stopped_run
    lines = (out / "metrics.jsonl").read_text().splitlines()
    assert first.records + second.records == list(map(json.loads, lines))


def test_stop_between_validations_reports_no_metrics_of_other_weights(stopped_run):
    out, result, *_ = stopped_run
    assert result == {"step": 3, "out": str(out), "model": str(out / "step_3")}


def test_stopped_run_resumes_to_the_weights_of_an_unbroken_one(stopped_run, trained_run):
    weights = (load_file(run / "step_6/model.safetensors") for run in (stopped_run[0], trained_run))
    np.testing.assert_equal(*weights)


def test_callback_state_is_restored_on_resume(stopped_run):
    assert stopped_run[3].step_count == 6


def test_tensorboard_shows_the_whole_run_when_enabled_on_resume(stopped_run):
    out = stopped_run[0]
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("valid/lm_loss")
    expected = {row["step"]: row["lm_loss"] for row in read_metrics(out, "valid")}
    assert [event.step for event in events] == [2, 4, 6]
    assert {event.step: event.value for event in events} == pytest.approx(expected)


def test_error_in_a_callback_closes_all_callbacks(fast_settings, tmp_path):
    class Failing(ernie_mt.Callback):
        def on_step_end(self, trainer):
            raise ZeroDivisionError

    recorder = Recorder()
    with pytest.raises(ZeroDivisionError):
        ernie_mt.train(**fast_settings, out=tmp_path, callbacks=[Failing(), recorder])
    assert recorder.events == [("begin", 0), "close"]


@pytest.mark.parametrize(
    "keywords", [{"callbacks": [Recorder]}, {"callbacks": [Recorder()], "nproc": 2}]
)
def test_unusable_callbacks_are_rejected(keywords, fast_settings, tmp_path):
    with pytest.raises(ernie_mt.ConfigError, match="callbacks"):
        ernie_mt.train(**fast_settings, **keywords, out=tmp_path)


def test_callback_state_that_is_not_json_is_rejected_before_training(fast_settings, tmp_path):
    recorder = Recorder()
    recorder.step_count = {1, 2}
    with pytest.raises(ernie_mt.ConfigError, match="Recorder"):
        ernie_mt.train(**fast_settings, out=tmp_path, callbacks=[recorder])
    assert not recorder.records


@pytest.fixture
def stalled_settings(fast_settings, tmp_path):
    """With a learning rate of 0, no validation improves on step 0."""
    updates = {"learning_rate": 0, "num_train_steps": 50, "validation_steps": 2, "out": tmp_path}
    return fast_settings | updates | {"early_stopping": 2}


def test_early_stopping_ends_the_run_after_its_limit(stalled_settings, tmp_path):
    assert ernie_mt.train(**stalled_settings)["step"] == 4
    assert [row["step"] for row in read_metrics(tmp_path, "valid")] == [0, 2, 4]


def test_early_stopped_run_is_finished_until_its_limit_is_raised(stalled_settings):
    result = ernie_mt.train(**stalled_settings)
    assert ernie_mt.train(**stalled_settings) == result
    with pytest.raises(ernie_mt.ResumeError, match="--early_stopping"):
        ernie_mt.train(**stalled_settings | {"learning_rate": 1e-3})
    assert ernie_mt.train(**stalled_settings | {"early_stopping": 3})["step"] == 6


def test_early_stopping_lets_an_improving_run_finish(fast_settings, tmp_path):
    settings = {"keep_best": "lm_loss", "early_stopping": 1, "validation_steps": 2}
    result = ernie_mt.train(**fast_settings, **settings, out=tmp_path)
    assert (result["step"], result["best_step"]) == (6, 6)


def test_messages_reach_a_handler_of_the_package_logger(
    text_file, tokenizer_directory, tmp_path, caplog
):
    with caplog.at_level(logging.INFO, "ernie_mt"):
        ernie_mt.prepare(text_file, tokenizer_directory, tmp_path)
    assert any(record.name == "ernie_mt.corpus.builder.statistics" for record in caplog.records)


@pytest.mark.parametrize(
    ("setup", "expected_count"),
    [("", 1), ("logging.basicConfig()", 1), ("logging.getLogger('ernie_mt').setLevel('ERROR')", 0)],
)
def test_message_is_printed_once_unless_silenced(setup, expected_count):
    code = (
        f"import logging\n{setup}\nimport ernie_mt\nlogging.getLogger('ernie_mt.x').info('hello')"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stderr.count("hello") == expected_count


@pytest.mark.slow
def test_stop_requested_on_one_rank_stops_all_at_one_step(fast_settings, tmp_path):
    settings = {name: str(value) for name, value in fast_settings.items()}
    settings |= {"num_train_steps": 1000, "out": str(tmp_path / "run")}
    (tmp_path / "script.py").write_text(
        "import ernie_mt\n"
        "class Stop(ernie_mt.Callback):\n"
        "    def on_step_end(self, trainer):\n"
        "        if trainer.state.step == 2 and not trainer.is_main_process:\n"
        "            trainer.request_stop()\n"
        f"assert ernie_mt.train(**{settings}, callbacks=[Stop()])['step'] == 2\n"
    )
    command = [
        *build_launcher_command(tmp_path / "logs", 2),
        sys.executable,
        tmp_path / "script.py",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [path.name for path in (tmp_path / "run").glob("step_*")] == ["step_2"]
