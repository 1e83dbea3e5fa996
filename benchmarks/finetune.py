"""Fine-tuning against Transformers, from the same model with the same hyperparameters.

    python benchmarks/finetune.py MODEL TASK_DIRECTORY... [--seeds 0 1] [--rows 32] [FLAG...]

Each directory has train and dev files: .tsv or .jsonl with the label last, .conll, or SQuAD's
.json. ernie-mt runs with its defaults and any flags. The peer takes the same steps, learning rates
and schedule, with --rows in each step. Each is timed as a whole process.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import ERNIE_MT, PEERS_DIRECTORY, format_flags, run_python

METRIC_BY_TASK = {
    "classification": "accuracy",
    "regression": "spearman",
    "tagging": "f1",
    "multi_label": "f1",
    "question_answering": "f1",
    "retrieval": "ndcg_at_10",
}


def find_split_files(directory: Path) -> list[Path]:
    """Return the training file and the development file."""
    return [next(directory.glob(f"{split}.*")) for split in ("train", "dev")]


def compare_finetuning(
    model: str, directory: Path, seed: int, row_count: int, extra_flags: list[str]
) -> str:
    train, valid = find_split_files(directory)
    with TemporaryDirectory() as run:
        flags = format_flags({"train": train, "valid": valid, "out": run, "seed": seed})
        process = run_python(*ERNIE_MT, "finetune", model, *flags, *extra_flags, "--json")
        peer = run_python(PEERS_DIRECTORY / "finetuning.py", Path(run, "run.yaml"), row_count)
    result = json.loads(process.stdout)
    metric = METRIC_BY_TASK[result["task"]]
    return (
        f"{metric}: ernie-mt {result[metric]:.1%} in {process.seconds:.0f} s, "
        f"Transformers {float(peer.stdout):.1%} in {peer.seconds:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--rows", type=int, default=32)
    arguments, flags = parser.parse_known_args()
    for seed in arguments.seeds:
        for directory in arguments.directories:
            comparison = compare_finetuning(arguments.model, directory, seed, arguments.rows, flags)
            print(f"{directory.name}, seed {seed}, {comparison}", flush=True)


if __name__ == "__main__":
    main()
