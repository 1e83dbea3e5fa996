"""Collects the statistics of the steps between two waits for the device and the other ranks."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ernie_mt.batching.collator import MicroBatch
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.optim.check import UpdateStatus
from ernie_mt.run_config.configs import RunConfig
from ernie_mt.run_config.costs import count_flops
from ernie_mt.training.engine import TrainEngine
from ernie_mt.training.metrics import MetricAccumulator
from ernie_mt.utils.errors import JobError

# The launcher kills a rank 10 to 30 s after signalling it, so ranks synchronize this often.
SYNC_INTERVAL_SECONDS = 2.0


class StepStats(NamedTuple):
    """Statistics of all ranks, equal on each."""

    tokens: int  # This and the times cover the steps since the last synchronization.
    seconds: float
    data_wait_seconds: float  # On the slowest rank.
    metrics: dict[str, float]  # Means since the last `reset_metrics`.
    throughput: dict[str, float]  # Likewise: `tokens_per_second`, and `mfu` if the peak is known.
    update_status: UpdateStatus


class StepMonitor:
    """Counts on the host, and reads from the device only in `synchronize`."""

    def __init__(self, engine: TrainEngine, process_group: ProcessGroup, config: RunConfig) -> None:
        self._engine, self._process_group, self._config = engine, process_group, config
        self.reset_metrics()
        self._batches: list[MicroBatch] = []
        self._step_count, self._sync_interval = 0, 1
        self._data_wait_seconds = 0.0
        self._start_time = time.monotonic()

    @property
    def is_sync_due(self) -> bool:
        return self._step_count >= self._sync_interval

    def measure_wait[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, and count the time that they take as waiting for data."""
        start_time = time.monotonic()
        for item in items:
            self._data_wait_seconds += time.monotonic() - start_time
            yield item
            start_time = time.monotonic()

    def record_step(self, batches: list[MicroBatch]) -> None:
        """Count a step of this rank's `batches`."""
        self._batches += (batch._replace(feeds={}) for batch in batches)
        self._step_count += 1

    def restart_clock(self) -> None:
        """Exclude the time since `synchronize`, such as validation, from the training time."""
        self._start_time = time.monotonic()

    def reset_metrics(self) -> None:
        """Start a new averaging window."""
        self._metrics = MetricAccumulator()
        self._window_totals = np.zeros(3)  # The tokens, FLOPs and seconds of all ranks.

    def synchronize(self) -> StepStats:
        """Wait for the device and all ranks. At least one step must have been recorded."""
        engine, batches, step_count = self._engine, self._batches, self._step_count
        update_status = engine.updater.read_status()
        loss_factors = engine.label_weighting.read_factors(len(batches))
        rows = zip(batches, engine.accumulator.read_metrics(), loss_factors, strict=True)
        for batch, row_metrics, factors in rows:
            if math.isfinite(row_metrics["loss"]):  # Otherwise its step was skipped.
                self._metrics.add(batch, row_metrics, factors)
        now = time.monotonic()
        lengths = np.concatenate([batch.lengths for batch in batches])
        masked_count = sum(batch.masked for batch in batches)
        work = int(lengths.sum()), count_flops(self._config.engine.model, lengths, masked_count)
        local = (*work, now - self._start_time, self._data_wait_seconds, self._metrics)
        gathered = self._process_group.all_gather((*local, update_status.grad_norm))
        tokens, flops, seconds, waits, metrics, norms = zip(*gathered, strict=True)
        if not np.allclose(norms, norms[0], rtol=1e-4, atol=0, equal_nan=True):
            raise JobError(
                f"the ranks' gradient norms differ, from {min(norms):g} to {max(norms):g}, so the "
                "all-reduce is faulty; run again with --disable_optimizations overlapped_all_reduce"
            )
        self._window_totals += sum(tokens), sum(flops), seconds[0]

        max_interval = engine.accumulator.capacity * step_count // len(batches)
        interval = int(SYNC_INTERVAL_SECONDS * step_count / seconds[0])
        self._sync_interval = max(min(interval, max_interval), 1)
        self._batches, self._step_count, self._data_wait_seconds, self._start_time = [], 0, 0.0, now
        merged = MetricAccumulator.merge(metrics)
        means = {} if merged.is_empty else merged.compute_means()
        throughput = self._compute_throughput()
        return StepStats(sum(tokens), seconds[0], max(waits), means, throughput, update_status)

    def _compute_throughput(self) -> dict[str, float]:
        tokens, flops, seconds = self._window_totals.tolist()
        throughput = {"tokens_per_second": tokens / seconds}
        if peak_flops := self._config.logging.peak_flops:
            world_size = self._process_group.rank_info.world_size
            throughput["mfu"] = flops / (seconds * peak_flops * world_size)
        return throughput
