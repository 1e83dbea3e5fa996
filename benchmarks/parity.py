"""Token ids and logits against Transformers', after import and again after export.

python benchmarks/parity.py TEXT.jsonl.gz... --models NAME_OR_RUN...
"""

import argparse
import json
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer
from xopen import xopen

import ernie_mt
from ernie_mt.inference.forward import EncodedText
from ernie_mt.inference.trained_model import get_states

PARAGRAPHS_PER_FILE, SCORED_PARAGRAPHS, MAX_TOKENS = 1000, 8, 256


def read_paragraphs(path: str) -> list[str]:
    with xopen(path) as file:
        paragraphs = (text for line in file for text in json.loads(line)["text"].split("\n"))
        return list(islice(filter(str.strip, paragraphs), PARAGRAPHS_PER_FILE))


@torch.no_grad()
def compute_peer_outputs(source: str | Path, sequences: list[list[int]]) -> np.ndarray:
    """Return Transformers' [tokens, vocabulary] logits or, without an LM head, its states."""
    model, report = AutoModelForMaskedLM.from_pretrained(source, output_loading_info=True)
    model = model.base_model if report["missing_keys"] else model
    return np.concatenate([model.eval()(torch.tensor([ids]))[0][0] for ids in sequences])


def compute_outputs(model: ernie_mt.TrainedModel, ids: list[int], are_logits: bool) -> np.ndarray:
    text = EncodedText(ids, [0] * len(ids), range(len(ids)))
    return model.logits(ids) if are_logits else model.runner(get_states, [text], 0, np.asarray)[0]


def compare_models(model: ernie_mt.TrainedModel, source: str | Path, paragraphs: list[str]) -> str:
    """Compare `model` with the one that Transformers loads from `source`."""
    tokenizer = model.tokenizer
    sequences = [
        [tokenizer.cls_id, *tokenizer.encode(text), tokenizer.sep_id] for text in paragraphs
    ]
    peer_sequences = AutoTokenizer.from_pretrained(source)(paragraphs)["input_ids"]
    match_count = sum(
        ids == peer_ids for ids, peer_ids in zip(sequences, peer_sequences, strict=True)
    )
    scored = [ids[:MAX_TOKENS] for ids in sequences[:: len(sequences) // SCORED_PARAGRAPHS]]
    expected = compute_peer_outputs(source, scored)
    are_logits = expected.shape[1] == model.config.vocab_size
    outputs = np.concatenate([compute_outputs(model, ids, are_logits) for ids in scored])
    error = np.abs(outputs - expected).max()
    return f"{match_count} of {len(sequences)} paragraphs' ids equal, outputs within {error:.1e}"


def report_parity(name: str, paragraphs: list[str], scratch: Path) -> None:
    is_local = Path(name).exists()
    directory, exported = Path(name) if is_local else scratch / "imported", scratch / "exported"
    if not is_local:
        ernie_mt.import_model(name, directory)
    model = ernie_mt.load(directory)
    if not is_local:
        print(f"{name}, imported: {compare_models(model, name, paragraphs)}")
    class_name = ernie_mt.export(directory, exported, to="transformers")["class"]
    comparison = compare_models(model, exported, paragraphs)
    print(f"{name}, exported as {class_name}: {comparison}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--models", nargs="+", required=True)
    arguments = parser.parse_args()
    paragraphs = [text for path in arguments.texts for text in read_paragraphs(path)]
    for name in arguments.models:
        with TemporaryDirectory() as scratch:
            report_parity(name, paragraphs, Path(scratch))


if __name__ == "__main__":
    main()
