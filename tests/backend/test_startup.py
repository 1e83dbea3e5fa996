"""What importing Paddle does to the process."""

import subprocess
import sys

import pytest

from ernie_mt.backend.cpu import detect_mkl_cpu_type


def test_paddle_import_leaves_the_root_logger_unchanged():
    # This package's `__init__` does not import the backend, so its modules must.
    code = (
        "import logging, ernie_mt.distributed.collectives\n"
        "print(logging.root.level, logging.root.handlers)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "30 []\n"


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("AuthenticAMD avx2 fma avx512f avx512cd avx512bw avx512dq avx512vl", "7"),
        ("AuthenticAMD avx avx2 fma", "5"),
        ("AuthenticAMD avx fma", None),
        ("GenuineIntel avx2 fma", None),
    ],
)
def test_mkl_cpu_type_is_set_only_for_amd_with_avx2(cpuinfo, expected):
    assert detect_mkl_cpu_type(cpuinfo) == expected
