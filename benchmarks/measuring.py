"""Shared by the benchmarks: timing a call or a pinned process, and reading a run's metrics."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

ALL_CORES = sorted(os.sched_getaffinity(0))
PEERS_DIRECTORY = Path(__file__).resolve().parent / "peers"
ERNIE_MT = ("-m", "ernie_mt")  # The arguments with which Python runs the command line.
IGNORE_INDEX = -100  # The label that PyTorch's cross-entropy skips.

MetricRecord = dict[str, Any]


class ProcessResult(NamedTuple):
    stdout: str
    seconds: float
    peak_mb: float


def format_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def measure_seconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_time


def run_python(
    *arguments: object, cores: Sequence[int] = ALL_CORES, python: str = sys.executable
) -> ProcessResult:
    """Run `python` pinned to `cores`. If it fails, exit with its stderr."""
    command = ["taskset", "-c", ",".join(map(str, cores)), python, *map(str, arguments)]
    start_time = time.perf_counter()
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(stderr.read())
        return ProcessResult(stdout.read(), seconds, usage.ru_maxrss / 1024)


def run_training(
    run: Path, cores: Sequence[int] = ALL_CORES, **settings: object
) -> tuple[list[MetricRecord], ProcessResult]:
    """Run `ernie-mt train`, replacing `run`. Return its metrics and the process's result."""
    flags = ["--out", run, "--overwrite", *format_flags(settings)]
    result = run_python(*ERNIE_MT, "train", *flags, cores=cores)
    return read_metrics(run), result


def read_metrics(run: Path) -> list[MetricRecord]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def compute_throughput(records: Sequence[MetricRecord]) -> float:
    """Return tokens a second after the first record, which includes lowering the programs."""
    first, *_, last = records
    return (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])
