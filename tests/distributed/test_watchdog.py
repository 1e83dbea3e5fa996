"""The watchdog, on two processes that stand in for ranks, and in a real run."""

import os
import signal
import socket
import subprocess
import sys

import pytest

import ernie_mt
from ernie_mt.distributed.watchdog import read_hang_timeout
from ernie_mt.utils.errors import ConfigError, JobError

TIMEOUT = 4
RANK_SCRIPT = """
import ctypes, socket, sys
from ernie_mt.distributed.watchdog import Watchdog

hold_gil = ctypes.PyDLL(None).sleep
rank, timeout, descriptor = map(int, sys.argv[1:4])
with Watchdog(rank, timeout, {1 - rank: socket.socket(fileno=descriptor)}) as watchdog:
    exec(sys.argv[4])
"""
HUNG_STEP = "watchdog.restart_step_timer(); hold_gil(60)"
# Validation and saving outlast the timeout, rank 0's saving also gloo's, and step 9 hangs.
DELAY_PLUGIN = """
import time
from ernie_mt import Trainer

def add_delay(name, step, seconds_by_rank):
    method = getattr(Trainer, name)

    def call_method(trainer, *arguments):
        result = method(trainer, *arguments)
        if trainer.state.step == step:
            time.sleep(seconds_by_rank[trainer.process_group.rank_info.rank])
        return result

    setattr(Trainer, name, call_method)

add_delay("evaluate", 5, [13, 13])
add_delay("state_dict", 3, [35, 0])
add_delay("train_step", 9, [200, 200])
"""


@pytest.fixture
def start_ranks():
    processes = []

    def start(*code_by_rank, timeout=TIMEOUT):
        for rank, (code, peer) in enumerate(zip(code_by_rank, socket.socketpair(), strict=True)):
            with peer:
                arguments = map(str, [rank, timeout, peer.fileno(), code])
                command = [sys.executable, "-c", RANK_SCRIPT, *arguments]
                options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
                processes.append(subprocess.Popen(command, pass_fds=[peer.fileno()], **options))
        return processes

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def assert_killed(process, reason):
    assert reason in process.communicate(timeout=50)[1]
    assert process.returncode == -signal.SIGKILL


def test_step_that_hangs_on_all_ranks_with_the_gil_held_is_killed(start_ranks):
    first, _ = start_ranks(HUNG_STEP, HUNG_STEP)
    assert_killed(first, f"no rank has finished a step for {TIMEOUT} s")


@pytest.mark.parametrize("frozen_rank", [0, 1])
def test_frozen_peer_is_detected_outside_a_step(frozen_rank, start_ranks):
    processes = start_ranks("hold_gil(60)", "hold_gil(60)")
    os.killpg(processes[frozen_rank].pid, signal.SIGSTOP)
    assert_killed(processes[1 - frozen_rank], f"rank {frozen_rank} has sent no heartbeat")


@pytest.mark.slow
def test_crashed_peer_is_detected_before_the_timeout(start_ranks):
    first, _ = start_ranks("hold_gil(60)", "1 / 0", timeout=600)
    assert_killed(first, "rank 1 has exited with an error")


@pytest.mark.slow
@pytest.mark.parametrize(
    "code_by_rank",
    [
        pytest.param(("watchdog.restart_step_timer(); hold_gil(12)", "hold_gil(12)"), id="1 busy"),
        pytest.param(("hold_gil(12)", "watchdog.restart_step_timer(); hold_gil(12)"), id="0 busy"),
        pytest.param(("hold_gil(12)", "pass"), id="1 finished"),
        pytest.param(
            ("for _ in range(6): watchdog.restart_step_timer(); hold_gil(2)",) * 2, id="stepping"
        ),
    ],
)
def test_healthy_ranks_outlive_the_timeout(code_by_rank, start_ranks):
    assert [process.wait(50) for process in start_ranks(*code_by_rank, timeout=7)] == [0, 0]


@pytest.mark.stress
def test_train_survives_slow_validation_and_saving_but_not_a_hung_step(
    fast_settings, tmp_path, monkeypatch
):
    monkeypatch.setenv("ERNIE_MT_HANG_TIMEOUT", "10")
    (tmp_path / "plugin.py").write_text(DELAY_PLUGIN)
    settings = fast_settings | {"plugin": tmp_path / "plugin.py", "out": tmp_path / "run"}
    settings |= {"num_train_steps": 9, "save_steps": 3, "validation_steps": 5}
    with pytest.raises(JobError, match="killed rank 0: no rank has finished a step for 10 s"):
        ernie_mt.train(**settings, nproc=2)
    assert (tmp_path / "run/step_6").exists()


def test_hang_timeout_below_the_minimum_raises(monkeypatch):
    monkeypatch.setenv("ERNIE_MT_HANG_TIMEOUT", "0")
    with pytest.raises(ConfigError, match=r"ERNIE_MT_HANG_TIMEOUT is '0'.*10"):
        read_hang_timeout()
