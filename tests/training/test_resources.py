"""A run's use of memory, disk and sockets, each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import SMALL, write_json
from training_helpers import assert_identical_checkpoints, format_flags, list_saved_steps

import ernie_mt
from ernie_mt.checkpoint.checksums import find_checksum_error
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.distributed.launcher import build_launcher_command

PRINT_PEAK_MEMORY = """
import resource, sys, ernie_mt

class MemoryProbe(ernie_mt.Callback):
    def on_step_end(self, trainer):
        if trainer.state.step in (100, 300):
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)

ernie_mt.train(corpus=sys.argv[1], out=sys.argv[2], model="modern-tiny", task_group_json="bert",
               num_train_steps=300, skip_steps=50, valid_tokens=1, threads=1,
               callbacks=[MemoryProbe()])
"""
PRINT_OPEN_FILES = """
import json, os, sys, ernie_mt

class DescriptorProbe(ernie_mt.Callback):
    def on_save(self, trainer, checkpoint):
        print(json.dumps([os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]))

ernie_mt.train(**json.loads(sys.argv[1]), callbacks=[DescriptorProbe()])
"""
# The limit is set after Paddle has been imported, 2 GiB above what is mapped by then.
RUN_WITH_MEMORY_LIMIT = """
import resource, sys, ernie_mt.commands.train
from ernie_mt.cli import main

mapped_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + 2**31,) * 2)
sys.exit(main())
"""
# Arguments: the disk's size, its mount point, where to copy it before it is unmounted, a command.
RUN_ON_SMALL_DISK = """
mount -t tmpfs -o size="$1" none "$2" || exit
"${@:4}"
status=$?
cp -aT "$2" "$3"
exit $status
"""


def run_command(*arguments, timeout=120):
    command = [str(argument) for argument in arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)


@pytest.mark.stress
def test_peak_memory_with_variable_shapes_is_constant(corpus, tmp_path):
    command = [sys.executable, "-c", PRINT_PEAK_MEMORY, corpus.directory, tmp_path]
    process = run_command(*command, timeout=None)
    assert process.returncode == 0, process.stderr
    megabytes_at_100, megabytes_at_300 = map(int, process.stdout.split())
    assert megabytes_at_300 - megabytes_at_100 < 30


def test_train_out_of_memory_suggests_equivalent_batch_settings(fast_settings, tmp_path):
    model_config = write_json(tmp_path / "model.json", SMALL | {"intermediate_size": 65536})
    settings = fast_settings | {"ernie_config_path": model_config, "out": tmp_path / "run"}
    flags = format_flags(settings | {"batch_size": 32768, "micro_batches": 3})
    process = run_command(sys.executable, "-c", RUN_WITH_MEMORY_LIMIT, "train", *flags)
    assert process.returncode == 2, process.stderr
    assert "out of memory" in process.stderr
    assert "--batch_size 16384 --micro_batches 6" in process.stderr


@pytest.fixture
def oversized_settings(corpus, tmp_path):
    """One of the activations of the default micro-batch, 8,192 tokens, takes 256 MiB."""
    model_config = write_json(tmp_path / "model.json", SMALL | {"intermediate_size": 8192})
    settings = {"corpus": corpus.directory, "ernie_config_path": model_config, "threads": 1}
    return settings | {"task_group_json": "mlm", "max_seq_len": 32, "valid_tokens": 1}


def read_batch_sizes(run):
    settings = ModelDirectory(run).training_state.settings
    return settings["batch_size"], settings["micro_batches"]


@pytest.mark.slow
def test_train_out_of_memory_with_default_sizes_splits_the_micro_batch(
    oversized_settings, tmp_path
):
    run, expected = tmp_path / "run", tmp_path / "expected"
    flags = format_flags(oversized_settings | {"out": run, "num_train_steps": 1})
    process = run_command(sys.executable, "-c", RUN_WITH_MEMORY_LIMIT, "train", *flags)
    assert process.returncode == 0, process.stderr
    assert "Out of memory with batch_size 8192" in process.stderr
    batch_size, micro_batches = read_batch_sizes(run)
    assert micro_batches > 1
    assert batch_size * micro_batches == 8192

    settings = oversized_settings | {"num_train_steps": 2}
    ernie_mt.train(**settings, out=run)
    ernie_mt.train(**settings, batch_size=batch_size, micro_batches=micro_batches, out=expected)
    assert_identical_checkpoints(run / "step_2", expected / "step_2")


@pytest.mark.stress
def test_train_out_of_memory_on_two_ranks_splits_the_micro_batch_on_both(
    oversized_settings, tmp_path
):
    (script := tmp_path / "script.py").write_text(RUN_WITH_MEMORY_LIMIT)
    flags = format_flags(oversized_settings | {"out": tmp_path / "run", "num_train_steps": 1})
    launcher = build_launcher_command(tmp_path / "logs", 2)
    process = run_command(*launcher, sys.executable, script, "train", *flags, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    batch_size, micro_batches = read_batch_sizes(tmp_path / "run")
    assert micro_batches > 2
    assert batch_size * micro_batches == 2 * 8192
    state = ModelDirectory(tmp_path / "run").training_state
    assert state.tokens == pytest.approx(2 * 8192, rel=0.02)


def test_train_on_full_disk_fails_with_earlier_checkpoints_valid(
    fast_settings, trained_run, tmp_path
):
    disk, snapshot = tmp_path / "disk", tmp_path / "snapshot"
    disk.mkdir()
    size = int(2.5 * sum(path.stat().st_size for path in (trained_run / "step_6").iterdir()))
    wrapper = ["unshare", "-rm", "bash", "-c", RUN_ON_SMALL_DISK, "-", size, disk, snapshot]
    if not shutil.which("unshare") or run_command(*wrapper, "true").returncode:
        pytest.skip("this system cannot mount a tmpfs in a user namespace")
    flags = format_flags(fast_settings | {"out": disk, "save_steps": 1})
    process = run_command(*wrapper, sys.executable, "-m", "ernie_mt", "train", *flags)
    assert process.returncode == 2, process.stderr
    assert "No space left" in process.stderr
    assert "Traceback" not in process.stderr
    assert list_saved_steps(snapshot) == [1, 2]
    assert not any(map(find_checksum_error, snapshot.glob("step_*")))
    assert not list(snapshot.glob(".*.partial"))


def test_train_on_one_rank_opens_no_socket(fast_settings, tmp_path):
    settings = json.dumps(fast_settings | {"out": tmp_path}, default=str)
    process = run_command(sys.executable, "-c", PRINT_OPEN_FILES, settings)
    assert process.returncode == 0, process.stderr
    paths = json.loads(process.stdout)
    assert any(path.endswith(".lock") for path in paths), "the run's own files must be listed"
    assert not [path for path in paths if "socket:" in path]
