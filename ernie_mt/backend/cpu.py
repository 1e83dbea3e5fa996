"""Makes Paddle's matrix products several times faster on AMD processors."""

import os
from pathlib import Path

_AVX512 = {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}


def detect_mkl_cpu_type(cpuinfo: str) -> str | None:
    """Return the MKL_DEBUG_CPU_TYPE for the text of /proc/cpuinfo, or None if none is needed.

    Without it, the MKL that Paddle bundles uses its slowest kernels on AMD processors.
    """
    fields = set(cpuinfo.split())
    if "AuthenticAMD" not in fields or not {"avx2", "fma"} <= fields:
        return None
    return "7" if fields >= _AVX512 else "5"


def select_mkl_kernels() -> None:
    """Set MKL_DEBUG_CPU_TYPE, which MKL reads at the process's first matrix product."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (cpu_type := detect_mkl_cpu_type(cpuinfo.read_text())):
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", cpu_type)
