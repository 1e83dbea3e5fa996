"""The learning rate, as a function of the step."""

from math import sqrt

from ernie_mt.run_config.configs import SchedulerConfig


def compute_learning_rate(config: SchedulerConfig, step: int) -> float:
    """Return the learning rate of the update that completes `step`, counted from 1."""
    offset = config.embedding_only_steps
    if step <= offset:
        return config.embedding_only_learning_rate
    return config.learning_rate * _compute_factor(
        config, step - offset, config.total_steps - offset
    )


def _compute_factor(config: SchedulerConfig, step: int, total_steps: int) -> float:
    if config.warmup_steps == 0:
        return 1.0
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    if config.name == "noam_decay":
        return sqrt(config.warmup_steps / step)
    remaining_fraction = (total_steps - step + 1) / total_steps
    if config.name == "linear_warmup_decay":
        return remaining_fraction
    return min(1.0, remaining_fraction / config.decay_fraction)
