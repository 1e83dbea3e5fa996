"""Time and peak memory of each downstream task at two input sizes, in the CLI and the Python API.

    python benchmarks/task_scale.py MODEL SQUAD.json MULTI_LABEL.jsonl [--rows 300]

The rows are repeated with a counter in their first text, so that none is a duplicate. Fine-tuning
takes one epoch and validates on a tenth as many rows; the model then predicts or embeds the file.
"""

import argparse
import json
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from measuring import ERNIE_MT, format_flags, run_python
from peers.squad_files import read_questions

Rows = list[dict[str, Any]]

API_FINETUNE = "import sys, json, ernie_mt; ernie_mt.finetune(**json.loads(sys.argv[1]))"
API_APPLY = """
import collections, json, sys, ernie_mt
model, texts = ernie_mt.load(sys.argv[1]), sys.argv[3:]
rows = ([json.loads(line)[key] for key in texts] for line in open(sys.argv[2]))
items = (row if len(row) > 1 else row[0] for row in rows)
collections.deque((model.predict_stream if model.heads else model.embed_stream)(items), 0)
"""
TEXT_COLUMNS = {
    "question_answering": ["question", "context"],
    "multi_label": ["text"],
    "reranking": ["query", "passage"],
    "retrieval": ["passage"],
}


def build_task_rows(squad: str, multi_label: Path) -> dict[str, Rows]:
    questions = read_questions(squad)
    triples = [
        (row["question"], row["context"], questions[index - len(questions) // 2]["context"])
        for index, row in enumerate(questions)
    ]
    return {
        "question_answering": [
            {key: row[key] for key in ("question", "context", "answers")} for row in questions
        ],
        "multi_label": list(map(json.loads, multi_label.read_text().splitlines())),
        "reranking": [
            {"query": query, "passage": passage, "label": 1 - index}
            for query, *passages in triples
            for index, passage in enumerate(passages)
        ],
        "retrieval": [
            dict(zip(("query", "passage", "negative"), row, strict=True)) for row in triples
        ],
    }


def write_rows(path: Path, rows: Iterable[dict[str, Any]], row_count: int) -> Path:
    with path.open("w") as file:
        for index, row in enumerate(islice(cycle(rows), row_count)):
            key = next(iter(row))
            print(json.dumps(row | {key: f"{row[key]} {index // 2}"}), file=file)
    return path


def measure_task(model: str, task: str, rows: Rows, row_count: int, directory: Path) -> str:
    split = len(rows) // 20 * 2
    train = write_rows(directory / "train.jsonl", rows[split:], row_count)
    valid = write_rows(directory / "valid.jsonl", rows[:split], row_count // 10)
    flags = {"train": str(train), "valid": str(valid), "task": task, "epoch": 1, "overwrite": True}
    run = flags["out"] = str(directory / "run")
    columns = [f"--text_column={name}" for name in TEXT_COLUMNS[task]]
    command = (
        ["embed", f"--out={directory}/vectors.npy"]
        if task == "retrieval"
        else ["predict", "--json"]
    )
    results = {
        "finetune CLI": run_python(*ERNIE_MT, "finetune", model, *format_flags(flags)),
        "API": run_python("-c", API_FINETUNE, json.dumps(flags | {"model": model})),
        f"{command[0]} CLI": run_python(*ERNIE_MT, *command, run, train, *columns),
        "streaming API": run_python("-c", API_APPLY, run, train, *TEXT_COLUMNS[task]),
    }
    return ", ".join(f"{name} {x.seconds:.1f} s {x.peak_mb:.0f} MB" for name, x in results.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("squad")
    parser.add_argument("multi_label", type=Path)
    parser.add_argument("--rows", type=int, default=300)
    arguments = parser.parse_args()
    for task_name, task_rows in build_task_rows(arguments.squad, arguments.multi_label).items():
        # Its rows are a tenth as long.
        base_count = arguments.rows * (10 if task_name == "multi_label" else 1)
        for count in (base_count, 10 * base_count):
            with TemporaryDirectory() as scratch:
                report = measure_task(arguments.model, task_name, task_rows, count, Path(scratch))
            print(f"{task_name}, {count:,} rows: {report}", flush=True)
