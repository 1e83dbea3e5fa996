"""Kills a two-rank run at random times, and compares its result with an uninterrupted run's.

python benchmarks/kills.py CORPUS OUT [KILL_COUNT]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from measuring import ERNIE_MT, format_flags, read_metrics

from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.distributed.launcher import build_launcher_command

MODEL_CONFIG = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
TASK_GROUP = [{"task_name": "mlm"}, {"task_name": "sentence_distance", "contrastive": True}]
SETTINGS = {
    **{"warmup_steps": 5, "learning_rate": 1e-3, "max_seq_len": 64, "batch_size": 256},
    **{"save_steps": 2, "skip_steps": 1, "valid_tokens": 2000},
    **{"shard_optimizer": True, "threads": 1},
}
STEPS_PER_KILL = 12
STARTUP_KILL_PROBABILITY = 0.2
LOG_FILE = "launcher.log"  # Beside the run directories.

Launcher = subprocess.Popen[bytes]


def launch_run(corpus: Path, run: Path, step_count: int) -> Launcher:
    """Start or resume `run` on two ranks."""
    model_config, task_group = run.with_name("model.json"), run.with_name("tasks.json")
    vocab_size = Corpus(corpus).tokenizer.vocab_size
    model_config.write_text(json.dumps(MODEL_CONFIG | {"vocab_size": vocab_size}))
    task_group.write_text(json.dumps(TASK_GROUP))
    settings = SETTINGS | {"corpus": corpus, "out": run, "num_train_steps": step_count}
    settings |= {"ernie_config_path": model_config, "task_group_json": task_group}
    rank_command = [sys.executable, *ERNIE_MT, "train", *format_flags(settings)]
    with run.with_name(LOG_FILE).open("wb") as log:
        return subprocess.Popen(
            [*build_launcher_command(run.with_name("logs"), 2), *rank_command],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=log,
            stderr=log,
        )


def list_rank_pids(launcher: Launcher) -> list[int]:
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"ernie_mt\0train" in read_command_line(pid)]


def read_command_line(pid: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:  # The process has exited.
        return b""


def get_last_saved_step(run: Path) -> int:
    return max((int(path.name.removeprefix("step_")) for path in run.glob("step_*")), default=0)


def run_until_killed(
    corpus: Path, run: Path, step_count: int, rng: random.Random
) -> tuple[str, str]:
    """Launch `run`, and SIGKILL one of its processes. Return which one, and the run's phase."""
    initial_step, launcher = get_last_saved_step(run), launch_run(corpus, run, step_count)
    is_startup_kill = rng.random() < STARTUP_KILL_PROBABILITY
    while True:
        assert launcher.poll() is None, run.with_name(LOG_FILE).read_text()
        rank_pids = list_rank_pids(launcher)
        if len(rank_pids) >= 2 and (is_startup_kill or get_last_saved_step(run) > initial_step):
            break
        time.sleep(0.01)
    time.sleep(rng.uniform(0.5, 3) if is_startup_kill else rng.uniform(0, 0.15))
    target, pid = rng.choice(
        [("launcher", launcher.pid), ("rank 0", rank_pids[0]), ("rank 1", rank_pids[1])]
    )
    is_saving = any(run.glob(".step_*.partial"))
    os.kill(pid, signal.SIGKILL)
    assert launcher.wait(timeout=60), "the run ended before the kill"
    return target, "starting" if is_startup_kill else "saving" if is_saving else "training"


def assert_identical_runs(actual: Path, expected: Path, step: int) -> None:
    tensor_files = sorted((expected / f"step_{step}").glob("*.safetensors"))
    assert tensor_files, f"{expected} has no checkpoint of step {step}"
    for path in tensor_files:
        assert (actual / path.relative_to(expected)).read_bytes() == path.read_bytes(), path.name
    actual_losses, expected_losses = (
        [(record["step"], record["split"], record["loss"]) for record in read_metrics(run)]
        for run in (actual, expected)
    )
    assert actual_losses == expected_losses, "the logged losses differ"
    assert not list(actual.glob(".*.partial")), "a partial checkpoint remains"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("kill_count", nargs="?", type=int, default=50)
    arguments = parser.parse_args()
    corpus, kill_count = arguments.corpus, arguments.kill_count
    arguments.out.mkdir(parents=True, exist_ok=True)
    uninterrupted, killed = arguments.out / "uninterrupted", arguments.out / "killed"
    step_count, rng = STEPS_PER_KILL * kill_count + 100, random.Random(0)

    kills = Counter(run_until_killed(corpus, killed, step_count, rng) for _ in range(kill_count))
    for run in (uninterrupted, killed):
        assert launch_run(corpus, run, step_count).wait() == 0, run.with_name(LOG_FILE).read_text()
    assert_identical_runs(killed, uninterrupted, step_count)
    for (target, phase), count in sorted(kills.items()):
        print(f"{target:9} while {phase:9} {count}")
    print(
        f"After {kills.total()} kill(s), the weights, optimizer state and logged losses are those "
        "of the uninterrupted run"
    )


if __name__ == "__main__":
    main()
