"""Classification, multi-label classification, regression and tagging with Transformers."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sklearn.metrics import f1_score

from ernie_mt.tasks.metrics import compute_spearman, compute_tag_f1

BATCH_SIZE = 32
IGNORE_INDEX = -100

Row = list[Any]  # The texts, then the label; or the words, then their tags.


def read_rows(path: Path) -> list[Row]:
    if path.suffix == ".conll":
        blocks = path.read_text().strip("\n").split("\n\n")
        sentences = ([line.split("\t") for line in block.split("\n")] for block in blocks)
        return [list(map(list, zip(*sentence, strict=True))) for sentence in sentences]
    if path.suffix == ".jsonl":
        return [list(json.loads(line).values()) for line in path.read_text().splitlines()]
    with path.open() as file:
        return list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]


class LabelPeer:
    def __init__(self, settings: dict[str, Any], entry: dict[str, Any]) -> None:
        self.settings, self.task = settings, entry["task_name"]
        self.train_rows = read_rows(Path(entry["table"]))
        self.valid_rows = read_rows(Path(entry["valid_table"]))
        self.label_names = sorted(
            {label for row in self.train_rows for label in np.ravel(row[-1]).tolist()}
        )
        auto_class = transformers.AutoModelForSequenceClassification
        if self.task == "tagging":
            auto_class = transformers.AutoModelForTokenClassification
        self.output_size = 1 if self.task == "regression" else len(self.label_names)
        model_name = settings["init_checkpoint"]
        self.model = auto_class.from_pretrained(model_name, num_labels=self.output_size)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)

    def collate_rows(self, rows: list[Row]) -> Any:
        *texts, targets = map(list, zip(*rows, strict=True))
        options = {"truncation": True, "max_length": self.settings["max_seq_len"], "padding": True}
        inputs = self.tokenizer(*texts, is_split_into_words=self.task == "tagging", **options)
        if self.task == "tagging":
            inputs["labels"] = [
                self.encode_tags(tags, inputs.word_ids(index)) for index, tags in enumerate(targets)
            ]
        elif self.task == "multi_label":
            inputs["labels"] = [
                [float(name in row) for name in self.label_names] for row in targets
            ]
        else:
            encode_label = float if self.task == "regression" else self.label_names.index
            inputs["labels"] = list(map(encode_label, targets))
        return inputs.convert_to_tensors("pt")

    def encode_tags(self, tags: list[str], word_ids: list[int | None]) -> list[int]:
        """Only the first token of each word has a label."""
        return [
            IGNORE_INDEX if word_id in (None, previous) else self.label_names.index(tags[word_id])
            for previous, word_id in zip([None, *word_ids], word_ids, strict=False)
        ]

    def compute_loss(self, rows: list[Row]) -> torch.Tensor:
        return self.model(**self.collate_rows(rows)).loss

    def compute_metric(self) -> float:
        targets, predictions, row_indices = [], [], []
        for start in range(0, len(self.valid_rows), BATCH_SIZE):
            inputs = self.collate_rows(self.valid_rows[start : start + BATCH_SIZE])
            logits, has_label = self.model(**inputs).logits, inputs["labels"] != IGNORE_INDEX
            outputs = logits[:, 0] if self.output_size == 1 else logits.argmax(-1)
            outputs = logits > 0 if self.task == "multi_label" else outputs
            targets += inputs["labels"][has_label].tolist()
            predictions += outputs[has_label].tolist()
            row_indices += (start + has_label.nonzero()[:, 0]).tolist()
        arrays = np.array(targets), np.array(predictions)
        if self.task == "tagging":
            return compute_tag_f1(*arrays, np.array(row_indices), self.label_names)
        if self.task == "multi_label":
            return f1_score(*(x.reshape(-1, self.output_size) for x in arrays), average="macro")
        if self.task == "regression":
            return compute_spearman(*arrays)
        return float(np.mean(np.equal(*arrays)))
