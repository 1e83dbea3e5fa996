"""Checks that the collectives give the right sums, before a run depends on them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle

from ernie_mt.backend import ops
from ernie_mt.backend.flat_buffer import FlatBuffer
from ernie_mt.backend.memory import open_temporary_session
from ernie_mt.backend.session import Session, declare_view
from ernie_mt.distributed.collectives import CollectiveProgram, add_overlapped_all_reduce
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.utils.errors import summarize_error

ELEMENT_COUNT = 8_000_000
_ADDITION_COUNT = 20  # They keep the device busy, so a collective that starts early misses some.


def measure_collectives(process_group: ProcessGroup, on_gpu: bool) -> float:
    """Return the seconds of an all-reduce of `ELEMENT_COUNT` numbers. This is a collective.

    Raises:
        ArithmeticError: That or a broadcast gave a wrong result.
    """
    rank, size = process_group.rank_info.rank, process_group.rank_info.world_size
    with _open_buffer(on_gpu) as (session, buffer):
        broadcast = CollectiveProgram(session, buffer, [["x"]], [size - 1])
        all_reduce = CollectiveProgram(session, buffer, [["x"]])
        # The first collective also connects the ranks, so the second one is timed.
        for collective, expected in ((broadcast, size), (all_reduce, size * (size + 1) // 2)):
            session.set_variable("x", np.full(ELEMENT_COUNT, rank + 1))
            start_time = time.monotonic()
            collective()
            _check_values(session, expected)
        return time.monotonic() - start_time


def find_overlap_error(process_group: ProcessGroup, on_gpu: bool) -> str | None:
    """Return how an all-reduce on a second stream fails on any rank, or None. A collective."""
    reason, size = None, process_group.rank_info.world_size
    try:
        if on_gpu:
            ops.connect_gpus()
        with _open_buffer(on_gpu) as (session, buffer):
            with session.build_program() as (program, _):
                total = declare_view("x", buffer.views["x"])
                for _ in range(_ADDITION_COUNT):
                    ops.add_in_place(total, paddle.ones([ELEMENT_COUNT], "float32"))
                add_overlapped_all_reduce(program, buffer, [["x"]], "")
            for _ in range(2):  # The second run adds to the first one's result.
                session.run_program(program)
            _check_values(session, _ADDITION_COUNT * size * (size + 1))
    except Exception as failure:  # Paddle raises whichever type its C++ error maps to.
        reason = f"failed: {summarize_error(failure)}"
    return next(filter(None, process_group.all_gather(reason)), None)


@contextmanager
def _open_buffer(on_gpu: bool) -> Iterator[tuple[Session, FlatBuffer]]:
    with open_temporary_session(None, on_gpu) as session:
        buffer = FlatBuffer(session, "buffer", {"x": [ELEMENT_COUNT]})
        buffer.create_variables("")
        yield session, buffer


def _check_values(session: Session, expected: float) -> None:
    actual = session.read_variables(["x"])["x"]
    if not np.allclose(actual, expected, rtol=1e-6):
        raise ArithmeticError(f"expected {expected}, got {actual.min()} to {actual.max()}")
