"""Extractive question answering with Transformers, on SQuAD's JSON, scored by TorchMetrics."""

from collections import defaultdict
from itertools import batched
from typing import Any

import torch
import transformers
from squad_files import read_questions
from torchmetrics.functional.text import squad

STRIDE, BATCH_SIZE = 128, 32


class AnswerPeer:
    def __init__(self, settings: dict[str, Any], entry: dict[str, Any]) -> None:
        name, self.max_length = settings["init_checkpoint"], settings["max_seq_len"]
        self.max_answer_tokens = entry["options"].get("max_answer_tokens", 30)
        self.model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.train_rows = self.split_windows(read_questions(entry["table"]))
        self.questions = read_questions(entry["valid_table"])
        windows = self.split_windows(self.questions)
        self.valid_rows = sorted(windows, key=lambda window: len(window["inputs"]["input_ids"]))

    def split_windows(self, questions: list[dict[str, Any]]) -> list[dict[str, Any]]:
        encoded = self.tokenizer(
            *(
                [row[key].strip() if key == "question" else row[key] for row in questions]
                for key in ("question", "context")
            ),
            max_length=self.max_length,
            truncation="only_second",
            stride=min(STRIDE, self.max_length // 3),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        windows = []
        for index, question in enumerate(encoded["overflow_to_sample_mapping"]):
            answer = questions[question]["answers"][0]
            ends = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
            targets = [encoded.char_to_token(index, end, 1) for end in ends]
            windows.append(
                {
                    "inputs": {
                        key: encoded[key][index] for key in self.tokenizer.model_input_names
                    },
                    "targets": targets if all(targets) else [0, 0],
                    "question": question,
                    "offsets": encoded["offset_mapping"][index],
                    "first_token": encoded.sequence_ids(index).index(1),
                }
            )
        return windows

    def run_model(self, windows: Any, **targets: torch.Tensor) -> Any:
        inputs = self.tokenizer.pad([window["inputs"] for window in windows], return_tensors="pt")
        return self.model(**inputs, **targets)

    def compute_loss(self, windows: list[dict[str, Any]]) -> torch.Tensor:
        starts, ends = torch.tensor([window["targets"] for window in windows]).T
        return self.run_model(windows, start_positions=starts, end_positions=ends).loss

    def compute_metric(self) -> float:
        candidates = defaultdict(list)
        for windows in batched(self.valid_rows, BATCH_SIZE, strict=False):
            for window, *logits in zip(windows, *self.run_model(windows)[:2], strict=True):
                tokens = slice(window["first_token"], len(window["offsets"]) - 1)
                scores, offsets = (
                    logits[0][tokens, None] + logits[1][tokens],
                    window["offsets"][tokens],
                )
                is_span = torch.ones_like(scores).triu().tril(self.max_answer_tokens - 1).bool()
                scores = scores.masked_fill(~is_span, -torch.inf)
                first, last = divmod(scores.argmax().item(), len(offsets))
                text = self.questions[window["question"]]["context"][
                    offsets[first][0] : offsets[last][1]
                ]
                candidates[window["question"]].append((scores.max().item(), text))
        predictions, targets = [], []
        for index, row in enumerate(self.questions):
            predictions.append({"id": index, "prediction_text": max(candidates[index])[1]})
            targets.append({"id": index, "answers": {"text": [x["text"] for x in row["answers"]]}})
        return squad(predictions, targets)["f1"].item() / 100
