"""Finds this rank's GPU, and what it supports."""

import os

import paddle

from ernie_mt.utils.errors import ConfigError

_AMPERE = (8, 0)  # The first compute capability with bfloat16 and flash attention.
_MAX_HEAD_SIZE = 256


def resolve_use_gpu(use_cuda: bool | None) -> bool:
    """Return whether to compute on a GPU. If `use_cuda` is None, use one if it is available."""
    if use_cuda and not paddle.is_compiled_with_cuda():
        raise ConfigError(
            "--use_cuda needs the GPU build of Paddle: run `PADDLE_GPU_INDEX=INDEX "
            "run_scripts/setup.sh`, with the index that Paddle's install page gives for your CUDA; "
            "or pass --use_cuda false"
        )
    is_available = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
    if use_cuda and not is_available:
        raise ConfigError("Paddle finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return is_available and use_cuda is not False


def get_place() -> paddle.CUDAPlace:
    """Return this rank's GPU, as Paddle's device type."""
    return paddle.CUDAPlace(_get_device_index())


def get_device_name() -> str:
    """Return the model name of this rank's GPU."""
    return paddle.device.cuda.get_device_name(_get_device_index())


def has_bfloat16() -> bool:
    """Whether this rank's GPU supports bfloat16."""
    return paddle.device.cuda.get_device_capability(_get_device_index()) >= _AMPERE


def supports_head_size(head_size: int) -> bool:
    """Whether flash attention has a kernel for `head_size`."""
    return head_size % 8 == 0 and head_size <= _MAX_HEAD_SIZE


def _get_device_index() -> int:
    """The launcher selects a different GPU for each rank."""
    return int(os.environ.get("FLAGS_selected_gpus", "0").split(",")[0])
