"""Sends the feeds of several program runs to the device in one transfer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ernie_mt.backend import ops

ALIGNMENT_BYTES = 256  # That of an allocation, which vectorized kernels expect.


def create_tensor(array: np.ndarray, device: Any) -> Any:
    """Return a copy of `array` on `device`. This waits for the device."""
    tensor = paddle.base.core.DenseTensor()
    tensor.set(array, device)
    return tensor


def list_host_feeds(program: paddle.static.Program) -> set[str]:
    """Return the names of the feeds that `ops.declare_host_feed` added to `program`."""
    feeds = (op.attrs() for op in program.global_block().ops if op.name() == "pd_op.data")
    return {attributes["name"] for attributes in feeds if attributes["place"].is_cpu_place()}


def upload_feeds(
    runs: Sequence[tuple[Mapping[str, np.ndarray], set[str]]], device: Any
) -> list[dict[str, Any]]:
    """Return each run's feeds as tensors. A run is its arrays, and its host feeds' names."""
    tensors: list[dict[str, Any]] = [{} for _ in runs]
    parts, size = [], 0
    for run_tensors, (feeds, host_names) in zip(tensors, runs, strict=True):
        for name, array in feeds.items():
            if name in host_names:
                run_tensors[name] = create_tensor(array, paddle.CPUPlace())
            else:
                parts.append((run_tensors, name, array, size))
                size += (array.nbytes // ALIGNMENT_BYTES + 1) * ALIGNMENT_BYTES
    if parts:
        packed = np.empty(size, np.uint8)
        for _, _, array, offset in parts:
            np.ndarray(array.shape, array.dtype, packed, offset)[...] = array
        buffer = create_tensor(packed, device)
        for run_tensors, name, array, offset in parts:
            run_tensors[name] = ops.create_view(
                buffer, offset, array.shape, array.dtype.name, device
            )
    return tensors
