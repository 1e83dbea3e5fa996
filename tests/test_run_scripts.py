"""The launch scripts, with stubs. benchmarks/slurm.py runs them on a real Slurm."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT

SCRIPTS = ROOT / "run_scripts"
SLURM_STUBS = {
    "scontrol": """case $2 in
        hostnames) echo first; echo second ;;
        node) echo "NodeName=first NodeAddr=first-ib" ;;
        job) echo "JobState=$(cat state) PreemptTime=$PREEMPT_TIME" ;;
        config) echo "SlurmdTimeout           = 0 sec" ;;
    esac""",
    # Like the real one, it does not let the step save if it gets SIGTERM itself.
    "srun": """[[ $* == *getent* ]] && echo "10.0.0.1 STREAM first-ib" && exit
        [[ $1 == true ]] && exit "${PROBE_STATUS:-0}"
        while [[ $1 == --* ]]; do shift; done
        SLURM_NODEID=1 "$@" & echo $! >step_pid
        trap 'echo aborted >>calls' TERM; wait $!""",
    "squeue": "echo bash",
    "scancel": 'kill -TERM "$(cat step_pid)"',
    "ernie-mt": """echo "node $NODE_RANK of $NNODES at $MASTER" >>calls
        [[ $EXIT_STATUS ]] && exit "$EXIT_STATUS"
        trap 'sleep 0.3; echo saved >>calls; exit 143' TERM; touch started
        while :; do sleep 0.05; done""",
}


def start_script(script, stubs, directory, **variables):
    """`stubs` maps commands to their shell code. Each logs its arguments to `calls`."""
    for name, code in stubs.items():
        (directory / name).write_text(f'#!/usr/bin/env bash\necho "{name} $*" >>calls\n{code}\n')
        (directory / name).chmod(0o755)
    variables |= {"PATH": f"{directory}:{os.environ['PATH']}", "TMPDIR": str(directory)}
    environment = os.environ | variables | {"RESTART_SECONDS": "0"}
    return subprocess.Popen([SCRIPTS / script, "--corpus", "a b"], cwd=directory, env=environment)


def read_calls(directory):
    return (directory / "calls").read_text().splitlines()


@pytest.mark.parametrize(
    ("code", "expected_status", "attempt_count"),
    [
        pytest.param("exit 1", 1, 3, id="always crashes"),
        pytest.param("(($(wc -l <calls) > 1))", 0, 2, id="crashes once"),
        pytest.param("exit 2", 2, 1, id="invalid input"),
        pytest.param("exit 143", 143, 1, id="terminated"),
    ],
)
def test_train_node_restarts_only_crashes_up_to_the_limit(
    code, expected_status, attempt_count, tmp_path
):
    variables = {"MAX_RESTARTS": "2", "CUDA_VISIBLE_DEVICES": "0,3"}
    process = start_script("train_node.sh", {"ernie-mt": code}, tmp_path, **variables)
    assert process.wait(20) == expected_status
    assert read_calls(tmp_path) == ["ernie-mt train --corpus a b --nproc 2"] * attempt_count


def test_restart_script_with_overwrite_fails(tmp_path):
    command = [sys.executable, "-m", "ernie_mt", "train", "--corpus", "a.txt", "--overwrite"]
    process = subprocess.run(
        [SCRIPTS / "restart.sh", *command], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 2
    assert "--overwrite, every restart" in process.stderr


def start_slurm_job(directory, **variables):
    """Return the batch script's process, once it has started training or has exited."""
    (directory / "state").write_text("RUNNING")
    variables |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "list", "SLURM_SUBMIT_DIR": str(ROOT)}
    process = start_script("train_slurm.sh", SLURM_STUBS, directory, NPROC="8", **variables)
    while not (directory / "started").exists() and process.poll() is None:
        time.sleep(0.02)
    return process


def list_events(directory):
    prefixes = ("node", "saved", "aborted", "scontrol requeue", "scontrol show config")
    return [call for call in read_calls(directory) if call.startswith(prefixes)]


LAUNCH, REQUEUE = "node 1 of 2 at 10.0.0.1:29600", "scontrol requeue 7"


def test_slurm_job_at_time_limit_saves_then_requeues(tmp_path):
    job = start_slurm_job(tmp_path)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(20) == 143
    assert list_events(tmp_path) == [LAUNCH, "saved", REQUEUE]


@pytest.mark.parametrize(
    ("preempt_time", "state", "last_events"),
    [
        pytest.param("2027-01-01T00:00:00", "RUNNING", [REQUEUE], id="preempted with GraceTime"),
        pytest.param("2027-01-01T00:00:00", "COMPLETING", [], id="cancelled during GraceTime"),
        pytest.param("None", "RUNNING", [], id="scancel --signal=TERM"),
    ],
)
def test_slurm_job_whose_step_is_signalled_requeues_only_if_preempted(
    preempt_time, state, last_events, tmp_path
):
    job = start_slurm_job(tmp_path, PREEMPT_TIME=preempt_time)
    (tmp_path / "state").write_text(state)
    os.kill(int((tmp_path / "step_pid").read_text()), signal.SIGTERM)
    assert job.wait(20) == 143
    assert list_events(tmp_path) == [LAUNCH, "saved", *last_events]


@pytest.mark.parametrize(
    ("status", "probe_status", "expected_events"),
    [
        pytest.param(2, 0, [LAUNCH], id="invalid input"),
        pytest.param(1, 0, [LAUNCH] * 2, id="crash"),
        pytest.param(1, 1, [LAUNCH, LAUNCH, "scontrol show config"], id="waits for a lost node"),
    ],
)
def test_slurm_job_restarts_only_crashes(status, probe_status, expected_events, tmp_path):
    variables = {"EXIT_STATUS": str(status), "PROBE_STATUS": str(probe_status)}
    assert start_slurm_job(tmp_path, MAX_RESTARTS="1", **variables).wait(20) == status
    assert list_events(tmp_path) == expected_events
