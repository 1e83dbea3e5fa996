"""Releases memory, as Paddle keeps every scope and every freed GPU block until the process ends."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from ernie_mt.backend.session import Session


@contextmanager
def open_temporary_session(threads: int | None, on_gpu: bool) -> Iterator[Session]:
    """Yield a session, and free its variables on exit. Nothing may use it afterwards."""
    session = Session(threads, on_gpu)
    try:
        yield session
    finally:
        session.close()
        release_cached_memory(on_gpu)


def release_cached_memory(on_gpu: bool) -> None:
    """Return the GPU allocator's free blocks to the driver, for NCCL and for other processes."""
    if on_gpu:
        paddle.device.cuda.empty_cache()
