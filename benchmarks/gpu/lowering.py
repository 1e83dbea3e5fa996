"""Lowers programs as Paddle does for a GPU, on its CPU build. It needs g++.

The target device's kernels are empty, but have the data types and argument locations that Paddle
3.3.1's source registers for CUDA; `cuda_kernels.json` has the rows of the operators that we use.
So Paddle's own passes show each missing kernel, each copy to or from the host, and each operator
that runs in place.
"""

import ctypes
import json
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import ernie_mt.backend  # noqa: F401

# isort: split
import paddle

from gpu.lowered_ir import Operator, parse_program

KERNEL_TABLE = Path(__file__).with_name("cuda_kernels.json")


def lower_program(program: paddle.static.Program) -> list[Operator]:
    """Return the operators that Paddle's executor would run for `program` on a GPU."""
    clone = program.clone()
    # pybind11 stores the C++ pointer directly after the Python object's header.
    pointer = ctypes.c_void_p.from_address(id(clone) + object.__basicsize__)
    return parse_program(load_kernels().lower_program(pointer).decode())


@cache
def load_kernels() -> ctypes.CDLL:
    """Register the kernels. Paddle builds a GPU-only operator only after that."""
    root = Path(paddle.__file__).parent
    flags = ["-std=c++17", "-w", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE"]
    flags += [f"-I{root}/include", f"-I{root}/include/third_party"]
    libraries = [f"{root}/base/libpaddle.so", f"-L{root}/libs", "-lphi_core", "-lcommon"]
    with TemporaryDirectory() as directory:
        source, path = Path(__file__).with_suffix(".cc"), f"{directory}/lowering.so"
        subprocess.run(["g++", *flags, source, "-o", path, *libraries], check=True)
        library = ctypes.CDLL(path)
    library.register_device()
    library.lower_program.restype = ctypes.c_char_p
    for name, row in json.loads(KERNEL_TABLE.read_text()).items():
        locations = []  # An argument is on the device unless the row has a letter for it.
        for is_output, side in enumerate(("inputs", "outputs")):
            count = library.count_arguments(name.encode(), is_output)
            locations.append(row.get(side, "").ljust(count, "d").encode())
        for dtype in row["dtypes"].split():
            library.register_kernel(name.encode(), int(getattr(paddle, dtype)), *locations)
    return library
