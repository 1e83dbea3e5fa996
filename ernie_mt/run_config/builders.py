"""Maps the filled-in flags to the frozen configs. Nothing after this reads the flags."""

from collections.abc import Sequence
from typing import Any

from ernie_mt.checkpoint.model_directory import ModelInfo, TrainingState
from ernie_mt.config.loading import dump_settings
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.configs import (
    CheckpointConfig,
    DataConfig,
    EngineConfig,
    EvaluationConfig,
    LoggingConfig,
    LossScalingConfig,
    OptimizerConfig,
    RunConfig,
    RuntimeConfig,
    SchedulerConfig,
    list_corpus_digests,
)
from ernie_mt.run_config.gpu_defaults import count_loader_workers, estimate_tokens_per_second
from ernie_mt.run_config.inputs import RunInputs
from ernie_mt.run_config.schedules import build_batch_schedule, build_data_stages
from ernie_mt.tasks import TaskGroup
from ernie_mt.utils.processes import count_compute_cores

ADAM_BETAS = (0.9, 0.98)
MUON_MOMENTUM = 0.95
# Example heads see few labels a step. At Muon's high learning rate, noise would dominate them.
MUON_HEAD_LR_MULTIPLIER = 0.1
DECAY_FRACTION = 0.5


def build_optimizer_config(
    settings: TrainSettings, new_token_ids: Sequence[int] = ()
) -> OptimizerConfig:
    """`new_token_ids` are the ids that `vocab add` gave to the initial model."""
    multipliers = {}
    if settings.optimizer == "muon":
        multipliers = dict.fromkeys(["heads", "pooler"], MUON_HEAD_LR_MULTIPLIER)
    if settings.head_rate_factor is not None:
        multipliers |= dict.fromkeys(["heads", "token_heads"], settings.head_rate_factor)
    momentum = settings.momentum
    return OptimizerConfig(
        name=settings.optimizer or "adamw",
        betas=ADAM_BETAS if momentum is None else (momentum, ADAM_BETAS[1]),
        muon_momentum=MUON_MOMENTUM if momentum is None else momentum,
        weight_decay=settings.weight_decay,
        clip_norm=settings.clip_norm,
        lr_multipliers=multipliers,
        embedding_only_steps=settings.new_rows_steps if new_token_ids else 0,
        new_token_ids=tuple(new_token_ids),
    )


def build_runtime_config(
    settings: TrainSettings, on_gpu: bool = False, precision: str = "float32"
) -> RuntimeConfig:
    """`on_gpu` and `precision` are what the device was found to support."""
    loss_scaling = LossScalingConfig(
        is_dynamic=settings.use_dynamic_loss_scaling is not False,
        initial_scale=settings.init_loss_scaling,
        growth_interval=settings.incr_every_n_steps,
        growth_factor=settings.incr_ratio,
        backoff_interval=settings.decr_every_n_nan_or_inf,
        backoff_factor=settings.decr_ratio,
    )
    is_scaled = precision == "float16" or settings.use_dynamic_loss_scaling
    return RuntimeConfig(
        threads=settings.threads,
        on_gpu=on_gpu,
        precision=precision,
        recompute=settings.use_recompute,
        shard_optimizer=on_gpu if settings.shard_optimizer is None else settings.shard_optimizer,
        loss_scaling=loss_scaling if is_scaled else None,
        max_non_finite_steps=settings.max_non_finite_steps,
    )


def build_engine_config(inputs: RunInputs, runtime: RuntimeConfig) -> EngineConfig:
    """Return the config of a step without the optimizations that need a check."""
    settings = inputs.settings
    optimizer = build_optimizer_config(settings, _get_new_token_ids(inputs))
    return EngineConfig(
        inputs.model_config,
        inputs.feed_schema,
        optimizer,
        runtime,
        settings.seed,
        settings.micro_batches or 1,
        tuple(settings.freeze or ()),
    )


def build_run_config(inputs: RunInputs, engine: EngineConfig, plugins: Sequence[str]) -> RunConfig:
    """Return the run's config.

    Args:
        inputs: With settings that include the run's length.
        engine: The result of `build_engine_config`, perhaps with flash attention.
        plugins: Those that the command names. A stored run's are never loaded.
    """
    settings, data, checkpoint = inputs.settings, inputs.data, inputs.checkpoint
    flags: dict[str, Any] = dict(settings)  # The validated dataclasses reject a remaining None.
    group, peak_flops = (
        inputs.feed_schema.task_group,
        inputs.gpus.peak_flops if inputs.gpus else None,
    )
    return RunConfig(
        output_directory=flags["out"],
        engine=engine,
        data=DataConfig(
            train=data.train,
            valid=data.valid,
            valid_text=data.lm_valid,
            corpus_digests=list_corpus_digests(data.train),
            stage_ends=tuple(settings.stage_ends or ()),
            stages=build_data_stages(settings, group, data),
            batch_schedule=build_batch_schedule(settings, group),
            loader_workers=_resolve_loader_workers(inputs, plugins),
            plugins=tuple(plugins),
        ),
        scheduler=SchedulerConfig(
            name=flags["lr_scheduler"],
            learning_rate=flags["learning_rate"],
            warmup_steps=flags["warmup_steps"],
            total_steps=flags["num_train_steps"],
            decay_fraction=settings.decay_share or DECAY_FRACTION,
            embedding_only_steps=settings.new_rows_steps,
            embedding_only_learning_rate=settings.new_rows_rate,
        ),
        logging=LoggingConfig(
            settings.skip_steps, settings.tensorboard, settings.peak_flops or peak_flops
        ),
        evaluation=EvaluationConfig(
            interval=flags["validation_steps"],
            max_tokens=settings.valid_tokens,
            encoding=settings.encoding,
            at_start=bool(settings.init_checkpoint or settings.keep_best),
            best_metric=settings.keep_best,
            early_stopping=settings.early_stopping,
        ),
        checkpointing=CheckpointConfig(
            flags["save_steps"], 60 * settings.save_minutes, settings.keep_checkpoints
        ),
        model_info=_build_model_info(inputs),
        tokenizer=data.tokenizer,
        initial_state=_build_initial_state(inputs),
        resume_from=checkpoint.path if checkpoint else None,
        is_finished=inputs.is_finished,
        recorded_settings=dump_settings(settings),
    )


def _resolve_loader_workers(inputs: RunInputs, plugins: Sequence[str]) -> int:
    settings, schema, gpus = inputs.settings, inputs.feed_schema, inputs.gpus
    if settings.loader_workers is not None:
        return settings.loader_workers
    if not (gpus and has_importable_tasks(schema.task_group, plugins)):
        return 0
    speed = estimate_tokens_per_second(
        inputs.model_config, schema.max_seq_len, schema.mask_rate, gpus
    )
    return count_loader_workers(speed, count_compute_cores(settings.threads))


def has_importable_tasks(group: TaskGroup, plugins: Sequence[str]) -> bool:
    """A child process cannot see a task that the caller's own script registered."""
    modules = (type(task).__module__ for task in group.tasks)
    return all(module.startswith("ernie_mt") or module in plugins for module in modules)


def _get_new_token_ids(inputs: RunInputs) -> list[int]:
    previous = inputs.checkpoint or inputs.initial_model
    return previous.info.new_tokens if previous and inputs.settings.new_rows_steps else []


def _build_initial_state(inputs: RunInputs) -> TrainingState:
    data, initial_model = inputs.data, inputs.initial_model
    if inputs.checkpoint:
        state = inputs.checkpoint.training_state
    else:
        state = TrainingState(
            data=data.compute_fingerprint(),
            idle=data.unusable_sources,
            excludes_near_duplicates=True,
        )
        state.init_digest = initial_model.compute_digest() if initial_model else None
    updates = {"valid_data": data.get_valid_digests(), "settings": dump_settings(inputs.settings)}
    return state.model_copy(update=updates)


def _build_model_info(inputs: RunInputs) -> ModelInfo:
    group, source = inputs.feed_schema.task_group, inputs.checkpoint or inputs.initial_model
    previous = source.info if source else None
    held_out = dict(previous.held_out) if previous else {}
    for digest, is_held_out in inputs.data.get_held_out_flags().items():
        held_out[digest] = is_held_out and held_out.get(digest, True)  # By every run.
    return ModelInfo(
        network=inputs.model_config,
        task_group=group.dump_entries(),
        task_id=group.lm_task_id,
        max_seq_len=inputs.feed_schema.max_seq_len,
        vocabulary_digest=inputs.data.tokenizer.vocabulary_digest,
        new_tokens=_get_new_token_ids(inputs),
        held_out=held_out,
        plugin_heads=[
            head.task.spec.task_name
            for head in group.task_heads.values()
            if not type(head).__module__.startswith("ernie_mt.")
        ],
        **_resolve_pooling(group, previous),
    )


def _resolve_pooling(group: TaskGroup, previous: ModelInfo | None) -> dict[str, Any]:
    """That of the embeddings which this run trains or, if it trains none, the previous model's."""
    if task := next((task for task in group.tasks if task.pooling), None):
        return {"pooling": task.pooling, "unit_vectors": True, "prefixes": task.prefixes}
    if group.contrastive:
        return {"pooling": "pooler", "unit_vectors": True}
    # The pooler is dropped, or trained for another task.
    if previous and previous.pooling != "pooler":
        return previous.model_dump(include={"pooling", "unit_vectors", "prefixes"})
    return {}
