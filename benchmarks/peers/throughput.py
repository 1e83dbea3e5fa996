"""Prints a peer's non-padding tokens a second, on the examples that `per_token.py` stored.

    python throughput.py PEER DIRECTORY

It does not import ernie_mt, so that PaddleNLP can run in a separate environment.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

UNTIMED_STEPS, MIN_TIMED_STEPS, MIN_SECONDS = 2, 3, 5
IGNORE_INDEX = -100
CORE_COUNT = len(os.sched_getaffinity(0))

Example = dict[str, Any]
Batch = dict[str, np.ndarray]
TrainStep = Callable[[Batch], None]


def collate_examples(examples: list[Example]) -> Batch:
    max_length = max(len(example["ids"]) for example in examples)

    def pad_field(key: str, fill_value: int = 0) -> np.ndarray:
        rows = [example[key] for example in examples]
        return np.array([row + [fill_value] * (max_length - len(row)) for row in rows])

    return {
        "input_ids": pad_field("ids"),
        "token_type_ids": pad_field("segments"),
        "attention_mask": (pad_field("ids", -1) >= 0).astype(np.int64),
        "labels": pad_field("labels", IGNORE_INDEX),
        "next_sentence_label": np.array([example["label"] for example in examples]),
    }


def batch_by_step(examples: list[Example]) -> list[Batch]:
    """Return the batches that ernie-mt trains on, with padding."""
    return [collate_examples(list(group)) for _, group in groupby(examples, itemgetter("step"))]


def batch_by_length(examples: list[Example]) -> list[Batch]:
    """Return as many batches of as many tokens, with almost no padding, in random order."""
    ordered = sorted(examples, key=lambda example: len(example["ids"]))
    offsets = np.cumsum([0] + [len(example["ids"]) for example in ordered])
    step_count = len({example["step"] for example in examples})
    batch_indices = offsets[:-1] * step_count // offsets[-1]
    return [
        collate_examples([ordered[index] for index in np.flatnonzero(batch_indices == batch_index)])
        for batch_index in np.random.default_rng(0).permutation(step_count)
    ]


def build_torch_step(model: Any, compute_loss: Callable[..., Any]) -> TrainStep:
    """With the defaults of Transformers' Trainer: clipping, then fused AdamW."""
    import torch

    torch.set_num_threads(CORE_COUNT)
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

    def train_step(batch: Batch) -> None:
        compute_loss(**{name: torch.from_numpy(array) for name, array in batch.items()}).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return train_step


def build_bert_step(config: dict[str, Any]) -> TrainStep:
    from transformers import BertConfig, BertForPreTraining

    model = BertForPreTraining(BertConfig(**config))
    return build_torch_step(model, lambda **batch: model(**batch).loss)


def build_modernbert_step(config: dict[str, Any]) -> TrainStep:
    from transformers import ModernBertConfig, ModernBertForMaskedLM

    model = ModernBertForMaskedLM(ModernBertConfig(**config, sparse_prediction=True))

    def compute_loss(input_ids: Any, attention_mask: Any, labels: Any, **_: Any) -> Any:
        return model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss

    return build_torch_step(model, compute_loss)


def build_tuned_step(config: dict[str, Any], is_compiled: bool) -> TrainStep:
    """BERT with ernie-mt's allocator settings, and logits at the masked positions only."""
    from torch.nn.functional import cross_entropy
    from transformers import BertConfig, BertForPreTraining

    libc = ctypes.CDLL(None)
    libc.mallopt(-4, 0)  # M_MMAP_MAX
    libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD
    model = BertForPreTraining(BertConfig(**config))
    if is_compiled:
        for module in (model.bert.embeddings, *model.bert.encoder.layer):
            module.compile(dynamic=True)

    def compute_loss(labels: Any, next_sentence_label: Any, **inputs: Any) -> Any:
        outputs, is_masked = model.bert(**inputs), labels != IGNORE_INDEX
        masked_states = outputs.last_hidden_state[is_masked]
        lm_logits, pair_logits = model.cls(masked_states, outputs.pooler_output)
        lm_loss = cross_entropy(lm_logits, labels[is_masked])
        return lm_loss + cross_entropy(pair_logits, next_sentence_label)

    return build_torch_step(model, compute_loss)


def build_paddlenlp_step(config: dict[str, Any]) -> TrainStep:
    """As in its ERNIE pretraining script, with logits at the masked positions only."""
    os.environ["OMP_NUM_THREADS"] = str(CORE_COUNT)
    import paddle
    from paddlenlp.transformers import ErnieConfig, ErnieForPretraining, ErniePretrainingCriterion

    model, criterion = ErnieForPretraining(ErnieConfig(**config)), ErniePretrainingCriterion()
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters(), grad_clip=clip)

    def train_step(batch: Batch) -> None:
        input_ids, segment_ids, mask, labels, pair_labels = map(paddle.to_tensor, batch.values())
        positions = paddle.to_tensor(np.flatnonzero(batch["labels"] != IGNORE_INDEX))
        logits = model(input_ids, segment_ids, attention_mask=mask, masked_positions=positions)
        sum(criterion(*logits, labels.flatten()[positions], pair_labels)).backward()
        optimizer.step()
        optimizer.clear_grad()

    return train_step


PEERS = {
    "bert": (build_bert_step, batch_by_step),
    "modernbert": (build_modernbert_step, batch_by_step),
    "paddlenlp": (build_paddlenlp_step, batch_by_step),
    "tuned": (partial(build_tuned_step, is_compiled=False), batch_by_length),
    "compiled": (partial(build_tuned_step, is_compiled=True), batch_by_length),
}


def measure_throughput(train_step: TrainStep, batches: list[Batch]) -> float:
    for batch in batches[:UNTIMED_STEPS]:
        train_step(batch)
    token_count, seconds = 0, 0.0
    for step_count, batch in enumerate(batches[UNTIMED_STEPS:], 1):
        start_time = time.perf_counter()
        train_step(batch)
        seconds += time.perf_counter() - start_time
        token_count += int(batch["attention_mask"].sum())
        if step_count >= MIN_TIMED_STEPS and seconds > MIN_SECONDS:
            break
    return token_count / seconds


def main() -> None:
    name, directory = sys.argv[1], Path(sys.argv[2])
    job = json.loads((directory / "peer.json").read_text())
    build_step, build_batches = PEERS[name]
    train_step, batches = build_step(job["config"]), build_batches(job["examples"])
    if name == "compiled":  # Batches with and without padding compile separately, both untimed.
        for batch in {batch["attention_mask"].all(): batch for batch in batches}.values():
            train_step(batch)
    print(measure_throughput(train_step, batches))


if __name__ == "__main__":
    main()
