"""Scaling to two ranks, the data loader's throughput, recomputation's memory, and resume time.

python benchmarks/cluster.py CORPUS scaling|loader|recompute|resume
"""

import argparse
import json
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from measuring import (
    ALL_CORES,
    ERNIE_MT,
    compute_throughput,
    format_flags,
    run_python,
    run_training,
)

from ernie_mt.batching.loader import DataLoader
from ernie_mt.batching.workers import iterate_batches
from ernie_mt.checkpoint.checksums import CHECKSUMS_FILE, compute_checksums, write_checksums
from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.builders import build_engine_config, build_runtime_config
from ernie_mt.run_config.inputs import resolve_inputs

ROUND_COUNT = 3
LOADER_STEPS = 1000
EARLY_STEP, LATE_STEP = 10, 1_000_000
COMMON_SETTINGS = {"valid_tokens": 1, "skip_steps": 1}


def report_scaling(corpus: Path, scratch: Path) -> None:
    settings = COMMON_SETTINGS | {"corpus": corpus, "model": "modern-mini", "num_train_steps": 12}
    settings |= {"batch_size": 4096, "micro_batches": 4, "threads": 1}

    def measure_throughput(nproc: int, is_sharded: bool = False) -> float:
        records, _ = run_training(
            scratch, ALL_CORES[:nproc], **settings, nproc=nproc, shard_optimizer=is_sharded
        )
        return compute_throughput([record for record in records if record["split"] == "train"][1:])

    for _ in range(ROUND_COUNT):
        baseline = measure_throughput(1)
        replicated, sharded = measure_throughput(2), measure_throughput(2, is_sharded=True)
        print(
            f"one rank {baseline:,.0f} tokens/s; two {replicated / baseline:.2f}x; "
            f"sharded {sharded / baseline:.2f}x",
            flush=True,
        )


def report_loader(corpus: Path, scratch: Path) -> None:
    for max_seq_len in (128, 512):
        settings = TrainSettings(corpus=[corpus], max_seq_len=max_seq_len, batch_size=8192)
        inputs = resolve_inputs(settings, scratch)
        for shard_count in (1, 512):
            local_shards = [shard_count // 2]
            loader = DataLoader(
                inputs.data.train, inputs.feed_schema, 0, shard_count, (), local_shards
            )
            steps = iterate_batches(loader, range(1, LOADER_STEPS + 2), 1, None)
            next(steps)  # The worker's startup is not timed.
            start_time = time.perf_counter()
            token_count = sum(batch.tokens for [batch], _ in steps)
            throughput = token_count / (time.perf_counter() - start_time)
            print(f"length {max_seq_len}, one rank of {shard_count}: {throughput:,.0f} tokens/s")


def report_recompute(corpus: Path, scratch: Path) -> None:
    for recompute in (False, True):
        with ProcessPoolExecutor(1) as executor:  # The peak cannot be reset within a process.
            peak_mb = executor.submit(measure_activation_mb, corpus, scratch, recompute).result()
        print(f"recompute {recompute}: {peak_mb:,.0f} MB")


def measure_activation_mb(corpus: Path, scratch: Path, recompute: bool) -> float:
    """Return how far one micro-batch raises the peak size of Paddle's tensors."""
    from ernie_mt.backend.ops import core
    from ernie_mt.backend.session import Session, use_static_mode
    from ernie_mt.training.accumulator import GradientAccumulator

    flags = {"model": "ernie-base", "task_group_json": "mlm", "use_recompute": recompute}
    settings = TrainSettings(corpus=[corpus], max_seq_len=512, batch_size=2048, **flags)
    inputs = resolve_inputs(settings, scratch)
    config = build_engine_config(inputs, build_runtime_config(inputs.settings))
    [batch] = DataLoader(inputs.data.train, inputs.feed_schema, 0).get_batches(1)
    with use_static_mode():
        session = Session()
        accumulator = GradientAccumulator(session, config)
        initial_bytes = core.host_memory_stat_current_value("Allocated", 0)
        accumulator.accumulate_batch(batch.feeds)
    return (core.host_memory_stat_peak_value("Allocated", 0) - initial_bytes) / 2**20


def write_late_run(early_run: Path, late_run: Path) -> None:
    """Copy `early_run`, and give it the step, data cursors and log sizes of `LATE_STEP`."""
    run_directory = RunDirectory(shutil.copytree(early_run, late_run))
    checkpoint = run_directory.get_checkpoint_path(LATE_STEP)
    run_directory.get_checkpoint_path(EARLY_STEP).rename(checkpoint)
    logs = [run_directory.metrics, run_directory.dashboard]
    for log in logs:
        log.write_bytes(log.read_bytes() * 10_000)  # A record for every tenth step.
    state_file = checkpoint / "training_state.json"
    state = json.loads(state_file.read_text()) | {"step": LATE_STEP}
    for samplers in state["lanes"][0].values():
        samplers[0]["pool_number"] += 2000
    state["callbacks"]["MetricLogger"]["log_sizes"] = [log.stat().st_size for log in logs]
    state_file.write_text(json.dumps(state))
    files = (path for path in checkpoint.iterdir() if path.name != CHECKSUMS_FILE)
    write_checksums(checkpoint, compute_checksums(files))


def report_resume(corpus: Path, scratch: Path) -> None:
    early_run, late_run, copy = scratch / "early", scratch / "late", scratch / "copy"
    settings, cores = COMMON_SETTINGS | {"corpus": corpus}, ALL_CORES[:2]
    run_training(early_run, cores, **settings, model="modern-tiny", num_train_steps=EARLY_STEP)
    write_late_run(early_run, late_run)

    def measure_resume_seconds(run: Path, step: int) -> float:
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(run, copy)
        os.sync()
        flags = format_flags(settings | {"out": copy, "num_train_steps": step + 1})
        return run_python(*ERNIE_MT, "train", *flags, cores=cores).seconds

    for run, step in ((early_run, EARLY_STEP), (late_run, LATE_STEP)):
        seconds = median(measure_resume_seconds(run, step) for _ in range(ROUND_COUNT))
        print(f"from step {step:,}: {seconds:.2f} s")


BENCHMARKS = {
    "scaling": report_scaling,
    "loader": report_loader,
    "recompute": report_recompute,
    "resume": report_resume,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("name", choices=BENCHMARKS)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        BENCHMARKS[arguments.name](arguments.corpus.resolve(), Path(scratch))


if __name__ == "__main__":
    main()
