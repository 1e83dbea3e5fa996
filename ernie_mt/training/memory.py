"""Finds a micro-batch that fits in memory, and explains a run that does not fit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.schedule import get_min_batch_size
from ernie_mt.config.loading import dump_settings
from ernie_mt.config.schema import TrainSettings
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.training.memory_trial import MemoryTrial
from ernie_mt.utils.errors import OutOfMemoryError

logger = logging.getLogger(__name__)


def fit_micro_batch(trial: MemoryTrial, process_group: ProcessGroup) -> TrainSettings:
    """Return settings whose micro-batch fits on every rank, or else is the smallest. A collective.

    After each failure, `batch_size` is divided and `micro_batches` multiplied by the same number.
    """
    settings, schema = trial.settings, trial.config.feed_schema
    while sizes := _split_micro_batch(dump_settings(settings), schema):
        if not any(process_group.all_gather(trial.is_out_of_memory(settings.batch_tokens))):
            break
        logger.warning(
            f"Out of memory with batch_size {settings.batch_size}; trying {_format_flags(sizes)}, "
            "which keep the tokens per step"
        )
        settings = settings.model_copy(update=sizes)
    return settings


@contextmanager
def translate_memory_error(settings: dict[str, Any], schema: FeedSchema) -> Iterator[None]:
    """Raise an OutOfMemoryError that suggests other `settings`, in place of a MemoryError."""
    try:
        yield
    except MemoryError:  # Paddle raises it too, for the host's memory and a GPU's.
        fixes = []
        if not settings["use_recompute"]:
            fixes.append("--use_recompute, which a resumed run may add")
        if sizes := _split_micro_batch(settings, schema):
            fixes.append(
                f"{_format_flags(sizes)}, which keep the tokens per step but start a new run"
            )
        advice = ", or ".join(fixes or ["a smaller --max_seq_len or --model"])
        raise OutOfMemoryError(f"out of memory; try {advice}") from None


def _split_micro_batch(settings: dict[str, Any], schema: FeedSchema) -> dict[str, int]:
    """The next smaller `batch_size` with the `micro_batches` of the same step; empty if none."""
    size = settings["batch_size"]
    min_size = get_min_batch_size(
        schema.task_group, schema.max_seq_len if settings["in_tokens"] else 1
    )
    for divisor in range(2, size // min_size + 1):
        if size % divisor == 0:
            count = settings["micro_batches"] * divisor
            return {"batch_size": size // divisor, "micro_batches": count}
    return {}


def _format_flags(values: dict[str, int]) -> str:
    return " ".join(f"--{name} {value}" for name, value in values.items())
