"""Estimates a run's length from a few seconds of training a temporary copy of its model."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from ernie_mt.backend.memory import open_temporary_session
from ernie_mt.batching.loader import DataLoader, TaskMixtures
from ernie_mt.batching.schedule import BatchSchedule
from ernie_mt.config.presets import DEFAULT_CPU_SECONDS, DEFAULT_EPOCHS, DEFAULT_GPU_SECONDS
from ernie_mt.run_config.configs import EngineConfig
from ernie_mt.run_config.defaults import VALIDATION_COUNT
from ernie_mt.run_config.inputs import RunInputs
from ernie_mt.run_config.schedules import build_batch_schedule, build_data_stages, list_run_stages
from ernie_mt.tasks.stages import scale_stage_ends
from ernie_mt.training.engine import TrainEngine

MIN_DEFAULT_STEPS, MAX_STEPS = 100, 10**12
TIMING_SECONDS = 3
# The first steps also lower the programs and grow the heap.
UNTIMED_STEPS = 3


class StepTiming(NamedTuple):
    """The seconds of one full micro-batch, and of one update."""

    batch_seconds: float
    update_seconds: float


def estimate_length(inputs: RunInputs, config: EngineConfig, world_size: int) -> tuple[int, float]:
    """Return the steps to train, and the seconds that they and their validations should take.

    The length fills `--minutes` if that is set, and is otherwise the default.
    """
    start_time = time.monotonic()
    settings, data, schema = inputs.settings, inputs.data, config.feed_schema
    schedule = build_batch_schedule(settings, schema.task_group)
    stages = list_run_stages(settings, schema.task_group)
    data_stages = build_data_stages(settings, schema.task_group, data)
    # If the earlier stages end at step 0, every step is in stage `index`.
    loaders = [
        DataLoader(data.train, schema, config.seed, stage_ends=[0] * index, data_stages=data_stages)
        for index in range(len(stages))
    ]
    timings = measure_timings(config, loaders)

    def estimate_seconds(step_count: int) -> float:
        ends = settings.stage_ends or scale_stage_ends(stages, step_count)
        return sum_step_seconds(timings, ends, step_count, schedule, world_size)

    def count_steps_within(seconds: float) -> int:
        return bisect_right(range(1, MAX_STEPS), seconds, key=estimate_seconds)

    mixtures = [data.lm_valid, *data.valid.values()]
    sizes = (sum(documents.token_count for documents, _ in mixture) for mixture in mixtures)
    scored_tokens = sum(min(size, settings.valid_tokens) for size in sizes)
    batch_count = (VALIDATION_COUNT + len(stages) - 1) * scored_tokens / schema.batch_size
    # A forward pass takes about a third of the time of a micro-batch.
    validation_seconds = batch_count / world_size * timings[-1].batch_seconds / 3
    if settings.minutes:
        budget = settings.minutes * 60
        seconds = max(budget - validation_seconds - (time.monotonic() - start_time), budget / 2)
        steps = max(count_steps_within(seconds), 1)
    else:
        seconds = DEFAULT_GPU_SECONDS if config.runtime.on_gpu else DEFAULT_CPU_SECONDS
        epoch_steps = int(schedule.count_steps(DEFAULT_EPOCHS * data.token_count))
        steps = max(min(epoch_steps, count_steps_within(seconds)), MIN_DEFAULT_STEPS)
    return steps, estimate_seconds(steps) + validation_seconds


def sum_step_seconds(
    timings: Sequence[StepTiming],
    stage_ends: Sequence[int],
    step_count: int,
    schedule: BatchSchedule,
    world_size: int,
) -> float:
    """Return the time of the first `step_count` steps, given the `timings` of each stage."""
    bounds = [0, *(min(max(end, 0), step_count) for end in stage_ends), step_count]
    seconds = 0.0
    for timing, (start, stop) in zip(timings, pairwise(bounds), strict=True):
        local_tokens = (schedule.count_tokens(stop) - schedule.count_tokens(start)) / world_size
        seconds += local_tokens / schedule.batch_size * timing.batch_seconds
        seconds += (stop - start) * timing.update_seconds
    return seconds


def measure_step_seconds(config: EngineConfig, mixtures: TaskMixtures, micro_batches: int) -> float:
    """Return the time of a step of `micro_batches` on this rank alone."""
    [timing] = measure_timings(config, [DataLoader(mixtures, config.feed_schema, config.seed)])
    return timing.batch_seconds * micro_batches + timing.update_seconds


def measure_timings(config: EngineConfig, loaders: Sequence[DataLoader]) -> list[StepTiming]:
    """Time the steps of each of `loaders` on this rank alone, for `TIMING_SECONDS` in total."""
    on_gpu, results, steps = config.runtime.on_gpu, list[StepTiming](), count(1)
    with open_temporary_session(config.runtime.threads, on_gpu) as session:
        engine = TrainEngine(config, session=session)
        for loader in loaders:
            timings: list[StepTiming] = []
            untimed_count = 1 if results else UNTIMED_STEPS
            while np.sum(timings[untimed_count:]) <= TIMING_SECONDS / len(loaders):
                timings.append(_time_step(engine, loader, next(steps), on_gpu))
            results.append(StepTiming(*np.mean(timings[untimed_count:], axis=0).tolist()))
    return results


def _time_step(engine: TrainEngine, loader: DataLoader, step: int, on_gpu: bool) -> StepTiming:
    start_time = time.monotonic()
    [batch] = loader.get_batches(step)
    if on_gpu:  # On a CPU, the loader competes with the model for cores.
        start_time = time.monotonic()
    [batch] = engine.pool_negatives([batch])
    engine.accumulator.accumulate_batch(batch.feeds)
    engine.accumulator.read_metrics()  # Reading waits for the device.
    update_time = time.monotonic()
    engine.update_weights(step, learning_rate=0.0)
    engine.updater.read_status()
    return StepTiming(update_time - start_time, time.monotonic() - update_time)
