"""Several ranks as real processes under Paddle's launcher, on loopback only."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import ROOT, make_documents, read_metrics, run_cli, write_json, write_jsonl
from safetensors.numpy import load_file
from training_helpers import format_flags

import ernie_mt
from ernie_mt import ConfigError, InputError
from ernie_mt.backend import gpu
from ernie_mt.distributed.launcher import build_launcher_command

ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "GLOO_SOCKET_IFNAME": "lo",
}
TRAIN_COMMAND = [sys.executable, "-m", "ernie_mt", "train"]
# Its label is out of range on rank 1 only.
RANK_LABEL_PLUGIN = """
import os
from ernie_mt.tasks import Example, Task, register

@register("rank_label")
class RankLabel(Task):
    num_labels = 2

    def example(self, passage, *arguments):
        return Example([passage.span], 7 * int(os.environ.get("PADDLE_TRAINER_ID", 0)))
"""


def run_on_loopback(script, cwd):
    """Run a shell script, if the system allows it in a network namespace with only loopback."""
    isolated_shell = ["unshare", "-rn", "bash", "-c"]
    try:
        subprocess.run([*isolated_shell, "ip link set lo up"], check=True, capture_output=True)
        command = [*isolated_shell, f"ip link set lo up\n{script}"]
    except (OSError, subprocess.CalledProcessError):
        command = ["bash", "-c", script]
    environment = ENVIRONMENT | {"TMPDIR": str(cwd)}
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )


def train_on_two_nodes(settings, cwd):
    node = shlex.join([str(ROOT / "run_scripts/train_nodes.sh"), *format_flags(settings)])
    script = f"""
        export MASTER=localhost:29611 NNODES=2 NPROC=1 MAX_RESTARTS=0
        NODE_RANK=0 {node} &
        NODE_RANK=1 {node}
        status=$?; wait; exit $status
    """
    return run_on_loopback(script, cwd)


@pytest.fixture(scope="module", params=["adamw", "muon"])
def run_settings(request, fast_settings):
    """The schedule does not depend on the length, so a run can be trained in parts."""
    overrides = {"micro_batches": 4, "num_train_steps": 12, "lr_scheduler": "noam_decay"}
    return fast_settings | overrides | {"optimizer": request.param}


@pytest.fixture(scope="module")
def single_rank_run(run_settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("single_rank")
    ernie_mt.train(**run_settings, out=run)
    return run


def assert_runs_close(actual_run, expected_run):
    """Compare the final weights, all training records and the last validation."""
    expected_weights = load_file(expected_run / "step_12/model.safetensors")
    for name, weight in load_file(actual_run / "step_12/model.safetensors").items():
        np.testing.assert_allclose(weight, expected_weights[name], rtol=0, atol=1e-4, err_msg=name)
    actual_records = read_metrics(actual_run, "train") + read_metrics(actual_run, "valid")[-1:]
    expected_records = read_metrics(expected_run, "train") + read_metrics(expected_run, "valid")
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert actual.keys() == expected.keys()
        for name in actual:
            if not name.endswith(("seconds", "second", "acc")):
                assert actual[name] == pytest.approx(expected[name], abs=1e-4), name


@pytest.mark.parametrize(
    ("run_settings", "is_sharded"), [("adamw", False), ("muon", True)], indirect=["run_settings"]
)
def test_train_on_two_ranks_matches_single_rank(
    run_settings, is_sharded, single_rank_run, tmp_path
):
    ernie_mt.train(**run_settings, nproc=2, shard_optimizer=is_sharded, out=tmp_path)
    assert_runs_close(tmp_path, single_rank_run)


@pytest.fixture(scope="module")
def resized_run(run_settings, tmp_path_factory):
    """Four steps each on two sharded ranks, on one rank, and on two with loader workers."""
    run = tmp_path_factory.mktemp("resized")
    for overrides in (
        {"num_train_steps": 4, "nproc": 2, "shard_optimizer": True},
        {"num_train_steps": 8},
        {"num_train_steps": 12, "nproc": 2, "loader_workers": 2},
    ):
        result = ernie_mt.train(**run_settings | overrides, out=run)
        assert result["step"] == overrides["num_train_steps"]
    return run


@pytest.mark.slow
def test_resume_with_changed_world_size_matches_single_rank(resized_run, single_rank_run):
    assert_runs_close(resized_run, single_rank_run)


@pytest.mark.slow
def test_sharded_checkpoint_has_disjoint_optimizer_files(resized_run):
    first, second = map(load_file, (resized_run / "step_4").glob("optimizer*"))
    assert first.keys().isdisjoint(second)


@pytest.mark.slow
@pytest.mark.parametrize("run_settings", ["muon"], indirect=True)
def test_train_on_two_nodes_matches_single_rank(run_settings, single_rank_run, tmp_path):
    process = train_on_two_nodes(run_settings | {"out": "run"}, tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert_runs_close(tmp_path / "run", single_rank_run)


@pytest.fixture(scope="module")
def raw_text_job(text_file, tmp_path_factory):
    """The working directory and the process of a two-node job, which rejects unprepared text."""
    directory = tmp_path_factory.mktemp("raw_text")
    return directory, train_on_two_nodes({"corpus": text_file, "out": "run"}, directory)


@pytest.mark.slow
def test_raw_text_on_two_nodes_fails_with_working_prepare_commands(raw_text_job):
    directory, process = raw_text_job
    assert process.returncode == 2
    assert not (directory / "run").exists()
    commands = process.stderr.partition("is prepared; run `")[2].partition("`")[0]
    subprocess.run(commands, shell=True, check=True, cwd=directory, env=ENVIRONMENT)
    assert (directory / "corpus/corpus.json").exists()


@pytest.mark.slow
def test_launcher_log_directories_on_two_nodes_are_removed(raw_text_job):
    directory, _ = raw_text_job
    assert not list(directory.glob("ernie-mt-*"))


@pytest.mark.slow
def test_node_whose_peer_never_joins_fails_with_a_restartable_status(fast_settings, tmp_path):
    code = "from ernie_mt import cli; from ernie_mt.distributed import launcher; "
    code += "launcher.CONNECT_TIMEOUT_SECONDS = 1; exit(cli.main())"
    command = shlex.join([sys.executable, "-c", code, "train", *format_flags(fast_settings)])
    variables = "ERNIE_MT_MULTI_NODE=1 MASTER=localhost:29612 NNODES=2 NODE_RANK=0"
    process = run_on_loopback(f"{variables} {command}", tmp_path)
    assert process.returncode == 1
    assert "the other nodes did not join within 1 s" in process.stderr


@pytest.fixture(scope="module")
def overflowing_run(fast_settings, tmp_path_factory):
    """The settings and the process of a two-rank run on raw text, whose first steps overflow."""
    directory = tmp_path_factory.mktemp("overflowing")
    settings = fast_settings | {"corpus": write_jsonl(directory / "text.jsonl", make_documents(60))}
    settings |= {"out": directory / "run", "micro_batches": 2, "shard_optimizer": True}
    settings |= {"use_dynamic_loss_scaling": True}
    settings |= {"init_loss_scaling": 2.0**127, "decr_ratio": 2.0**-117}
    process = run_cli("train", *format_flags(settings), "--nproc", 2, "--json")
    assert process.returncode == 0, process.stderr
    return settings, process


@pytest.mark.slow
def test_nproc_shows_the_run_summary_without_launcher_output(overflowing_run):
    _, process = overflowing_run
    assert "2 × CPU, float32" in process.stderr
    assert "LAUNCH" not in process.stderr


@pytest.mark.slow
def test_loss_scaling_on_two_ranks_skips_the_overflowed_steps(overflowing_run):
    settings, _ = overflowing_run
    records = read_metrics(settings["out"], "train")
    assert [record["skipped_steps"] for record in records] == [1, 2, 2, 2, 2, 2]
    assert ["grad_norm" in record for record in records] == [False] * 2 + [True] * 4


@pytest.mark.slow
def test_loss_scaling_on_two_ranks_matches_single_rank(overflowing_run, tmp_path):
    settings, process = overflowing_run
    expected = ernie_mt.train(**settings | {"out": tmp_path})["loss"]
    assert json.loads(process.stdout)["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def failing_rank_flags(fast_settings, tmp_path):
    (tmp_path / "plugin.py").write_text(RANK_LABEL_PLUGIN)
    group = write_json(tmp_path / "group.json", [{"task_name": "rank_label"}])
    overrides = {"task_group_json": group, "plugin": "plugin.py", "out": "run"}
    return format_flags(fast_settings | overrides)


@pytest.mark.slow
def test_input_error_on_rank_1_reaches_the_console(failing_rank_flags, tmp_path):
    process = run_cli("train", *failing_rank_flags, "--nproc", 2, cwd=tmp_path)
    assert process.returncode == 2
    assert re.search("rank 1: .*rank_label.*label 7", process.stderr)


@pytest.mark.slow
def test_input_error_on_rank_1_is_not_restarted(failing_rank_flags, tmp_path):
    command = shlex.join([str(ROOT / "run_scripts/train_node.sh"), *failing_rank_flags])
    process = run_on_loopback(f"NPROC=2 {command}", tmp_path)
    assert process.returncode == 2
    assert "label 7" in process.stderr
    assert "restarting" not in process.stderr


def test_micro_batches_not_divisible_by_world_size_raises(fast_settings, tmp_path):
    with pytest.raises(ConfigError, match=r"micro_batches=3.*\(2\)"):
        ernie_mt.train(**fast_settings, micro_batches=3, nproc=2, out=tmp_path / "run")


def test_nproc_above_the_gpu_count_raises(fast_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "resolve_use_gpu", lambda _: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 1)
    with pytest.raises(ConfigError, match=r"nproc=2 exceeds .* GPUs \(1\)"):
        ernie_mt.train(**fast_settings, nproc=2, out=tmp_path / "run")


@pytest.mark.slow
def test_cpu_ranks_may_outnumber_the_visible_gpus(fast_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert ernie_mt.train(**fast_settings, nproc=2, use_cuda=False, out=tmp_path)["step"] == 6


def wait_for_first_step(run, process):
    metrics = run / "metrics.jsonl"
    while not (metrics.exists() and metrics.stat().st_size):
        assert process.poll() is None
        time.sleep(0.05)


def find_rank_pid(launcher, rank):
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    variable = f"PADDLE_TRAINER_ID={rank}\0".encode()
    [pid] = (pid for pid in children if variable in Path(f"/proc/{pid}/environ").read_bytes())
    return int(pid)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "signal_number", "expected_status"),
    [
        ("single_process", signal.SIGINT, 130),
        ("nproc_parent", signal.SIGINT, 130),
        ("rank_1", signal.SIGTERM, 143),
        ("launcher", signal.SIGTERM, 15),
    ],
)
def test_repeated_signal_saves_one_resumable_checkpoint(
    target, signal_number, expected_status, fast_settings, tmp_path
):
    run = tmp_path / "run"
    settings = fast_settings | {"out": run, "num_train_steps": 10**6}
    settings |= {"shard_optimizer": True, "micro_batches": 2}
    command = [*TRAIN_COMMAND, *format_flags(settings), "--loader_workers=1"]
    if target == "nproc_parent":
        command.append("--nproc=2")
    elif target != "single_process":
        command = [*build_launcher_command(tmp_path / "logs", 2), *command]
    process = subprocess.Popen(
        command,
        env=ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        wait_for_first_step(run, process)
        with pytest.raises(InputError, match=r"process \d+"):  # It holds the run's lock.
            ernie_mt.train(**settings)
        process_group_id = find_rank_pid(process, 1) if target == "rank_1" else process.pid
        for _ in range(2):
            os.killpg(process_group_id, signal_number)
            time.sleep(0.01)
        assert process.wait(timeout=60) == expected_status
    finally:
        process.kill()
    step = read_metrics(run, "train")[-1]["step"]
    assert [path.name for path in run.glob("step_*")] == [f"step_{step}"]
    assert ernie_mt.train(out=run, num_train_steps=step + 1, loader_workers=0)["step"] == step + 1


@pytest.mark.stress
def test_resume_after_random_sigkills_is_bit_identical(corpus, tmp_path):
    """The script compares the run with an uninterrupted one, and fails on any difference."""
    command = [sys.executable, ROOT / "benchmarks/kills.py", corpus.directory, tmp_path, "3"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "After 3 kill(s)" in process.stdout


@pytest.mark.stress
def test_doctor_on_two_ranks_passes_every_check():
    process = run_cli("doctor", "--nproc", 2, "--json")
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report["ok"]
    assert report["ranks"] == "2 on 1 node(s)"
    for name in ("packed attention", "recompute", "collectives"):
        assert report[name].startswith("ok"), name


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--num_train_steps=1", "--misspelt"])
def test_launcher_logs_after_ranks_start_hold_no_environment(flag, fast_settings, tmp_path):
    flags = format_flags(fast_settings | {"out": tmp_path / "run"})
    command = [*build_launcher_command(tmp_path / "logs", 2), *TRAIN_COMMAND, *flags, flag]
    environment = ENVIRONMENT | {"SERVICE_TOKEN": "a-secret-value"}
    process = subprocess.run(command, env=environment, capture_output=True, timeout=200)
    logs = list((tmp_path / "logs").iterdir())
    # The launcher's status may be that of the rank which it terminated.
    is_rejected = any(b"unknown flag" in path.read_bytes() for path in logs)
    assert bool(process.returncode) == is_rejected == (flag == "--misspelt")
    assert logs
    assert not [path.name for path in logs if b"a-secret-value" in path.read_bytes()]
