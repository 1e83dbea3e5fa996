"""ERNIE 2.0's ablation at a small scale: sequential, joint and continual multi-task learning.

python benchmarks/continual.py CORPUS VALID_CORPUS OUT [--steps N] [--seeds N] [--jobs N]
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from measuring import ERNIE_MT, MetricRecord, format_flags, run_python

from ernie_mt.tasks import load_task_group

GROUP = load_task_group("continual")
TASK_STEPS = [sum(spec.stages) for spec in GROUP]
# For each task, its steps in each stage.
SCHEDULES = {
    "sequential": [
        [steps * (stage == task_index) for stage in range(len(TASK_STEPS))]
        for task_index, steps in enumerate(TASK_STEPS)
    ],
    "joint": [[steps] for steps in TASK_STEPS],
    "continual": [spec.stages for spec in GROUP],
}


def train_schedule(schedule: str, seed: int, arguments: argparse.Namespace) -> MetricRecord:
    """Return the metrics of the final validation."""
    # A step trains one task only. As an auxiliary task, masked LM would never be forgotten.
    entries = [
        {"task_name": spec.task_name, "stages": stages, "lm_weight": float(not spec.num_labels)}
        for spec, stages in zip(GROUP, SCHEDULES[schedule], strict=True)
    ]
    run = arguments.out / f"{schedule}_{seed}"
    group_file = run.with_suffix(".json")
    group_file.write_text(json.dumps(entries))
    settings = {"corpus": arguments.corpus, "valid_corpus": arguments.valid_corpus, "out": run}
    settings |= {"task_group_json": group_file, "model": "modern-tiny", "seed": seed, "threads": 1}
    for name in ("num_train_steps", "validation_steps", "save_steps"):
        settings[name] = arguments.steps
    return json.loads(run_python(*ERNIE_MT, "train", "--json", *format_flags(settings)).stdout)


def format_task_metrics(record: MetricRecord, metric: str) -> str:
    return "\t".join(f"{record[f'{task_name}/{metric}']:.1%}" for task_name in GROUP.names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "valid_corpus", "out"):
        parser.add_argument(name, type=Path)
    for name, default in (("steps", 4000), ("seeds", 2), ("jobs", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    runs = list(product(SCHEDULES, range(arguments.seeds)))
    with ThreadPoolExecutor(arguments.jobs) as executor:
        results = list(executor.map(lambda run: train_schedule(*run, arguments), runs))
    print("schedule", "seed", *GROUP.names, sep="\t")
    for (schedule, seed), result in zip(runs, results, strict=True):
        print(schedule, seed, format_task_metrics(result, "acc"), sep="\t")
    print("baseline", "", format_task_metrics(results[0], "chance"), sep="\t")


if __name__ == "__main__":
    main()
