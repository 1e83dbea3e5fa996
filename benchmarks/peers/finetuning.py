"""Fine-tunes with Transformers under an ernie-mt run's settings, and prints the best metric.

    python finetuning.py RUN/run.yaml ROWS_PER_STEP

Like Transformers' Trainer, it uses SDPA attention, padding to the longest example and fused AdamW.
Retrieval uses Sentence Transformers.
"""

import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from answering import AnswerPeer
from labelling import LabelPeer


def build_optimizer(model: Any, settings: dict[str, Any]) -> torch.optim.Optimizer:
    learning_rate, head_multiplier = settings["learning_rate"], settings["head_rate_factor"]
    groups = [
        {
            "params": [parameter],
            "lr": learning_rate
            * (head_multiplier if name.startswith(("classifier", "qa_")) else 1),
            "weight_decay": settings["weight_decay"] * (parameter.ndim == 2),
        }
        for name, parameter in model.named_parameters()
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6, fused=True)


def create_peer(settings: dict[str, Any]) -> Any:
    [entry] = settings["task_group_json"]
    transformers.set_seed(settings["seed"])
    if entry["task_name"] == "retrieval":
        from searching import SearchPeer

        return SearchPeer(settings, entry)
    return (AnswerPeer if entry["task_name"] == "question_answering" else LabelPeer)(
        settings, entry
    )


def train_model(settings: dict[str, Any], batch_size: int) -> list[float]:
    """Return the metric of each validation."""
    peer, step_count = create_peer(settings), settings["num_train_steps"]
    optimizer = build_optimizer(peer.model, settings)
    scheduler = transformers.get_linear_schedule_with_warmup(
        optimizer, settings["warmup_steps"], step_count
    )
    queue, metrics = [], []
    for step in range(1, step_count + 1):
        if len(queue) < batch_size:
            queue += random.sample(peer.train_rows, len(peer.train_rows))
        rows, queue = queue[:batch_size], queue[batch_size:]
        peer.model.train()
        peer.compute_loss(rows).backward()
        torch.nn.utils.clip_grad_norm_(peer.model.parameters(), settings["clip_norm"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % settings["validation_steps"] == 0 or step == step_count:
            peer.model.eval()
            with torch.no_grad():
                metrics.append(peer.compute_metric())
    return metrics


if __name__ == "__main__":
    print(max(train_model(yaml.safe_load(Path(sys.argv[1]).read_text()), int(sys.argv[2]))))
