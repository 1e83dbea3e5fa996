"""The summary that a new run logs before its first step."""

import logging
import shlex

from ernie_mt.batching.schedule import BatchSchedule
from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.convert.configs import find_export_error
from ernie_mt.corpus.documents import Documents
from ernie_mt.run_config.configs import RunConfig
from ernie_mt.run_config.data_splits import DataSplits
from ernie_mt.tasks.stages import select_stage
from ernie_mt.utils.console import format_duration

logger = logging.getLogger(__name__)


def log_run_summary(
    config: RunConfig,
    data: DataSplits,
    parameter_count: int,
    world_size: int,
    has_validation: bool,
    expected_seconds: float | None,
) -> None:
    """`expected_seconds` is known only if a timing set the run's length."""
    engine, scheduler, runtime = config.engine, config.scheduler, config.engine.runtime
    schema, group, steps = engine.feed_schema, engine.feed_schema.task_group, scheduler.total_steps
    sources = map(config.recorded_settings.get, ("model", "ernie_config_path", "init_checkpoint"))
    schedule = config.data.batch_schedule
    rows = {
        "model": f"{next(filter(None, sources))}, {parameter_count / 1e6:.1f}M parameters, "
        f"vocabulary {schema.vocab_size:,}",
        "tasks": ", ".join(group.names),
    }
    for index, end in enumerate([*config.data.stage_ends, steps] if config.data.stage_ends else ()):
        rows[f"stage {index + 1}"] = f"to step {end:,}: {_format_stage(config, index)}"
    features = ["flash_attention"] * schema.flash + sorted(runtime.optimizations)
    features += ["recompute"] * runtime.recompute
    device = ", ".join(["GPU" if runtime.on_gpu else "CPU", runtime.precision, *features])
    log_directory = shlex.quote(str(RunDirectory(config.output_directory).visualdl))
    rows |= {
        "text": _format_size(data.train_parts),
        "validation": _format_size(data.valid_parts)
        if has_validation
        else "none, as there is too little text to hold out; give --valid_corpus",
        "steps": f"{steps:,} of {schedule.step_tokens:,} tokens at length {schema.max_seq_len} "
        f"({schedule.count_tokens(steps) / data.epoch_tokens:,.1f} epochs)",
        "batch": _format_batch(schedule),
        "optimizer": f"{engine.optimizer.name}, learning rate {scheduler.learning_rate:g}, "
        f"{scheduler.name}, {scheduler.warmup_steps:,} warm-up steps",
        "ranks": f"{world_size} × {device}",
        "output": str(config.output_directory),
        "dashboard": f"visualdl --logdir {log_directory} --host 127.0.0.1 --disable-telemetry",
    }
    if error := find_export_error(engine.model):
        rows["export"] = f"not to Transformers, whose {error}"
    if expected_seconds:
        rows["time"] = f"about {format_duration(expected_seconds)}"
    logger.info("\n".join(f"{title:12}{text}" for title, text in rows.items()))
    if schedule.warmup_steps and schedule.initial_size == schedule.batch_size:
        logger.warning("--batch_warmup_steps has no effect, as batch_size is the smallest possible")


def _format_size(splits: list[Documents]) -> str:
    token_count = sum(split.token_count for split in splits)
    document_count = sum(split.document_count for split in splits)
    corpora = f" in {len(splits)} corpora" if len(splits) > 1 else ""
    return f"{document_count:,} documents, {token_count:,} tokens{corpora}"


def _format_batch(schedule: BatchSchedule) -> str:
    text = f"{schedule.micro_batches:,} × {schedule.batch_size:,} tokens"
    if schedule.warmup_steps:
        text += f", growing from {schedule.initial_size:,} over {schedule.warmup_steps:,} steps"
    return text


def _format_stage(config: RunConfig, index: int) -> str:
    group, settings = config.engine.feed_schema.task_group, config.recorded_settings
    stage = select_stage(group.stages, index)
    weights = zip(group.names, stage.steps, strict=True)
    parts = [f"{name} {steps / sum(stage.steps):.0%}" for name, steps in weights if steps]
    parts += [group.names[task_id] for task_id in sorted(stage.auxiliary_ids)]
    for name in ("max_seq_len", "mask_rate", "corpus_weights"):
        if values := settings.get(f"stage_{name}"):
            parts.append(f"{name} {values[index]}")
    return ", ".join(parts)
