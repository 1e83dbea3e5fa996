"""Checkpoints are written while training goes on."""

import errno
import os
import signal
import subprocess
import sys
import threading

import pytest
from training_helpers import assert_identical_checkpoints, list_saved_steps

import ernie_mt
from ernie_mt.checkpoint.checksums import find_checksum_error
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.distributed.launcher import build_launcher_command
from ernie_mt.training import checkpointing

# The second checkpoint fails on rank 1 alone.
FAIL_ON_ONE_RANK = """
import errno, ernie_mt
from ernie_mt.training import checkpointing

write_tensors = checkpointing.write_tensors

def write_or_fail(path, tensors):
    if path.name == "optimizer-1.safetensors" and "step_4" in str(path):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))
    return write_tensors(path, tensors)

checkpointing.write_tensors = write_or_fail
ernie_mt.train(**{settings}, shard_optimizer=True, save_steps=2)
"""


class WriteGate(ernie_mt.Callback):
    """Blocks the write of `blocked_step` until the end of `release_step`, and lists each save."""

    def __init__(self, monkeypatch, blocked_step, release_step):
        self.release_step, self.release = release_step, threading.Event()
        self.saves, self.listings, self.history = [], {}, []
        write_tensors = checkpointing.write_tensors

        def write_when_released(path, tensors):
            assert f"step_{blocked_step}." not in str(path) or self.release.wait(60)
            return write_tensors(path, tensors)

        monkeypatch.setattr(checkpointing, "write_tensors", write_when_released)

    def on_step_end(self, trainer):
        self.history.append(trainer.state.step)
        self.listings[trainer.state.step] = list_saved_steps(trainer.run_directory.path)
        if trainer.state.step == self.release_step:
            self.release.set()

    def on_save(self, trainer, checkpoint):
        assert threading.current_thread() is threading.main_thread()
        assert not find_checksum_error(checkpoint)
        self.saves.append((checkpoint.name, list_saved_steps(checkpoint.parent)))

    def state_dict(self):
        return {"history": self.history}


def test_blocked_write_stores_its_own_step_while_training_goes_on(
    fast_settings, monkeypatch, tmp_path
):
    settings = fast_settings | {"lr_scheduler": "noam_decay", "keep_checkpoints": 0}
    ernie_mt.train(**settings | {"num_train_steps": 3}, out=tmp_path / "expected")
    gate = WriteGate(monkeypatch, blocked_step=3, release_step=6)
    ernie_mt.train(**settings, save_steps=3, out=tmp_path / "run", callbacks=[gate])
    assert gate.listings[6] == []
    assert gate.saves == [("step_3", [3]), ("step_6", [3, 6])]
    assert_identical_checkpoints(tmp_path / "run/step_3", tmp_path / "expected/step_3")
    state = ModelDirectory(tmp_path / "run/step_3").training_state
    assert state.callbacks["WriteGate"] == {"history": [1, 2, 3]}


def test_old_checkpoint_stays_until_the_new_one_is_complete(fast_settings, monkeypatch, tmp_path):
    gate = WriteGate(monkeypatch, blocked_step=4, release_step=6)
    settings = {"save_steps": 2, "keep_checkpoints": 1, "out": tmp_path}
    ernie_mt.train(**fast_settings, **settings, callbacks=[gate])
    assert gate.listings[5] == gate.listings[6] == [2]
    assert gate.saves == [("step_2", [2]), ("step_4", [4]), ("step_6", [6])]


def test_pruning_keeps_the_best_step_of_the_completed_checkpoint(
    fast_settings, monkeypatch, tmp_path
):
    """Step 4 is written while step 6 becomes best. A resume from step 4 needs step 3."""
    gate = WriteGate(monkeypatch, blocked_step=4, release_step=6)
    settings = {"save_steps": 4, "validation_steps": 3, "keep_checkpoints": 1, "out": tmp_path}
    ernie_mt.train(**fast_settings, **settings, keep_best="lm_loss", callbacks=[gate])
    assert gate.saves[-2:] == [("step_4", [3, 4]), ("step_6", [6])]


def test_stop_signal_waits_for_both_checkpoints(fast_settings, monkeypatch, tmp_path):
    class Terminate(ernie_mt.Callback):
        def on_step_end(self, trainer):
            if trainer.state.step == 3:
                os.kill(os.getpid(), signal.SIGTERM)

    gate = WriteGate(monkeypatch, blocked_step=2, release_step=3)
    with pytest.raises(ernie_mt.Stopped, match="step_3"):
        ernie_mt.train(**fast_settings, save_steps=2, out=tmp_path, callbacks=[gate, Terminate()])
    assert gate.saves == [("step_2", [2]), ("step_3", [2, 3])]


def test_error_in_training_completes_the_checkpoint_in_progress(
    fast_settings, monkeypatch, tmp_path
):
    class Failing(ernie_mt.Callback):
        def on_step_end(self, trainer):
            if trainer.state.step == 3:
                raise ZeroDivisionError

    gate = WriteGate(monkeypatch, blocked_step=2, release_step=3)
    with pytest.raises(ZeroDivisionError):
        ernie_mt.train(**fast_settings, save_steps=2, out=tmp_path, callbacks=[gate, Failing()])
    assert not find_checksum_error(tmp_path / "step_2")


def test_failed_write_ends_the_run_before_the_next_save(fast_settings, monkeypatch, tmp_path):
    def fail_to_write(path, tensors):
        raise OSError(errno.EIO, "Input/output error", str(path))

    class SaveOnce(ernie_mt.Callback):
        def on_step_end(self, trainer):
            self.step = trainer.state.step
            if self.step == 1:
                trainer.request_save()

    monkeypatch.setattr(checkpointing, "write_tensors", fail_to_write)
    callback = SaveOnce()
    with pytest.raises(OSError, match="Input/output error"):
        ernie_mt.train(
            **fast_settings | {"num_train_steps": 400}, out=tmp_path, callbacks=[callback]
        )
    assert callback.step < 400
    assert not list(tmp_path.glob("*step_*"))


@pytest.mark.slow
def test_failed_write_on_one_rank_commits_nothing(fast_settings, tmp_path):
    run = tmp_path / "run"
    settings = {name: str(value) for name, value in (fast_settings | {"out": run}).items()}
    (script := tmp_path / "script.py").write_text(FAIL_ON_ONE_RANK.format(settings=settings))
    command = [*build_launcher_command(tmp_path / "logs", 2), sys.executable, script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode != 0
    assert "No space left" in process.stdout + process.stderr
    assert list_saved_steps(run) == [2]
    assert not find_checksum_error(run / "step_2")
