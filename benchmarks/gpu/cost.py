"""Estimates the time of lowered programs on an H100 from their bytes and FLOPs."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpu.lowered_ir import Operator

BYTES_PER_SECOND = 2.7e12
FLOPS = {2: 550e12, 4: 45e12, 8: 45e12}  # Of matrix products, by the bytes of an element.
FLASH_FLOPS = 200e12
FLASH_BLOCK = 128  # A window is computed in whole blocks of keys.
MIN_KERNEL_SECONDS = 2e-6
BLOCKING_COPY_SECONDS = 20e-6
NODE_GPU_COUNT = 8
LINK_BYTES_PER_SECOND, NETWORK_BYTES_PER_SECOND = 150e9, 40e9  # Within a node, and between nodes.

_WITHOUT_KERNEL = {"data", "parameter", "shadow_feed", "share_data", "shape64", "nop_"}
_WITHOUT_KERNEL |= {"combine", "unpack"}
_WITHOUT_KERNEL |= {"reshape_", "reshape_grad_", "unsqueeze_", "unsqueeze_grad_", "flatten_"}
# The index of an input of which the kernel reads only the shape, or only the rows that it returns.
_UNREAD_INPUTS = {"embedding": 1, "embedding_grad": 1, "gather": 0, "index_sample": 0, "slice": 0}
_UNREAD_INPUTS |= {"reshape_grad": 0, "slice_grad": 0, "concat_grad": 0, "sum_grad": 0, "fill_": 0}
_UNREAD_INPUTS |= {"full_like": 0, "numel": 0, "assign_": 1}
_PRODUCTS = {"matmul": 0, "fused_gemm_epilogue": 0, "baddbmm": 1}  # The index of the left factor.


class CostModel:
    """An observer of `Interpreter` for one of `gpu_count` GPUs.

    A kernel takes the longer of its memory time and its arithmetic time. The host is assumed to
    keep ahead of the device, and collectives on a second stream not to slow the first.
    """

    def __init__(self, gpu_count: int) -> None:
        self._gpu_count = gpu_count
        self.byte_count = self.blocking_copy_count = 0
        self.seconds_by_operator = Counter[str]()
        self._collective_end = 0.0
        self._all_reduced: dict[int, float] = {}  # By the id of a tensor, when it is complete.

    @property
    def seconds(self) -> float:
        return self.seconds_by_operator.total()

    def add_blocking_copies(self, count: int) -> None:
        self.blocking_copy_count += count
        self.seconds_by_operator["blocking copies"] += count * BLOCKING_COPY_SECONDS

    def __call__(self, op: Operator, inputs: list[Any], run: Callable[[], Any]) -> Any:
        results = run()
        if op.name.startswith("memcpy") or _reads_device_scalar(op, inputs):
            self.add_blocking_copies(1)
        if op.name in ("all_reduce_", "broadcast_"):
            self._add_collective(op, inputs[0])
        elif op.name == "nop_" and (end := self._all_reduced.pop(id(inputs[0]), None)):
            self.seconds_by_operator["all_reduce"] += max(end - self.seconds, 0)
        elif not (op.on_host or op.name in _WITHOUT_KERNEL):
            byte_count = _count_bytes(op, inputs, results)
            self.byte_count += byte_count
            seconds = (byte_count / BYTES_PER_SECOND, _estimate_arithmetic(op, inputs, results))
            self.seconds_by_operator[op.name.rstrip("_")] += max(*seconds, MIN_KERNEL_SECONDS)
        return results

    def _add_collective(self, op: Operator, tensor: torch.Tensor) -> None:
        passes = 2 * (self._gpu_count - 1) / self._gpu_count if op.name == "all_reduce_" else 1
        is_one_node = self._gpu_count <= NODE_GPU_COUNT
        bandwidth = LINK_BYTES_PER_SECOND if is_one_node else NETWORK_BYTES_PER_SECOND
        seconds = passes * tensor.nbytes / bandwidth
        if "execution_stream" in op.attributes:
            self._collective_end = max(self._collective_end, self.seconds) + seconds
            self._all_reduced[id(tensor)] = self._collective_end
        else:
            self.seconds_by_operator[op.name.rstrip("_")] += seconds


def _reads_device_scalar(op: Operator, inputs: list[Any]) -> bool:
    return op.name.rstrip("_") in ("dropout", "scale") and not inputs[1].is_cpu


def _iterate_device_tensors(values: Any) -> Iterator[torch.Tensor]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _iterate_device_tensors(value)
    elif torch.is_tensor(values) and not values.is_cpu:
        yield values


def _count_bytes(op: Operator, inputs: list[Any], results: Any) -> int:
    if op.name in ("index_add_", "scatter_"):  # They read and write only the given rows.
        return 3 * inputs[2].nbytes
    if (index := _UNREAD_INPUTS.get(op.name)) is not None:
        is_copy = op.name in ("embedding", "gather", "slice")
        inputs = [*inputs[:index], *inputs[index + 1 :], results if is_copy else None]
    if op.name.startswith("add_grad"):
        inputs = inputs[2:]
    return sum(tensor.nbytes for tensor in _iterate_device_tensors([inputs, results]))


def _estimate_arithmetic(op: Operator, inputs: list[Any], results: Any) -> float:
    name = op.name.rstrip("_")
    if name.startswith("flashmask_attention"):
        queries, pattern = inputs[0], inputs[3]
        key_counts = pattern.stops - pattern.starts
        if pattern.window is not None:
            key_counts = np.minimum(key_counts + FLASH_BLOCK, pattern.max_length)
        product_count = 5 if name.endswith("grad") else 2
        return 2 * product_count * int(key_counts.sum()) * queries[0, 0].numel() / FLASH_FLOPS
    if name in _PRODUCTS:
        left = inputs[_PRODUCTS[name]]
        return 2 * left.numel() * results.shape[-1] / FLOPS[left.element_size()]
    if name.removesuffix("_grad") in _PRODUCTS:
        left, product_count = inputs[0], sum(map(bool, op.outputs[:2]))
        return 2 * product_count * left.numel() * inputs[-1].shape[-1] / FLOPS[left.element_size()]
    return 0.0
