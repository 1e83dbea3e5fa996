"""A masked-LM training step of Transformers' ModernBERT or BERT, to compare speeds with.

It imports nothing from ernie-mt, so that a Python without Paddle can run it as a script:

    python peer_step.py WORKLOAD_JSON DEVICE

prints the tokens per second of each of `MODES`, as JSON. Only a GPU compiles.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

# The first two use autocast over float32 weights. The last has no float32 copy, so it is a bound.
MODES = ("eager", "compiled", "compiled with bfloat16 weights")
_UNTIMED_STEPS, _TIMED_STEPS = 3, 10


def build_step(workload: Mapping[str, Any], mode: str, device: str) -> Callable[[], torch.Tensor]:
    """Return a function that takes a step of fused AdamW, and returns its loss.

    Rows are full, so there is no padding, and only masked tokens reach the head.

    Args:
        workload: `model_type`, its `config`, `batch_size` in tokens, `max_seq_len` and `mask_rate`.
    """
    config = transformers.AutoConfig.for_model(workload["model_type"], **workload["config"])
    with torch.device(device):
        model = transformers.AutoModelForMaskedLM.from_config(config).train()
        shape = (workload["batch_size"] // workload["max_seq_len"], workload["max_seq_len"])
        ids = torch.randint(config.vocab_size, shape)
        masked = torch.randperm(ids.numel())[: round(workload["mask_rate"] * ids.numel())]
    encoder, is_bert = model.base_model, workload["model_type"] == "bert"
    head = model.cls if is_bert else torch.nn.Sequential(model.head, model.decoder)

    def compute_loss(states: torch.Tensor) -> torch.Tensor:
        logits = head(states.flatten(0, 1)[masked])
        return torch.nn.functional.cross_entropy(logits, ids.flatten()[masked])

    if mode != MODES[0]:
        compute_loss = torch.compile(compute_loss, dynamic=False)
        for module in (encoder.embeddings, *(encoder.encoder.layer if is_bert else encoder.layers)):
            module.compile(dynamic=False)
    if mode == MODES[2]:
        model.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run_step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=mode != MODES[2]):
            loss = compute_loss(encoder(input_ids=ids).last_hidden_state)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run_step


def measure_throughput(workload: Mapping[str, Any], mode: str, device: str) -> float:
    """Return the tokens per second of `mode`, by the wall clock."""
    torch.compiler.reset()
    run_step = build_step(workload, mode, device)
    for step_count in (_UNTIMED_STEPS, _TIMED_STEPS):
        start_time = time.monotonic()
        losses = [run_step() for _ in range(step_count)]
        losses[-1].item()  # Reading waits for the device.
    return _TIMED_STEPS * workload["batch_size"] / (time.monotonic() - start_time)


if __name__ == "__main__":
    _workload, _device = json.loads(sys.argv[1]), sys.argv[2]
    _modes = MODES if _device == "cuda" else MODES[:1]
    print(json.dumps({mode: measure_throughput(_workload, mode, _device) for mode in _modes}))
