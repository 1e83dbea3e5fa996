"""Maps the flags of stages and of the batch-size warm-up to the data loader's schedules."""

from ernie_mt.batching.schedule import BatchSchedule, DataStage, get_min_batch_size
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.data_splits import DataSplits
from ernie_mt.tasks import TaskGroup
from ernie_mt.tasks.stages import Stage
from ernie_mt.utils.errors import ConfigError, DataError

INITIAL_BATCH_DIVISOR = 8


def list_run_stages(settings: TrainSettings, group: TaskGroup) -> list[Stage]:
    """Return the tasks and the relative length of each stage of the run."""
    count, stages = settings.stage_count, group.stages
    if not count:
        return stages
    if len(stages) == 1:
        if not (settings.stage_ends or settings.stage_fractions):
            raise ConfigError(
                f"the lengths of the {count} stages are unset; give --stage_fractions or "
                "--stage_ends"
            )
        stages = stages * count
    elif len(stages) != count:
        raise ConfigError(
            f"{group.location} has {len(stages)} stages, but the stage_* settings have {count} "
            "values; give one for each stage"
        )
    if not settings.stage_fractions:
        return stages
    return [
        stage._replace(steps=[fraction * steps / sum(stage.steps) for steps in stage.steps])
        for stage, fraction in zip(stages, settings.stage_fractions, strict=True)
    ]


def build_data_stages(
    settings: TrainSettings, group: TaskGroup, data: DataSplits
) -> tuple[DataStage, ...]:
    """Return the data settings of each stage. `settings` must have their recipe applied."""
    assert settings.max_seq_len and settings.mask_rate
    stages = list_run_stages(settings, group)
    lengths = settings.stage_max_seq_len or [settings.max_seq_len] * len(stages)
    rates = settings.stage_mask_rate or [settings.mask_rate] * len(stages)
    data_stages = []
    for index, stage in enumerate(stages):
        weights = data.get_source_weights(index)
        for name, steps in zip(group.names, stage.steps, strict=True):
            if steps and not any(weights[name]):
                raise DataError(
                    f"no corpus of stage {index + 1} yields examples for task {name}; correct "
                    "stage_corpus_weights"
                )
        data_stages.append(DataStage(lengths[index], rates[index], weights))
    return tuple(data_stages)


def build_batch_schedule(settings: TrainSettings, group: TaskGroup) -> BatchSchedule:
    """`settings` must have their recipe applied."""
    assert settings.max_seq_len and settings.micro_batches
    size, min_size = settings.batch_tokens, get_min_batch_size(group, settings.max_seq_len)
    initial_size = max(size // INITIAL_BATCH_DIVISOR, min_size)
    return BatchSchedule(
        size, settings.micro_batches, initial_size, settings.batch_warmup_steps or 0
    )
