"""Reads the memory and the name of this rank's GPU."""

import paddle

from ernie_mt.backend import gpu
from ernie_mt.config.gpus import GpuSpec, find_peak_flops


def read_gpu_spec(count: int) -> GpuSpec:
    """Describe a job of `count` GPUs that are like this rank's."""
    properties = paddle.device.cuda.get_device_properties(gpu.get_place())
    return GpuSpec(properties.total_memory, count, find_peak_flops(properties.name))
