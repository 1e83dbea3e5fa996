"""Prefetches a rank's steps, on a thread or in worker processes that partition its data shards."""

import fcntl
import os
import pickle
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
from loky.backend import get_context

from ernie_mt.batching.collator import MicroBatch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import DataLoader, ShardState
from ernie_mt.batching.prefetch import prefetch
from ernie_mt.utils.errors import InputError, JobError
from ernie_mt.utils.plugins import load_plugins
from ernie_mt.utils.processes import STOP_SIGNALS, exit_with_parent, retain_freed_memory

_PIPE_BYTES = 1 << 20
_PIPE_DTYPES = {np.dtype(np.int64): np.int32}  # Halves the bytes, so that a step fits in the pipe.

# The loader runs ahead of training, so each step carries the loader state to checkpoint after it.
StepData = tuple[list[MicroBatch], dict[int, ShardState]]


def iterate_batches(
    loader: DataLoader, steps: range, worker_count: int, plugins: Sequence[str] | None
) -> Generator[StepData]:
    """Yield the micro-batches of each of `steps`, and the loader state after that step.

    Args:
        worker_count: The number of worker processes; with 0, a thread builds the batches.
        plugins: Loaded in each worker process.
    """
    if not worker_count:
        yield from prefetch(_iterate_steps(loader, steps))
        return
    # Not a process pool: that may restart a worker whose memory has grown, and reset its shards.
    context = get_context("loky")
    pipes: list[Connection] = []
    with (
        closing(prefetch(_receive_step(pipes, loader.feed_schema) for _ in steps)) as received,
        ExitStack() as stack,
    ):
        for worker_loader in loader.partition_shards(worker_count):
            reader, writer = context.Pipe(duplex=False)
            with suppress(OSError):  # If a whole step fits in the pipe, the worker does not block.
                fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            # Pickled separately: a plugin's task cannot be unpickled before the plugin is loaded.
            arguments = writer, plugins, pickle.dumps(worker_loader), steps
            process = context.Process(target=_run_worker, args=arguments)
            with writer:
                process.start()
            pipes.append(reader)
            stack.callback(_kill_worker, process)
        # `yield from` would close the reading thread first, while it still waits for the workers.
        for step_data in received:  # noqa: UP028
            yield step_data


def _kill_worker(process: BaseProcess) -> None:
    if process.is_alive() and process.pid:
        os.kill(process.pid, signal.SIGKILL)
    process.join()


def _iterate_steps(loader: DataLoader, steps: range) -> Iterator[StepData]:
    return ((loader.get_batches(step), loader.state_dict()) for step in steps)


def _receive_step(pipes: list[Connection], feed_schema: FeedSchema) -> StepData:
    try:
        messages = [pipe.recv() for pipe in pipes]
    except (EOFError, OSError):
        raise JobError("a loader worker died; its output, if any, is above") from None
    batches = []
    states: dict[int, ShardState] = {}
    for message in messages:
        if isinstance(message, InputError):
            raise message
        worker_batches, worker_states = message
        for batch in worker_batches:
            batches.append(_cast_feeds(batch, lambda name, _: feed_schema.feeds[name].dtype))
        states |= worker_states
    return batches, states


def _cast_feeds(batch: MicroBatch, get_dtype: Callable[[str, Any], Any]) -> MicroBatch:
    """Return `batch` with each feed cast to `get_dtype(name, current_dtype)`."""
    items = batch.feeds.items()
    feeds = {name: array.astype(get_dtype(name, array.dtype), copy=False) for name, array in items}
    return batch._replace(feeds=feeds)


def _run_worker(
    pipe: Connection, plugins: Sequence[str] | None, pickled_loader: bytes, steps: range
) -> None:
    exit_with_parent()
    retain_freed_memory()
    # These signals reach the whole process group, and the rank needs data until it has saved.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    try:
        load_plugins(plugins)
        for batches, states in _iterate_steps(pickle.loads(pickled_loader), steps):
            for index, batch in enumerate(batches):
                batches[index] = _cast_feeds(batch, lambda _, dtype: _PIPE_DTYPES.get(dtype, dtype))
            pipe.send_bytes(pickle.dumps((batches, states), pickle.HIGHEST_PROTOCOL))
    except InputError as error:
        pipe.send(error)
