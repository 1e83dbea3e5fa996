"""Tries a training step in a child process, to learn whether it fits in memory.

A process does not recover from a failed allocation: it keeps the heap, and some kernels crash.
"""

import errno
import mmap
import os
import pickle
import resource
import sys
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

from loky.backend import get_context

from ernie_mt.backend.memory import release_cached_memory
from ernie_mt.backend.session import use_static_mode
from ernie_mt.batching.loader import DataLoader, TaskMixtures
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.builders import has_importable_tasks
from ernie_mt.run_config.configs import EngineConfig
from ernie_mt.training.engine import TrainEngine
from ernie_mt.utils.plugins import load_plugins
from ernie_mt.utils.processes import exit_with_parent

# The trial leaves memory for the run's collectives, threads and other examples.
TRIAL_SIZE_FACTOR, RESERVED_ADDRESS_BYTES = 1.1, 1 << 30
_OUT_OF_MEMORY_STATUS = 3


class MemoryTrial(NamedTuple):
    """What each rank needs to try the steps of a new run."""

    settings: TrainSettings
    config: EngineConfig
    mixtures: TaskMixtures

    @property
    def is_applicable(self) -> bool:
        """Without a limit, the host overcommits its memory, and no allocation fails."""
        group, plugins = self.config.feed_schema.task_group, self.settings.plugin or []
        can_fail = self.config.runtime.on_gpu or _has_memory_limit()
        return can_fail and has_importable_tasks(group, plugins)

    def is_out_of_memory(self, batch_size: int) -> bool:
        """Try micro-batches of `batch_size` tokens. The run itself reports any other error."""
        on_gpu = self.config.runtime.on_gpu
        release_cached_memory(on_gpu)
        schema = replace(self.config.feed_schema, batch_size=ceil(TRIAL_SIZE_FACTOR * batch_size))
        # Pickled separately: a plugin's task cannot be unpickled before the plugin is loaded.
        pickled = pickle.dumps((replace(self.config, feed_schema=schema), self.mixtures))
        arguments = self.settings.plugin, pickled, 0 if on_gpu else _read_mapped_bytes()
        process = get_context("loky").Process(target=_run_trial, args=arguments)
        process.start()
        process.join()
        has_crashed = process.exitcode < 0 and _has_memory_limit()
        return process.exitcode == _OUT_OF_MEMORY_STATUS or has_crashed


def _has_memory_limit() -> bool:
    limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(soft_limit != resource.RLIM_INFINITY for soft_limit, _ in limits)


def _run_trial(plugins: Sequence[str] | None, pickled_arguments: bytes, parent_bytes: int) -> None:
    exit_with_parent()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    load_plugins(plugins)
    # The limit applies to the parent too, which has mapped more.
    reserved_bytes = RESERVED_ADDRESS_BYTES + max(parent_bytes - _read_mapped_bytes(), 0)
    try:
        with mmap.mmap(-1, reserved_bytes, mmap.MAP_PRIVATE), use_static_mode():
            _run_steps(*pickle.loads(pickled_arguments))
    except (MemoryError, OSError) as error:
        is_memory_error = isinstance(error, MemoryError) or error.errno == errno.ENOMEM
        os._exit(_OUT_OF_MEMORY_STATUS if is_memory_error else 1)


def _read_mapped_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def _run_steps(config: EngineConfig, mixtures: TaskMixtures) -> None:
    """Update a new model on each task and source, twice, as the heap grows in the second step."""
    engine, loader = TrainEngine(config), DataLoader(mixtures, config.feed_schema, config.seed)
    for step in (1, 2):
        for batch in loader.iterate_task_batches():
            engine.accumulator.accumulate_batch(batch.feeds)
            engine.accumulator.read_metrics()  # Reading waits for the device.
        engine.update_weights(config.optimizer.embedding_only_steps + step, learning_rate=0.0)
        engine.updater.read_status()
