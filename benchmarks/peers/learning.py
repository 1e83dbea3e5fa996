"""Trains a Transformers peer for a job that `to_loss.py` wrote, and stores its validation loss.

    python learning.py JOB.json [--time]

`--time` prints the seconds per step instead. The loss after a given number of steps depends neither
on the speed nor on the logits of unmasked tokens, so without `--time` those are not computed.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

IS_TIMED = "--time" in sys.argv
IGNORE_INDEX = -100
UNTIMED_STEPS, TIMING_SECONDS = 5, 8
VALID_BATCH_SIZE = 32

Arrays = dict[str, np.ndarray]
Job = dict[str, Any]


def iterate_batches(data: Arrays, job: Job) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield shuffled input ids and labels, masked as by DataCollatorForLanguageModeling."""
    examples, is_ordinary, rng = data["train"], data["is_ordinary"], np.random.default_rng(0)
    batch_size = round(job["batch_tokens"] / np.count_nonzero(examples >= 0, axis=1).mean())
    mask_id, ordinary_ids = data["mask_id"], np.flatnonzero(is_ordinary)
    while True:
        order = rng.permutation(len(examples))
        for indices in order[: len(order) // batch_size * batch_size].reshape(-1, batch_size):
            ids = examples[indices].astype(np.int64)
            is_masked = (ids >= 0) & is_ordinary[ids] & (rng.random(ids.shape) < job["mask_rate"])
            # Of the masked tokens, 80% become [MASK], 10% a random token, and 10% stay.
            mask_action = np.where(is_masked, rng.random(ids.shape), 1)
            input_ids = np.where(mask_action < 0.9, rng.choice(ordinary_ids, ids.shape), ids)
            input_ids = np.where(mask_action < 0.8, mask_id, input_ids)
            yield input_ids, np.where(is_masked, ids, IGNORE_INDEX)


def compute_loss(model: Any, ids: np.ndarray, labels: np.ndarray) -> torch.Tensor:
    """`ids` and `labels` are [examples, length]. Negative ids are padding."""
    max_length = np.count_nonzero(ids >= 0, axis=1).max()
    input_ids, targets = (torch.tensor(array[:, :max_length]).long() for array in (ids, labels))
    inputs = {"input_ids": input_ids.clamp(0), "attention_mask": (input_ids >= 0).long()}
    if IS_TIMED or not hasattr(model, "cls"):
        return model(**inputs, labels=targets).loss
    logits = model.cls(model.bert(**inputs).last_hidden_state[targets >= 0])
    return torch.nn.functional.cross_entropy(logits, targets[targets >= 0])


def iterate_steps(model: Any, data: Arrays, job: Job) -> Iterator[None]:
    """Train with clipping, fused AdamW, a warmup and linear decay. Yield after each step."""
    groups = [
        {
            "params": [parameter for parameter in model.parameters() if parameter.ndim == ndim],
            "weight_decay": weight_decay,
        }
        for ndim, weight_decay in ((1, 0.0), (2, 0.01))
    ]
    optimizer = torch.optim.AdamW(groups, job["learning_rate"], (0.9, 0.98), 1e-6, fused=True)
    steps = job["steps"]
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for batch in islice(iterate_batches(data, job), steps):
        compute_loss(model, *batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield


@torch.no_grad()
def compute_validation_loss(model: Any, ids: np.ndarray, labels: np.ndarray) -> float:
    starts = range(0, len(ids), VALID_BATCH_SIZE)
    batches = [slice(start, start + VALID_BATCH_SIZE) for start in starts]
    losses = [compute_loss(model.eval(), ids[batch], labels[batch]).item() for batch in batches]
    return float(np.average(losses, weights=[(labels[batch] >= 0).sum() for batch in batches]))


def measure_step_seconds(steps: Iterator[None]) -> float:
    end_times = []
    for _ in islice(steps, UNTIMED_STEPS, None):
        end_times.append(time.perf_counter())
        if end_times[-1] - end_times[0] > TIMING_SECONDS:
            break
    return float(np.diff(end_times).mean())


def main() -> None:
    if not IS_TIMED:  # Freed memory is kept, which is faster.
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD
    path = Path(sys.argv[1])
    job, data = json.loads(path.read_text()), dict(np.load(path.with_name("data.npz")))
    transformers.set_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    config = transformers.AutoConfig.for_model(**job["config"])
    model = transformers.AutoModelForMaskedLM.from_config(config).train()
    steps = iterate_steps(model, data, job)
    if IS_TIMED:
        print(measure_step_seconds(steps))
        return
    list(steps)
    loss = compute_validation_loss(model, data["valid_ids"], data["valid_labels"])
    path.with_suffix(".loss").write_text(f"{loss}\n")


if __name__ == "__main__":
    main()
