"""The frozen configs of a run, one for each concern. No field in them is unresolved."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic.dataclasses import dataclass as validated_dataclass

from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import TaskMixtures
from ernie_mt.batching.schedule import BatchSchedule, DataStage
from ernie_mt.checkpoint.model_directory import ModelInfo, TrainingState
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.corpus.documents import Mixture
from ernie_mt.tokenization.tokenizer import Tokenizer


@validated_dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, or Muon for the blocks' matrices with AdamW for the rest."""

    name: Literal["adamw", "muon"]
    betas: tuple[float, float]
    muon_momentum: float
    weight_decay: float
    clip_norm: float  # 0 disables clipping.
    lr_multipliers: dict[str, float]  # By the first component of a parameter's name.
    embedding_only_steps: int  # The first steps, which update only the rows of `new_token_ids`.
    new_token_ids: tuple[int, ...]


@validated_dataclass(frozen=True)
class SchedulerConfig:
    """The learning rate by step. The schedule starts after `embedding_only_steps`."""

    name: str
    learning_rate: float
    warmup_steps: int
    total_steps: int
    decay_fraction: float
    embedding_only_steps: int = 0
    embedding_only_learning_rate: float = 0.0


@validated_dataclass(frozen=True)
class LossScalingConfig:
    """Runs of finite steps grow a dynamic scale, and runs of overflows back it off."""

    is_dynamic: bool
    initial_scale: float
    growth_interval: int
    growth_factor: float
    backoff_interval: int
    backoff_factor: float


@validated_dataclass(frozen=True)
class RuntimeConfig:
    """How a rank computes. None of it changes the data."""

    threads: int | None = None  # None: each rank takes its share of its own node's cores.
    on_gpu: bool = False
    precision: str = "float32"  # Of the large matrix products.
    recompute: bool = False
    shard_optimizer: bool = False
    loss_scaling: LossScalingConfig | None = None  # None: the loss is not scaled.
    max_non_finite_steps: int = 0
    optimizations: frozenset[str] = frozenset()  # Those that have passed their checks.


@dataclass(frozen=True)
class EngineConfig:
    """All that is needed to build the programs of a step."""

    model: ModelConfig
    feed_schema: FeedSchema
    optimizer: OptimizerConfig
    runtime: RuntimeConfig
    seed: int
    micro_batches: int  # In a step, over all ranks.
    frozen_parts: tuple[str, ...] = ()  # The values of `--freeze`.

    def __post_init__(self) -> None:
        is_pooled = self.micro_batches > 1 and self.feed_schema.task_group.pair_tasks
        vector_size = self.model.hidden_size if is_pooled else 0
        if vector_size != self.feed_schema.pooled_vector_size:
            schema = replace(self.feed_schema, pooled_vector_size=vector_size)
            object.__setattr__(self, "feed_schema", schema)


@dataclass(frozen=True)
class DataConfig:
    """The documents of each task. Unpickling reopens their corpora."""

    train: TaskMixtures
    valid: TaskMixtures
    valid_text: Mixture  # What `lm_loss` is measured on.
    corpus_digests: list[str]  # As the main rank read them.
    stage_ends: tuple[int, ...]
    stages: tuple[DataStage, ...]
    batch_schedule: BatchSchedule
    loader_workers: int
    plugins: tuple[str, ...]


@validated_dataclass(frozen=True)
class LoggingConfig:
    """Training metrics are logged every `interval` steps."""

    interval: int
    tensorboard: bool
    peak_flops: float | None = None  # Of one rank's device; None: `mfu` is not logged.


@validated_dataclass(frozen=True)
class EvaluationConfig:
    """Validation runs every `interval` steps, on up to `max_tokens` for each task."""

    interval: int
    max_tokens: int
    encoding: str  # Of retrieval's passage collection.
    at_start: bool
    best_metric: str | None  # None: the last checkpoint is the run's model.
    early_stopping: int | None  # The validations without improvement that end the run.


@validated_dataclass(frozen=True)
class CheckpointConfig:
    """A checkpoint is saved at both intervals, and the newest `keep_count` are kept (0: all)."""

    interval: int
    interval_seconds: float
    keep_count: int


@dataclass(frozen=True)
class RunConfig:
    """Resolved on the main rank and broadcast, so that all ranks build the same trainer."""

    output_directory: Path
    engine: EngineConfig
    data: DataConfig
    scheduler: SchedulerConfig
    logging: LoggingConfig
    evaluation: EvaluationConfig
    checkpointing: CheckpointConfig
    model_info: ModelInfo
    tokenizer: Tokenizer
    initial_state: TrainingState
    resume_from: Path | None
    is_finished: bool  # The run in `resume_from` has no steps left.
    recorded_settings: dict[str, Any]  # For run.yaml.


def list_corpus_digests(mixtures: TaskMixtures) -> list[str]:
    """Return the digest of each corpus of each task, in order."""
    return [source.documents.corpus.digest for mixture in mixtures.values() for source in mixture]
