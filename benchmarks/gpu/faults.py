"""Faulty flash attention kernels, which the start-up check must detect."""

from typing import Any

import torch

from gpu import flash
from gpu.lowered_ir import Operator

_get_mask = flash.AttentionPattern.mask.func


def get_widened_mask(pattern: flash.AttentionPattern) -> torch.Tensor:
    """Return the mask with one key too many for each query."""
    mask = _get_mask(pattern)
    return mask | mask.roll(1, 1)


def run_backward_with_other_seed(op: Operator, device: str, *inputs: Any) -> Any:
    """Run the backward kernel with another dropout mask than the forward kernel's."""
    *others, seed, gradient = inputs
    return flash.run_backward(op, device, *others, seed + 1, gradient)
