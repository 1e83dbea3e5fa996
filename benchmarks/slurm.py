"""Disturbs two-node jobs on a real Slurm, and compares each result with an undisturbed run's.

sudo python benchmarks/slurm.py CORPUS OUT [SCENARIO...]

It needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2, but none of their services.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from kills import MODEL_CONFIG, SETTINGS, TASK_GROUP, assert_identical_runs, get_last_saved_step
from measuring import format_flags
from slurm_cluster import (
    ADDRESSES,
    NODE_CPUS,
    Node,
    enter_namespaces,
    run_command,
    start_cluster,
    start_daemon,
    wait_until,
)

from ernie_mt.corpus.store.corpus import Corpus

BENCHMARKS = Path(__file__).resolve().parent
SCRIPTS = BENCHMARKS.parent / "run_scripts"
STEP_COUNT, INITIAL_STEP_COUNT, SAVE_STEPS = 70, 7, 5
HANG_TIMEOUT = 15
SLOW_SAVE_SECONDS = 40  # Above HANG_TIMEOUT, and the 30 s that Paddle's launcher would allow.
# In each scenario's working directory.
RUN, LOG, STEP_DELAY, DISK_DELAY = map(Path, ["run", "job.log", "step_delay", "disk_delay"])


class Job:
    """A run in the working directory. Its steps take a second each until `finish_job`."""

    def __init__(self, flags: list[str], nodes: list[Node]) -> None:
        self.flags, self.nodes, self.job_id = flags, nodes, ""
        STEP_DELAY.write_text("1")

    def submit_job(self, *options: str, save_steps: int = STEP_COUNT) -> None:
        """By default, the run has no periodic checkpoint to fall back on."""
        options += ("--parsable", "--nodes=2", f"--output={LOG}")
        script = SCRIPTS / "train_slurm.sh"
        flags = [*self.flags, f"--save_steps={save_steps}"]
        self.job_id = run_command("sbatch", *options, script, *flags)

    def read_field(self, name: str) -> str:
        return re.findall(rf"\b{name}=(\S+)", run_command("scontrol", "show", "job", self.job_id))[
            0
        ]

    def get_logged_step(self) -> int:
        path = RUN / "metrics.jsonl"
        return path.read_text().count('"train"') if path.exists() else 0

    def wait_for_training(self) -> None:
        wait_until(lambda: self.get_logged_step() >= INITIAL_STEP_COUNT, "the first steps")

    def wait_for_requeue(self) -> None:
        wait_until(lambda: self.read_field("JobState") == "PENDING", "the job to be requeued")

    def find_rank_pid(self, node: Node) -> int:
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in node.list_pids()}
        [pid] = (pid for pid, command in commands.items() if command.split(b"\0")[3:4] == [b"rank"])
        return pid

    def assert_no_step_lost(self) -> str:
        step = self.get_logged_step()
        assert get_last_saved_step(RUN) == step, f"step {step} was not saved"
        return f"saved step {step}, its last"

    def wait_for_resume(self, step: int | None = None) -> str:
        """Wait for the run to resume from `step`, by default from any."""
        pattern = re.compile(rf"Resuming from .*, step ({step or r'\d+'}) of")
        wait_until(lambda: pattern.search(LOG.read_text()), "the run to resume")
        return f"resumed from step {pattern.findall(LOG.read_text())[-1]}"

    def finish_job(self) -> None:
        STEP_DELAY.unlink()
        if self.job_id:
            states = ("COMPLETED", "FAILED", "TIMEOUT", "NODE_FAIL")
            wait_until(lambda: self.read_field("JobState") in states, "the job to end")
            assert self.read_field("JobState") == "COMPLETED"


def run_undisturbed(job: Job) -> list[str]:
    job.submit_job()
    job.wait_for_training()
    cpu_counts = [len(os.sched_getaffinity(job.find_rank_pid(node))) for node in job.nodes]
    assert cpu_counts == [NODE_CPUS] * 2, cpu_counts
    job.finish_job()
    return [f"each rank had its node's {NODE_CPUS} CPUs"]


def run_preempted(job: Job, partition: str, save_seconds: int) -> list[str]:
    job.submit_job(f"--partition={partition}")
    job.wait_for_training()
    DISK_DELAY.write_text(str(save_seconds))
    step = job.get_logged_step()
    run_command("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    job.wait_for_requeue()
    return [f"preempted after step {step}", *check_saved_and_resumed(job)]


def run_to_time_limit(job: Job) -> list[str]:
    STEP_DELAY.write_text("2")
    job.submit_job("--time=4")  # The signal arrives after 90 to 120 s.
    job.wait_for_training()
    DISK_DELAY.write_text(str(SLOW_SAVE_SECONDS))
    job.wait_for_requeue()
    return check_saved_and_resumed(job)


def check_saved_and_resumed(job: Job) -> list[str]:
    assert not DISK_DELAY.exists(), "the save was not slowed"
    outcomes = [job.assert_no_step_lost(), job.wait_for_resume(job.get_logged_step())]
    job.finish_job()
    return outcomes


def run_cancelled(job: Job) -> list[str]:
    job.submit_job()
    job.wait_for_training()
    DISK_DELAY.write_text("15")
    run_command("scancel", job.job_id)
    wait_until(lambda: job.read_field("JobState") == "CANCELLED", "the job to end")
    saved = job.assert_no_step_lost()
    job.submit_job()
    return [saved, "submitted again", *check_saved_and_resumed(job)[1:]]


def run_with_lost_node(job: Job, index: int, is_frozen: bool) -> list[str]:
    node = job.nodes[index]
    job.submit_job(save_steps=SAVE_STEPS)
    job.wait_for_training()
    node.set_frozen(True) if is_frozen else node.kill_node()
    step, start_time = job.get_logged_step(), time.monotonic()
    job.wait_for_requeue()
    outcomes = [f"lost after step {step}", f"requeued {time.monotonic() - start_time:.0f} s later"]
    node.set_frozen(False) if is_frozen else node.start_node()
    outcomes.append(job.wait_for_resume())
    job.finish_job()
    return outcomes


def run_with_failed_rank(job: Job, signal_number: int) -> list[str]:
    """Slurm sees healthy nodes, so the job must restart within its allocation."""
    job.submit_job(save_steps=SAVE_STEPS)
    job.wait_for_training()
    os.kill(job.find_rank_pid(job.nodes[1]), signal_number)
    step, start_time = job.get_logged_step(), time.monotonic()
    outcomes = [f"failed after step {step}", job.wait_for_resume()]
    outcomes[-1] += f" {time.monotonic() - start_time:.0f} s later"
    job.finish_job()
    assert job.read_field("Restarts") == "0"
    return outcomes


def run_without_slurm(job: Job, index: int) -> list[str]:
    """`train_nodes.sh`, with a node that loses power and then starts the script again."""

    def start_script(node_rank: int) -> subprocess.Popen[bytes]:
        variables = [f"MASTER={ADDRESSES['node1']}:29600", "NNODES=2", f"NODE_RANK={node_rank}"]
        command = [SCRIPTS / "train_nodes.sh", *job.flags, f"--save_steps={SAVE_STEPS}"]
        return start_daemon(LOG, *job.nodes[node_rank].build_command("env", *variables, *command))

    processes = [start_script(0), start_script(1)]
    job.wait_for_training()
    job.nodes[index].kill_node()
    step, start_time = job.get_logged_step(), time.monotonic()
    wait_until(lambda: "has sent no heartbeat" in LOG.read_text(), "the watchdog")
    outcomes = [f"lost after step {step}", f"reported {time.monotonic() - start_time:.0f} s later"]
    job.nodes[index].start_node()
    processes[index] = start_script(index)
    outcomes.append(job.wait_for_resume())
    job.finish_job()
    assert [process.wait(timeout=300) for process in processes] == [0, 0]
    return outcomes


SCENARIOS: dict[str, Callable[[Job], list[str]]] = {
    "undisturbed": run_undisturbed,
    "preempted": lambda job: run_preempted(job, "no_grace", save_seconds=15),
    "preempted_with_grace": lambda job: run_preempted(job, "grace", SLOW_SAVE_SECONDS),
    "time_limit": run_to_time_limit,
    "cancelled": run_cancelled,
    "first_node_killed": lambda job: run_with_lost_node(job, 0, is_frozen=False),
    "second_node_killed": lambda job: run_with_lost_node(job, 1, is_frozen=False),
    "second_node_frozen": lambda job: run_with_lost_node(job, 1, is_frozen=True),
    "rank_killed": lambda job: run_with_failed_rank(job, signal.SIGKILL),
    "rank_frozen": lambda job: run_with_failed_rank(job, signal.SIGSTOP),
    "no_slurm_first_node_killed": lambda job: run_without_slurm(job, 0),
    "no_slurm_second_node_killed": lambda job: run_without_slurm(job, 1),
}


def build_flags(corpus: Path, output_directory: Path) -> list[str]:
    model_config, task_group = output_directory / "model.json", output_directory / "tasks.json"
    vocab_size = Corpus(corpus).tokenizer.vocab_size
    model_config.write_text(json.dumps(MODEL_CONFIG | {"vocab_size": vocab_size}))
    task_group.write_text(json.dumps(TASK_GROUP))
    settings = SETTINGS | {"corpus": corpus, "out": RUN, "num_train_steps": STEP_COUNT}
    settings |= {"ernie_config_path": model_config, "task_group_json": task_group}
    settings |= {"save_steps": STEP_COUNT, "plugin": BENCHMARKS / "slurm_delays.py"}
    return format_flags(settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, help="default: all")
    arguments = parser.parse_args()
    enter_namespaces()
    output_directory = arguments.out.resolve()
    output_directory.mkdir(parents=True)
    flags = build_flags(arguments.corpus.resolve(), output_directory)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ |= {"SCRIPTS": str(SCRIPTS), "ERNIE_MT_HANG_TIMEOUT": str(HANG_TIMEOUT)}
    os.environ |= {"NPROC": "1", "TMPDIR": str(output_directory)}
    reference = output_directory / "reference"
    run_command("ernie-mt", "train", *flags, f"--out={reference}", "--nproc=2")

    with TemporaryDirectory(prefix="slurm-", dir="/tmp", ignore_cleanup_errors=True) as temporary:
        nodes = start_cluster(Path(temporary), output_directory)
        for name in arguments.scenarios or SCENARIOS:
            (output_directory / name).mkdir()
            with chdir(output_directory / name):
                outcomes = SCENARIOS[name](Job(flags, nodes))
                assert_identical_runs(RUN, reference, STEP_COUNT)
            print(f"{name}: {'; '.join(outcomes)}; bit-identical to the reference", flush=True)


if __name__ == "__main__":
    main()
