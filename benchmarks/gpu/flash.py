"""FlashMask attention for the interpreter: dense on a CPU, and FlashAttention 2 on a GPU."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from gpu.lowered_ir import Operator


class AttentionPattern:
    """[keys, 2] FlashMask indices: a key is masked from the first row on, and before the second."""

    def __init__(self, indices: np.ndarray, device: str) -> None:
        self.stops, self.starts = indices.T
        self._device, rows = device, np.arange(len(indices))
        self._boundaries = np.append(np.flatnonzero(self.starts == rows), len(rows))
        self.max_length = int(np.diff(self._boundaries).max())
        distance = int((rows - self.starts).max())
        self.window = distance if distance < self.max_length - 1 else None

    @cached_property
    def offsets(self) -> torch.Tensor:
        """The first row of each text, and then the row count."""
        return torch.tensor(self._boundaries, dtype=torch.int32, device=self._device)

    @cached_property
    def mask(self) -> torch.Tensor:
        """[queries, keys], true where the query attends."""
        rows = np.arange(len(self.starts))[:, None]
        return torch.from_numpy((rows < self.stops) & (rows >= self.starts))


def run_forward(op: Operator, device: str, *inputs: Any) -> tuple[Any, ...]:
    """Return the output, no softmax, the state of the backward pass, and the seed."""
    *tensors, pattern, seed = inputs
    if device == "meta":
        return torch.empty_like(tensors[0]), None, None, seed
    state = _compute_attention(tensors, pattern, seed, op.attributes["dropout"])
    return state[0].detach(), None, state, seed


def run_backward(op: Operator, device: str, *inputs: Any) -> tuple[torch.Tensor, ...]:
    """On a CPU the dropout mask is drawn again from this operator's seed, as the kernel does."""
    *tensors, pattern, _, state, seed, gradient = inputs
    if device == "meta":
        return tuple(map(torch.empty_like, tensors))
    if device == "cpu":
        state = _compute_attention(tensors, pattern, seed, op.attributes["dropout"])
    return torch.autograd.grad(*state, gradient)


@torch.enable_grad()
def _compute_attention(
    tensors: list[torch.Tensor], pattern: AttentionPattern, seed: torch.Tensor, rate: float
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return the [1, rows, heads, size] output, and the leaves of its graph."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    dtype = leaves[0].dtype
    assert dtype in (torch.bfloat16, torch.float16) and seed.is_cpu
    if rate:
        torch.manual_seed(int(seed.sum()))
    if leaves[0].is_cuda:
        sizes = (pattern.offsets, pattern.offsets, pattern.max_length, pattern.max_length)
        windows = {"window_size_left": pattern.window, "window_size_right": pattern.window}
        output = torch.ops.aten._flash_attention_forward(
            *(x.squeeze(0) for x in leaves), *sizes, rate, False, False, **windows
        )[0]
        return output.unsqueeze(0), leaves
    queries, keys, values = (x.float().transpose(1, 2) for x in leaves)
    scores = queries @ keys.mT / queries.shape[-1] ** 0.5
    weights = torch.dropout(scores.masked_fill(~pattern.mask, -torch.inf).softmax(-1), rate, True)
    return (weights @ values).transpose(1, 2).to(dtype).contiguous(), leaves
