"""The gain from pretraining: fine-tunes each model with the defaults, on each task and seed.

    python benchmarks/transfer.py --models RUN... --tasks TASK_DIRECTORY...

Each directory has train and dev files. For a randomly initialized model, pass a run of one step at
--learning_rate 0.
"""

import argparse
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from finetune import METRIC_BY_TASK, find_split_files

import ernie_mt


def measure_transfer(model: str, directory: Path, seed_count: int, threads: int | None) -> str:
    train, valid = find_split_files(directory)
    values = []
    for seed in range(seed_count):
        with TemporaryDirectory() as run:
            result = ernie_mt.finetune(model, train, run, valid=valid, seed=seed, threads=threads)
        metric = METRIC_BY_TASK[result["task"]]
        values.append(result[metric])
    return f"{metric}: {statistics.mean(values):.1%} ({min(values):.1%} to {max(values):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--tasks", nargs="+", required=True, type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    for directory in arguments.tasks:
        for model in arguments.models:
            summary = measure_transfer(model, directory, arguments.seeds, arguments.threads)
            print(f"{directory.name}, {model}, {summary}", flush=True)


if __name__ == "__main__":
    main()
