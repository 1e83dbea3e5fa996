"""Fills in the settings that the user left unset."""

import logging
import re
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from ernie_mt.batching.schedule import get_min_batch_size
from ernie_mt.checkpoint.model_directory import PretrainedModel
from ernie_mt.config import presets
from ernie_mt.config.gpus import GpuSpec
from ernie_mt.config.model_config import ModelConfig, load_model_config
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config import gpu_defaults
from ernie_mt.run_config.data_splits import DataSplits
from ernie_mt.run_config.model_overrides import apply_model_overrides
from ernie_mt.run_config.schedules import build_batch_schedule, list_run_stages
from ernie_mt.tasks import TaskGroup, load_task_group
from ernie_mt.tasks.stages import check_stage_ends, scale_stage_ends
from ernie_mt.utils.errors import ConfigError, TokenizerError
from ernie_mt.utils.processes import RankInfo, count_compute_cores

logger = logging.getLogger(__name__)

WARMUP_FRACTION = 0.05
VALIDATION_COUNT = 4
MIN_SAVE_STEPS = 500
FINETUNE_ROWS, RETRIEVAL_ROWS = 32, 64  # In a step, on average.
FINETUNE_EPOCHS, MAX_FINETUNE_EPOCHS = 3, 30
# Few rows, or many classes, need more steps than three epochs have.
MIN_FINETUNE_STEPS, STEPS_PER_CLASS = 200, 10


class DataSize(NamedTuple):
    """What the recipes read from the training data."""

    token_count: int
    vocab_size: int
    epoch_tokens: int = 0  # With the records' special tokens.
    record_count: int = 0


def resolve_micro_batches(settings: TrainSettings, rank_info: RankInfo) -> int:
    """Return the micro-batches in a step, which the ranks must divide evenly."""
    count = settings.micro_batches or rank_info.world_size
    if count % rank_info.world_size:
        raise ConfigError(
            f"micro_batches={count} must be a multiple of the world size ({rank_info.world_size})"
        )
    return count


def resolve_output_directory(settings: TrainSettings) -> Path:
    """Return `--out`, or a directory in `runs` that is named after the data."""
    if settings.out:
        return settings.out
    group = "run" if isinstance(settings.task_group_json, list) else settings.task_group_json
    source = next(filter(None, [*(settings.corpus or []), settings.train_filelist, group]), None)
    if not source:
        raise ConfigError("nothing to train on; give text files or a prepared corpus to --corpus")
    return Path("runs", re.split(r"[.*?[]", Path(source).name)[0] or "run").resolve()


def apply_recipe(
    settings: TrainSettings,
    group: TaskGroup,
    data: DataSize,
    initial_model: PretrainedModel | None,
    world_size: int = 1,
    gpus: GpuSpec | None = None,
) -> TrainSettings:
    """Fill in every default that does not depend on the run's length. Without `gpus`, a CPU's."""
    gpus = None if group.is_finetuning else gpus  # Fine-tuning needs many small steps.
    if initial_model and group.is_finetuning:
        row_count = RETRIEVAL_ROWS if group.pair_tasks else FINETUNE_ROWS
        tokens = min(row_count * data.epoch_tokens // data.record_count, presets.MAX_FINETUNE_BATCH)
        config = initial_model.info.network
        recipe = presets.get_finetune_recipe(config.hidden_size, config.initializer)
        recipe |= {"max_seq_len": initial_model.info.max_seq_len, "batch_size": tokens}
    elif initial_model:
        recipe = presets.CONTINUED_RECIPE | {"max_seq_len": initial_model.info.max_seq_len}
        step_recipe = presets.CONTINUED_STEP
    elif settings.ernie_config_path:
        recipe, step_recipe = dict(presets.LEGACY_ERNIE_RECIPE), presets.LEGACY_ERNIE_STEP
        positions = load_model_config(settings.ernie_config_path).max_position_embeddings
        recipe["max_seq_len"] = min(recipe["max_seq_len"], positions)
    else:
        preset = settings.model or _select_preset(settings, data, gpus)
        recipe = presets.get_preset_recipe(preset, settings.optimizer) | {"model": preset}
        step_recipe = presets.get_preset_step(preset, settings.optimizer)
    max_seq_len = settings.max_seq_len or recipe["max_seq_len"]
    min_batch_size = get_min_batch_size(group, max_seq_len)
    if gpus:
        config = resolve_model_config(settings.fill_unset(recipe), data.vocab_size, initial_model)
        recipe |= gpu_defaults.compute_step_defaults(
            settings, recipe, step_recipe, config, min_batch_size, data.token_count, gpus
        )
    else:
        min_tokens = min_batch_size if group.is_finetuning else 4 * max_seq_len
        recipe |= {"batch_size": max(recipe["batch_size"], min_tokens), "micro_batches": world_size}
    if not settings.in_tokens:
        recipe["batch_size"] //= max_seq_len
    return settings.fill_unset(recipe | {"keep_best": settings.early_stopping and "loss"})


def resolve_gpu_settings(
    preset: str | None,
    gpus: GpuSpec,
    token_count: int = 10**12,
    vocab_size: int = presets.GPU_VOCAB_SIZE,
    **flags: Any,
) -> TrainSettings:
    """Return the settings that `train` gives masked LM on `gpus`, without reading a corpus.

    Args:
        preset: None selects the default.
        token_count: The size of the training text.
        flags: Other settings of `train`.
    """
    settings, data = TrainSettings(model=preset, **flags), DataSize(token_count, vocab_size)
    return apply_recipe(settings, load_task_group("mlm"), data, None, gpus.device_count, gpus)


def compute_finetune_steps(settings: TrainSettings, group: TaskGroup, data: DataSplits) -> int:
    """Return the default length of a fine-tuning run."""
    schedule = build_batch_schedule(settings, group)
    default_steps, max_steps = (
        schedule.count_steps(epochs * data.epoch_tokens)
        for epochs in (FINETUNE_EPOCHS, MAX_FINETUNE_EPOCHS)
    )
    class_count = sum(spec.num_labels or 0 for spec in group)
    min_steps = max(MIN_FINETUNE_STEPS, STEPS_PER_CLASS * class_count)
    steps = max(default_steps, min(min_steps, max_steps))
    return max(ceil(steps), MAX_FINETUNE_EPOCHS)


def limit_steps_to_epochs(
    settings: TrainSettings, group: TaskGroup, steps: int | None, epoch_tokens: int
) -> int:
    """Return the lesser of `steps` and the steps of `--epoch`, of which one must be set."""
    schedule = build_batch_schedule(settings, group)
    limit = ceil(schedule.count_steps(settings.epoch * epoch_tokens)) if settings.epoch else None
    if steps and limit and limit < steps:
        logger.info(f"--epoch {settings.epoch:g} ends the run at step {limit:,}")
    return min(filter(None, (steps, limit)))


def compute_length_defaults(steps: int, group: TaskGroup) -> dict[str, int]:
    """Return the default warm-up and intervals of a run of `steps`."""
    min_interval = 1 if group.is_finetuning else 500
    return {
        "warmup_steps": ceil(WARMUP_FRACTION * steps),
        "validation_steps": min(max(ceil(steps / VALIDATION_COUNT), min_interval), 10_000),
        "save_steps": min(max(ceil(steps / 10), MIN_SAVE_STEPS), 5_000),
    }


def apply_length(settings: TrainSettings, steps: int, group: TaskGroup) -> TrainSettings:
    """Set `num_train_steps` to `steps`, and fill in the defaults that depend on it."""
    stages = list_run_stages(settings, group)
    stage_ends = {"stage_ends": scale_stage_ends(stages, steps) or None}
    settings = settings.fill_unset(compute_length_defaults(steps, group) | stage_ends)
    check_stage_ends(stages, settings.stage_ends or [], steps)
    return settings.model_copy(update={"num_train_steps": steps})


def resolve_model_config(
    settings: TrainSettings, vocab_size: int, initial_model: PretrainedModel | None
) -> ModelConfig:
    """Return the config from `--ernie_config_path`, the initial model or the preset."""
    if settings.ernie_config_path:
        config = load_model_config(settings.ernie_config_path)
    elif initial_model:
        config = initial_model.info.network
    else:
        assert settings.model and settings.max_seq_len
        positions = max(512, settings.max_seq_len)
        sizes = {"vocab_size": vocab_size, "max_position_embeddings": positions}
        config = load_model_config(presets.get_preset_config(settings.model) | sizes)
    if vocab_size > config.vocab_size:
        raise TokenizerError(
            f"the tokenizer has {vocab_size} tokens, but {settings.ernie_config_path} has "
            f"vocab_size {config.vocab_size}; raise it, or use the tokenizer made for this model"
        )
    return apply_model_overrides(config, settings)


def describe_differences(before: dict[str, Any], after: dict[str, Any]) -> str:
    """Return "KEY from OLD to NEW" for each key that differs; empty if none does."""
    return ", ".join(
        f"{key} from {before.get(key)} to {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
    )


def _select_preset(settings: TrainSettings, data: DataSize, gpus: GpuSpec | None) -> str:
    if gpus:
        return gpu_defaults.select_preset(settings, data.token_count, data.vocab_size, gpus)
    # In an hour on a few cores, the tiny model reaches a lower loss than a larger one.
    core_count = count_compute_cores(settings.threads) * RankInfo.from_environment().world_size
    return "modern-mini" if core_count >= 8 and data.token_count >= 5_000_000 else "modern-tiny"
