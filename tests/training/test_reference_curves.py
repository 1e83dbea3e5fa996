"""Short runs must repeat their recorded loss curves, which pins a refactor.

After an intended change of the numbers, run this file to record them again. It prints a digest of
each run's final weights: on one machine, a refactor leaves those identical too.
"""

import hashlib
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from helpers import ALL_TASKS, make_documents, read_metrics, write_jsonl
from labelled import (
    create_class_rows,
    create_score_rows,
    create_search_rows,
    create_tagged_sentences,
    write_tsv,
)

import ernie_mt

CURVES_FILE = Path(__file__).with_name("reference_curves.json")
# Other processors' kernels round differently, and training amplifies that.
RELATIVE_TOLERANCE = 2e-3
COMMON = {
    "num_train_steps": 10,
    "skip_steps": 1,
    "max_seq_len": 64,
    "batch_size": 512,
    "threads": 1,
}
PRETRAINING_RUNS = {
    "mlm": {"model": "modern-tiny", "task_group_json": "mlm"},
    "ernie2_dropout": {"model": "ernie-tiny", "micro_batches": 3, "threads": 2},
    "contrastive": {"model": "ernie-tiny", "task_group_json": ALL_TASKS, "micro_batches": 2},
    "sharded_ranks": {"model": "ernie-tiny", "nproc": 2, "shard_optimizer": True},
}
TABLES = {
    "classification": (["text", "label"], create_class_rows),
    "regression": (["text_a", "text_b", "score"], create_score_rows),
    "retrieval": (["query", "passage"], create_search_rows),
}
RUN_NAMES = [*PRETRAINING_RUNS, *TABLES, "tagging"]


def create_base_model(directory):
    texts = enumerate(make_documents(200))
    records = [{"text": text, "title": f"At {index}"} for index, text in texts]
    text = write_jsonl(directory / "text.jsonl", records)
    ernie_mt.train_tokenizer(text, directory / "tokenizer", vocab_size=300)
    ernie_mt.prepare(text, directory / "tokenizer", directory / "corpus")
    settings = COMMON | {"model": "ernie-tiny", "task_group_json": "mlm", "num_train_steps": 2}
    ernie_mt.train(**settings, corpus=directory / "corpus", out=directory / "base")
    return directory


def run_reference(name, directory):
    """Return the losses of training and then of validation, and the final weights' digest."""
    out = directory / name
    if name in PRETRAINING_RUNS:
        ernie_mt.train(**COMMON | PRETRAINING_RUNS[name], corpus=directory / "corpus", out=out)
    else:
        if name in TABLES:
            header, create_rows = TABLES[name]
            table = write_tsv(directory / f"{name}.tsv", header, create_rows(240, 0))
        else:
            rows = [
                {"tokens": words, "tags": tags} for words, tags in create_tagged_sentences(240, 0)
            ]
            table = write_jsonl(directory / "tags.jsonl", rows)
        ernie_mt.finetune(directory / "base", table, out, **COMMON, learning_rate=3e-4)
    losses = [row["loss"] for split in ("train", "valid") for row in read_metrics(out, split)]
    return losses, hashlib.sha256((out / "step_10/model.safetensors").read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return create_base_model(tmp_path_factory.mktemp("reference"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("ranks" in name)) for name in RUN_NAMES],
)
def test_loss_curve_matches_the_recorded_one(name, base_directory):
    losses, _ = run_reference(name, base_directory)
    expected = json.loads(CURVES_FILE.read_text())[name]
    assert losses == pytest.approx(expected, rel=RELATIVE_TOLERANCE)


if __name__ == "__main__":
    curves = json.loads(CURVES_FILE.read_text()) if CURVES_FILE.exists() else {}
    with TemporaryDirectory() as temporary_directory:
        root = create_base_model(Path(temporary_directory))
        for run_name in sys.argv[1:] or RUN_NAMES:
            curves[run_name], digest = run_reference(run_name, root)
            print(run_name, digest, flush=True)
    lines = (f" {json.dumps(name)}: {json.dumps(losses)}" for name, losses in curves.items())
    CURVES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
