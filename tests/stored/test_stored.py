"""Corpora, models and runs of earlier releases still open, give the same outputs, and resume.

The directories here never change. For a new format_version, run this file with a new one's name.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, SMALL_MODERN, make_documents, write_json, write_jsonl
from labelled import create_class_rows, write_tsv

import ernie_mt
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.corpus import Corpus

STORED_ROOT = Path(__file__).parent
EXPECTED_FILE = "answers.json"
TINY = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 80, "max_position_embeddings": 32}
MODEL_CONFIG_BY_OPTIMIZER = {"adamw": SMALL | TINY, "muon": SMALL_MODERN | TINY}
TEXTS = ["At 3 0 kalo miren.", "lo tu sa"]


def read_last_document(version):
    corpus = Corpus(version / "corpus")
    documents, index = Documents(corpus), len(corpus) - 1
    return {
        "text": corpus.tokens[slice(*documents.span_of(index))],
        "title": corpus.tokens[slice(*documents.field_span(index, "title"))],
        "year": [documents.field(index, "year")],
    }


def compute_embeddings(version):
    return {"model": ernie_mt.load(version / "model", threads=1).embed(TEXTS)}


def compute_mask_logits(run):
    return ernie_mt.load(run, threads=1).logits([2, 20, 4, 3])[2]


def resume_run(version, optimizer, scratch):
    """Return the logits of a copy of the run, before and after four more steps."""
    run = shutil.copytree(version / optimizer, scratch / optimizer)
    stored_logits = compute_mask_logits(run)
    # The new weights depend on the stored optimizer state and data cursors.
    ernie_mt.train(corpus=version / "corpus", out=run, num_train_steps=8, threads=1)
    return {optimizer: stored_logits, f"{optimizer}, resumed": compute_mask_logits(run)}


def assert_expected_outputs(outputs, version):
    expected = json.loads((version / EXPECTED_FILE).read_text())
    for name, values in outputs.items():
        assert np.ravel(values).tolist() == pytest.approx(expected[name], abs=1e-3), name


@pytest.fixture(params=sorted(STORED_ROOT.glob("v*")), ids=lambda path: path.name)
def version(request):
    return request.param


def test_stored_corpus_has_the_same_tokens_and_fields(version):
    assert_expected_outputs(read_last_document(version), version)


def test_stored_model_gives_the_same_embeddings(version):
    assert_expected_outputs(compute_embeddings(version), version)


def test_stored_model_predicts_the_correct_labels(version):
    texts, labels = zip(*create_class_rows(9, 1), strict=True)
    assert ernie_mt.load(version / "model", threads=1).predict(texts) == list(labels)


@pytest.mark.parametrize("optimizer", MODEL_CONFIG_BY_OPTIMIZER)
def test_stored_run_when_resumed_gives_the_same_logits(version, optimizer, tmp_path):
    assert_expected_outputs(resume_run(version, optimizer, tmp_path), version)


def write_version(version, scratch):
    """Write a corpus, a run for each optimizer, a fine-tuned model and their expected outputs."""
    records = [
        {"text": text, "title": f"Ka {index}", "year": 1990 + index}
        for index, text in enumerate(make_documents(40))
    ]
    text, corpus = write_jsonl(scratch / "text.jsonl", records), scratch / "corpus"
    ernie_mt.train_tokenizer(text, scratch / "tokenizer", vocab_size=80)
    ernie_mt.prepare(text, scratch / "tokenizer", corpus, keep="year")
    shutil.copytree(corpus, version / "corpus")

    settings = {"max_seq_len": 32, "batch_size": 256, "threads": 1}
    settings |= {"learning_rate": 0.02, "warmup_steps": 1}
    for optimizer, model_config in MODEL_CONFIG_BY_OPTIMIZER.items():
        run, overrides = scratch / optimizer, {"optimizer": optimizer, "num_train_steps": 4}
        overrides["ernie_config_path"] = write_json(scratch / "model.json", model_config)
        ernie_mt.train(corpus=corpus, out=run, **settings | overrides)
        shutil.copytree(run, version / optimizer, ignore=shutil.ignore_patterns(".lock"))

    table = write_tsv(scratch / "train.tsv", ["text", "label"], create_class_rows(600, 0))
    ernie_mt.finetune(scratch / "muon", table, scratch / "tuned", **settings)
    run_files = shutil.ignore_patterns(".lock", "step_*", "prepared", "visualdl", "run.*", "met*")
    shutil.copytree(scratch / "tuned", version / "model", ignore=run_files)

    outputs = read_last_document(version) | compute_embeddings(version)
    for optimizer in MODEL_CONFIG_BY_OPTIMIZER:
        outputs |= resume_run(version, optimizer, scratch / "resumed")
    flattened = {name: np.ravel(values).tolist() for name, values in outputs.items()}
    write_json(version / EXPECTED_FILE, flattened)


if __name__ == "__main__":
    # Runs record their paths, which must not identify the machine or its user.
    scratch_directory = Path("/tmp/ernie-mt-example")
    scratch_directory.mkdir()
    try:
        write_version(STORED_ROOT / sys.argv[1], scratch_directory)
    finally:
        shutil.rmtree(scratch_directory)
