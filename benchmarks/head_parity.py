"""The probabilities of published fine-tuned models, against Transformers'.

    python benchmarks/head_parity.py SQUAD.json --models NAME...

A classifier gets the questions, a tagger their words, and any other head each question with its
passage. An answer's probability is normalized over [CLS] and the passage, as in `predict`.
"""

import argparse
from typing import Any

import numpy as np
import torch
import transformers
from peers.squad_files import read_questions

import ernie_mt

ITEM_COUNT, MAX_PASSAGE_CHARACTERS, MAX_ANSWER_TOKENS = 50, 900, 30


@torch.no_grad()
def predict_with_peer(model: Any, tokenizer: Any, task: str, item: Any) -> tuple[Any, np.ndarray]:
    """Return the label and the probabilities."""
    texts = item if isinstance(item, tuple) else [item]
    inputs = tokenizer(*texts, is_split_into_words=task == "tagging", return_tensors="pt")
    outputs = model(**inputs)
    if task == "question_answering":
        tokens = [index for index, text in enumerate(inputs.sequence_ids()) if text == 1]
        starts, ends = torch.cat(outputs[:2])[:, [0, *tokens]].softmax(1)[:, 1:]
        scores = torch.outer(starts, ends).triu().tril(MAX_ANSWER_TOKENS - 1)
        first, last = (
            inputs.token_to_chars(tokens[i]) for i in divmod(scores.argmax().item(), len(tokens))
        )
        return item[1][first.start : last.end], scores.max().numpy()
    logits = outputs.logits[0]
    if task == "reranking":
        return None, logits.sigmoid().numpy()
    if task == "tagging":
        logits = logits[[inputs.word_to_tokens(index).start for index in range(len(item))]]
    labels = np.vectorize(model.config.id2label.get)(logits.argmax(-1).numpy()).tolist()
    return labels, logits.softmax(-1).numpy()


def compare_predictions(name: str, pairs: list[tuple[str, str]]) -> str:
    model = ernie_mt.load(name)
    [task], questions = model.heads, [question for question, _ in pairs]
    items = {"classification": questions, "tagging": [text.split() for text in questions]}.get(
        task, pairs
    )
    [class_name] = transformers.AutoConfig.from_pretrained(name).architectures
    peer = getattr(transformers, class_name).from_pretrained(name).eval()
    tokenizer, errors, mismatch_count = transformers.AutoTokenizer.from_pretrained(name), [], 0
    for item, (label, values) in zip(items, model.predict(items, probabilities=True), strict=True):
        expected_label, expected = predict_with_peer(peer, tokenizer, task, item)
        actual = [list(row.values()) for row in (values if task == "tagging" else [values])]
        errors.append(np.abs(actual - expected).max())
        mismatch_count += expected_label not in (None, label)
    counts = f"{mismatch_count} of {len(items)} labels differ"
    return f"{name}, {task}: {counts}, probabilities within {max(errors):.1e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad")
    parser.add_argument("--models", nargs="+", required=True)
    arguments = parser.parse_args()
    rows = [
        row
        for row in read_questions(arguments.squad)
        if len(row["context"]) < MAX_PASSAGE_CHARACTERS
    ]
    sample = [
        (row["question"], row["context"]) for row in rows[:: len(rows) // ITEM_COUNT][:ITEM_COUNT]
    ]
    for model_name in arguments.models:
        print(compare_predictions(model_name, sample), flush=True)
