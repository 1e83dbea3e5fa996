"""A description of a job's GPUs, from which defaults are computed without access to them."""

import re
from typing import NamedTuple

# Dense 16-bit TFLOP/s with float32 accumulation. The first key whose words a name has applies.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "H800 PCIE": 756,
    "H800": 989,
    "H20": 148,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A100": 312,
    "A800": 312,
    "A40": 150,
    "A10": 125,
    "A6000": 155,
    "V100 PCIE": 112,
    "V100": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


class GpuSpec(NamedTuple):
    """The GPUs of all ranks. The memory and the peak are those of one GPU."""

    memory_bytes: int
    device_count: int
    peak_flops: float | None = None  # In 16-bit FLOP/s; None if it is unknown.


def find_peak_flops(device_name: str) -> float | None:
    """Return the peak 16-bit FLOP/s of the GPU called `device_name`, if it is known."""
    words = set(re.findall("[A-Z0-9]+", device_name.upper()))
    if words & {"MIG", "LAPTOP"}:  # These have only a part of the named GPU's throughput.
        return None
    peaks = (peak for key, peak in _PEAK_TFLOPS.items() if words.issuperset(key.split()))
    return next((peak * 1e12 for peak in peaks), None)
