"""The defaults that depend on the GPUs, as pure functions of their description."""

from math import ceil, sqrt
from typing import Any

import numpy as np

from ernie_mt.config import presets
from ernie_mt.config.gpus import GpuSpec
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.costs import count_flops, estimate_memory_bytes

# Outside this range, a GPU waits for kernel launches, or gains nothing from a larger micro-batch.
MIN_MICRO_BATCH, MAX_MICRO_BATCH = 2048, 65_536
USABLE_MEMORY_FRACTION = 0.85
MIN_STEP_COUNT = 10_000  # A run that would have fewer steps gets smaller ones.
MAX_LEARNING_RATE_FACTOR = 2.0
ASSUMED_MFU, ASSUMED_PEAK_FLOPS = 0.3, 100e12
LOADER_TOKENS_PER_SECOND = 1e6  # Of one process, at the low end.
# Each preset, largest first, with the training tokens from which it is the default.
_MIN_TRAINING_TOKENS = {
    "modern-large": 200e9,
    "modern-base": 2e9,
    "modern-small": 200e6,
    "modern-mini": 20e6,
}


def estimate_tokens_per_second(
    config: ModelConfig, max_seq_len: int, mask_rate: float, gpus: GpuSpec
) -> float:
    """Return the throughput of one of `gpus`, at `ASSUMED_MFU`."""
    text_flops = count_flops(config, np.array([max_seq_len]), mask_rate * max_seq_len)
    return ASSUMED_MFU * (gpus.peak_flops or ASSUMED_PEAK_FLOPS) * max_seq_len / text_flops


def select_preset(settings: TrainSettings, token_count: int, vocab_size: int, gpus: GpuSpec) -> str:
    """Return the largest preset that the text, the time budget and the memory suffice for."""
    for preset, min_tokens in _MIN_TRAINING_TOKENS.items():
        recipe = presets.get_preset_recipe(preset, settings.optimizer)
        filled = settings.fill_unset(recipe)
        config = ModelConfig(**presets.get_preset_config(preset), vocab_size=vocab_size)
        if (
            _estimate_training_tokens(filled, config, token_count, gpus) >= min_tokens
            and _find_max_micro_batch(filled, config, gpus) >= MIN_MICRO_BATCH
        ):
            return preset
    return "modern-tiny"


def compute_step_defaults(
    requested: TrainSettings,
    recipe: dict[str, Any],
    step_recipe: presets.StepRecipe,
    config: ModelConfig,
    min_batch_size: int,
    token_count: int,
    gpus: GpuSpec,
) -> dict[str, Any]:
    """Return the `batch_size` in tokens, `micro_batches` and `learning_rate` of a run on `gpus`.

    Args:
        requested: The user's settings. If it has one of the sizes, the other completes the step.
        recipe: The defaults on a CPU, whose `batch_size` is also the smallest default step.
        min_batch_size: The fewest tokens that a micro-batch of the run may have.
        token_count: The size of the training text.
    """
    settings = requested.fill_unset(recipe)
    training_tokens = _estimate_training_tokens(settings, config, token_count, gpus)
    step_tokens = _round_down_to_power_of_two(training_tokens / MIN_STEP_COUNT)
    step_tokens = min(max(step_tokens, recipe["batch_size"]), step_recipe.step_tokens)

    if requested.batch_size:
        batch_size = settings.batch_tokens
        local_count = max(round(step_tokens / gpus.device_count / batch_size), 1)
        if settings.ernie_config_path:  # ERNIE's scripts give a rank's whole step as batch_size.
            local_count = 1
        micro_batches = requested.micro_batches or local_count * gpus.device_count
    else:
        limit = max(_find_max_micro_batch(settings, config, gpus), min_batch_size)
        micro_batches = (
            requested.micro_batches
            or ceil(step_tokens / gpus.device_count / limit) * gpus.device_count
        )
        # A multiple of a power of two, so that it can be halved if it does not fit after all.
        batch_size = ceil(step_tokens / micro_batches / MIN_MICRO_BATCH) * MIN_MICRO_BATCH
        batch_size = min(max(batch_size, min_batch_size), limit)

    factor = sqrt(batch_size * micro_batches / step_recipe.reference_tokens)
    learning_rate = step_recipe.learning_rate * min(factor, MAX_LEARNING_RATE_FACTOR)
    return {
        "batch_size": batch_size,
        "micro_batches": micro_batches,
        "learning_rate": float(f"{learning_rate:.2g}"),
    }


def count_loader_workers(tokens_per_second: float, core_count: int) -> int:
    """Return the processes that supply twice `tokens_per_second`, and leave the rank a core."""
    return max(min(ceil(2 * tokens_per_second / LOADER_TOKENS_PER_SECOND), core_count - 1), 1)


def _estimate_training_tokens(
    settings: TrainSettings, config: ModelConfig, token_count: int, gpus: GpuSpec
) -> float:
    """Epochs beyond the default number add too little to justify a larger model or step."""
    assert settings.max_seq_len and settings.mask_rate
    epochs = min(settings.epoch or presets.DEFAULT_EPOCHS, presets.DEFAULT_EPOCHS)
    seconds = 60 * settings.minutes if settings.minutes else presets.DEFAULT_GPU_SECONDS
    speed = estimate_tokens_per_second(config, settings.max_seq_len, settings.mask_rate, gpus)
    return min(epochs * token_count, seconds * speed * gpus.device_count)


def _find_max_micro_batch(settings: TrainSettings, config: ModelConfig, gpus: GpuSpec) -> int:
    """The largest power of two that is estimated to fit, or 0."""
    assert settings.mask_rate
    size, usable_bytes = MAX_MICRO_BATCH, USABLE_MEMORY_FRACTION * gpus.memory_bytes
    options = settings.mask_rate, settings.use_recompute
    while size and estimate_memory_bytes(config, size, *options) > usable_bytes:
        size //= 2
    return size


def _round_down_to_power_of_two(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)
