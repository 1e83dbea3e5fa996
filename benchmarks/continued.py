"""Continued pretraining of an imported model, and Transformers' loss on the same masks.

    python benchmarks/continued.py MODEL TRAIN_TEXT VALID_TEXT [--new_rows_steps N]

MODEL is a Hugging Face name, or an ernie-mt model directory such as `vocab add` writes.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from masked_examples import iterate_validation_examples
from measuring import IGNORE_INDEX, read_metrics
from transformers import AutoModelForMaskedLM

import ernie_mt
from ernie_mt.corpus.store.corpus import Corpus

SETTINGS = {"max_seq_len": 128, "batch_size": 1024, "num_train_steps": 40, "valid_tokens": 16_000}


@torch.no_grad()
def compute_transformers_loss(model_name: str, corpus: Corpus) -> float:
    """Return the mean loss over the masked tokens of ernie-mt's validation."""
    model = AutoModelForMaskedLM.from_pretrained(model_name).eval()
    losses, label_counts = [], []
    examples = iterate_validation_examples(
        corpus, SETTINGS["max_seq_len"], SETTINGS["valid_tokens"]
    )
    for example in examples:
        input_ids, labels, _ = torch.tensor(example[:, None])
        if label_count := int((labels != IGNORE_INDEX).sum()):
            losses.append(model(input_ids, labels=labels).loss.item())
            label_counts.append(label_count)
    return float(np.average(losses, weights=label_counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "valid"):
        parser.add_argument(name)
    parser.add_argument("--new_rows_steps", type=int, default=0)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run, valid_corpus = Path(scratch, "run"), Path(scratch, "valid")
        ernie_mt.train(
            **SETTINGS,
            init_checkpoint=arguments.model,
            task_group_json="mlm",
            corpus=arguments.train,
            valid_corpus=arguments.valid,
            new_rows_steps=arguments.new_rows_steps,
            validation_steps=arguments.new_rows_steps or None,
            threads=arguments.threads,
            out=run,
        )
        for record in read_metrics(run):
            if record["split"] == "valid":
                print(f"{arguments.model}, step {record['step']}: lm_loss {record['lm_loss']:.4f}")
        if not Path(arguments.model).exists():
            ernie_mt.prepare(arguments.valid, run, valid_corpus)
            loss = compute_transformers_loss(arguments.model, Corpus(valid_corpus))
            print(f"Transformers, step 0: {loss:.4f}")


if __name__ == "__main__":
    main()
