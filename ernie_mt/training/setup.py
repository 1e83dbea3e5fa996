"""From the user's flags to a `Trainer` that is ready for its next step."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from ernie_mt.backend import gpu
from ernie_mt.backend.gpu_properties import read_gpu_spec
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.config.gpus import GpuSpec
from ernie_mt.config.loading import dump_settings
from ernie_mt.config.schema import TrainSettings
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.run_config import defaults
from ernie_mt.run_config.builders import build_run_config
from ernie_mt.run_config.configs import EngineConfig, RunConfig, list_corpus_digests
from ernie_mt.run_config.inputs import RunInputs, resolve_inputs
from ernie_mt.run_config.resume import resolve_resumed_inputs
from ernie_mt.run_config.summary import log_run_summary
from ernie_mt.training.callback import Callback
from ernie_mt.training.callbacks import build_default_callbacks
from ernie_mt.training.checkpointing import load_checkpoint_tensors
from ernie_mt.training.memory import fit_micro_batch, translate_memory_error
from ernie_mt.training.memory_trial import MemoryTrial
from ernie_mt.training.runtime import resolve_engine_config, select_all_reduce
from ernie_mt.training.timing import estimate_length
from ernie_mt.training.trainer import Trainer
from ernie_mt.training.weights import initialize_weights, load_initial_weights
from ernie_mt.utils.errors import ConfigError, DataError, suggest_closest
from ernie_mt.utils.processes import RankInfo

logger = logging.getLogger(__name__)


class ResolvedRun(NamedTuple):
    """The config that all ranks get, and what stays on the main rank."""

    config: RunConfig
    inputs: RunInputs
    expected_seconds: float | None  # Known if a timing set the run's length.


@contextmanager
def open_trainer(
    settings: TrainSettings,
    run_directory: RunDirectory,
    process_group: ProcessGroup,
    callbacks: Sequence[Callback] = (),
) -> Iterator[Trainer]:
    """Lock `run_directory`, and yield the trainer of its new or resumed run.

    No earlier result in the directory is replaced until every check has passed.
    """
    run_on_main_rank, rank_info = process_group.run_on_main_rank, process_group.rank_info
    inputs: RunInputs  # These are bound on the main rank only.
    engine: EngineConfig
    resolved: ResolvedRun

    def lock_and_open() -> MemoryTrial | None:
        nonlocal inputs, engine
        stack.enter_context(run_directory.lock())
        inputs, engine = _open_run(settings, run_directory, rank_info)
        trial = MemoryTrial(inputs.settings, engine, inputs.data.train)
        is_fixed = inputs.checkpoint or settings.batch_size or settings.micro_batches
        return trial if trial.is_applicable and not is_fixed else None

    def resolve_config() -> RunConfig:
        nonlocal resolved
        resized = _apply_batch_sizes(inputs, engine, fitted or inputs.settings)
        resolved = _resolve_run(*resized, rank_info.world_size, settings.plugin or [])
        return resolved.config

    with ExitStack() as stack:
        trial = run_on_main_rank(lock_and_open)
        fitted = trial and fit_micro_batch(trial, process_group)
        config = select_all_reduce(run_on_main_rank(resolve_config), process_group)
        if list_corpus_digests(config.data.train) != config.data.corpus_digests:
            raise DataError("this rank's data differs from rank 0's; all nodes must share it")
        stack.enter_context(
            translate_memory_error(config.recorded_settings, config.engine.feed_schema)
        )
        trainer = Trainer(config, process_group, [*build_default_callbacks(config), *callbacks])
        _check_best_metric(trainer)
        if checkpoint := config.resume_from:
            load_checkpoint_tensors(ModelDirectory(checkpoint), trainer.engine)
            step, total_steps = trainer.state.step, config.scheduler.total_steps
            logger.info(f"Resuming from {checkpoint}, step {step:,} of {total_steps:,}")
        else:
            run_on_main_rank(lambda: _start_new_run(trainer, resolved))
        trainer.engine.broadcast_weights()
        if not config.is_finished:
            history = trainer.state.history
            run_on_main_rank(
                lambda: run_directory.write_settings(config.recorded_settings, history)
            )
            run_on_main_rank(run_directory.remove_model)
        if not (checkpoint or run_directory.settings).exists():
            raise ConfigError(
                f"rank {rank_info.rank} cannot see {run_directory.path}; all nodes must share it"
            )
        yield trainer


def _open_run(
    settings: TrainSettings, run_directory: RunDirectory, rank_info: RankInfo
) -> tuple[RunInputs, EngineConfig]:
    """Resolve the user's `settings` once, against the run's checkpoint if it has one."""
    gpus = _describe_gpus(settings, rank_info.world_size)
    if path := run_directory.find_checkpoint_to_resume(settings):
        checkpoint = ModelDirectory(path)
        inputs = resolve_resumed_inputs(settings, run_directory, checkpoint, rank_info, gpus)
    else:
        settings = settings.model_copy(update={"out": run_directory.path})
        inputs = resolve_inputs(settings, run_directory.prepared, rank_info=rank_info, gpus=gpus)
    if inputs.settings.tensorboard and not find_spec("tensorboardX"):
        raise ConfigError("--tensorboard needs tensorboardX; run `pip install tensorboardX`")
    with translate_memory_error(dump_settings(inputs.settings), inputs.feed_schema):
        return inputs, resolve_engine_config(inputs)


def _apply_batch_sizes(
    inputs: RunInputs, engine: EngineConfig, settings: TrainSettings
) -> tuple[RunInputs, EngineConfig]:
    schema = replace(engine.feed_schema, batch_size=settings.batch_tokens)
    engine = replace(engine, feed_schema=schema, micro_batches=settings.micro_batches or 1)
    return replace(inputs, settings=settings, feed_schema=schema), engine


def _resolve_run(
    inputs: RunInputs, engine: EngineConfig, world_size: int, plugins: Sequence[str]
) -> ResolvedRun:
    expected_seconds = None
    if not inputs.checkpoint:
        with translate_memory_error(dump_settings(inputs.settings), inputs.feed_schema):
            inputs, expected_seconds = _resolve_length(inputs, engine, world_size)
    config = build_run_config(inputs, engine, plugins)
    return ResolvedRun(config, inputs, expected_seconds)


def _describe_gpus(settings: TrainSettings, count: int) -> GpuSpec | None:
    if not gpu.resolve_use_gpu(settings.use_cuda):
        return None
    gpus = read_gpu_spec(count)
    return gpus._replace(peak_flops=settings.peak_flops or gpus.peak_flops)


def _resolve_length(
    inputs: RunInputs, engine: EngineConfig, world_size: int
) -> tuple[RunInputs, float | None]:
    settings, data, group = inputs.settings, inputs.data, inputs.feed_schema.task_group
    steps, seconds = settings.num_train_steps, None
    if steps is None and group.is_finetuning and not (settings.minutes or settings.epoch):
        steps = defaults.compute_finetune_steps(settings, group, data)
    elif steps is None and (settings.minutes or not settings.epoch):
        steps, seconds = estimate_length(inputs, engine, world_size)
    total_steps = defaults.limit_steps_to_epochs(settings, group, steps, data.epoch_tokens)
    settings = defaults.apply_length(settings, total_steps, group)
    return replace(inputs, settings=settings), seconds if total_steps == steps else None


def _check_best_metric(trainer: Trainer) -> None:
    if not (metric := trainer.config.evaluation.best_metric):
        return
    if not trainer.evaluator.has_data:
        raise DataError("there is too little data to hold any out; give some to validate on")
    if metric not in (names := trainer.evaluator.list_metric_names()):
        raise ConfigError(
            f"--keep_best {metric} is not a validation metric; {suggest_closest(metric, names)}"
        )


def _start_new_run(trainer: Trainer, resolved: ResolvedRun) -> None:
    (config, inputs, expected_seconds), engine = resolved, trainer.engine
    if inputs.initial_model:
        load_initial_weights(engine, inputs.initial_model, inputs.feed_schema.task_group)
    else:
        initialize_weights(engine, inputs.model_config, inputs.data.train_parts)
    parameter_count = sum(math.prod(parameter.shape) for parameter in engine.parameters.values())
    world_size, has_validation = engine.rank_info.world_size, trainer.evaluator.has_data
    log_run_summary(
        config, inputs.data, parameter_count, world_size, has_validation, expected_seconds
    )
    inputs.corpus_cache.remove_unused(inputs.settings.tokenizer)
    trainer.run_directory.remove_results()
