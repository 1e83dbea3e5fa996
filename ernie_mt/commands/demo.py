"""`demo`: the whole job on a built-in corpus: tokenizer, corpus, multi-task training, fills."""

import json
import logging
from pathlib import Path
from typing import Any

from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.commands.demo_corpus import iterate_python_documents
from ernie_mt.commands.train import train
from ernie_mt.inference.trained_model import load
from ernie_mt.outputs.staging import write_text_atomically
from ernie_mt.utils.files import PathLike

logger = logging.getLogger(__name__)

RECIPE: dict[str, Any] = {
    "model": "modern-tiny",
    "vocab_size": 2048,
    "max_seq_len": 64,
    "batch_size": 1024,
}
# Tasks that show progress within two minutes, which those of `ernie2` do not.
TASKS = [
    {"task_name": "mlm", "prob": 0.6},
    {"task_name": "sentence_order", "prob": 0.4, "loss_weight": 0.3},
    {"task_name": "token_overlap"},
]
PROMPTS = [
    "Return [MASK] if the file exists, False otherwise.",
    "If the key is not found, an exception is [MASK].",
    "The function returns the total [MASK] of bytes.",
    "This method can [MASK] overridden in a subclass.",
    "The function takes positional and keyword [MASK].",
]


def run_demo(out: PathLike, minutes: float) -> dict[str, Any]:
    """Train in `out` for `minutes`; return `train`'s result, the loss `curve` and the `fills`."""
    run_directory = RunDirectory(Path(out))
    corpus, tasks = run_directory.path / "python_docs.jsonl", run_directory.path / "demo_tasks.json"
    with run_directory.lock():
        if not corpus.exists():
            logger.info("Collecting this Python's documentation")
            records = (json.dumps({"text": text}) + "\n" for text in iterate_python_documents())
            write_text_atomically(corpus, "".join(records))
        if not tasks.exists():
            write_text_atomically(tasks, json.dumps(TASKS, indent=1))
    result = train(corpus=corpus, task_group_json=tasks, out=out, minutes=minutes, **RECIPE)
    model = load(result["model"])
    rows = [row for row in run_directory.read_metrics() if row["split"] == "train"]
    return result | {
        "curve": [[row["step"], row["lm_loss"]] for row in rows if "lm_loss" in row],
        "fills": {prompt: model.fill(prompt)[0] for prompt in PROMPTS},
    }
