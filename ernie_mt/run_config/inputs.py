"""Resolves a new run's data, model config and defaults, without building a graph."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.probe import probe_tasks
from ernie_mt.checkpoint.model_directory import ModelDirectory, PretrainedModel
from ernie_mt.config.gpus import GpuSpec
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.config.schema import TrainSettings
from ernie_mt.config.stages import MIN_SEQ_LEN
from ernie_mt.convert.importing import open_model
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.run_config import defaults, legacy_ernie
from ernie_mt.run_config.data_sources import (
    CorpusCache,
    DataRequests,
    build_wait_check,
    collect_data_requests,
    resolve_tokenizer,
)
from ernie_mt.run_config.data_splits import DataSplits
from ernie_mt.run_config.schedules import list_run_stages
from ernie_mt.tasks import TaskGroup
from ernie_mt.tasks.stages import check_stage_ends
from ernie_mt.utils.errors import ConfigError
from ernie_mt.utils.processes import RankInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunInputs:
    """What the flags refer to, opened. It exists on the main rank only."""

    settings: TrainSettings  # Filled in; in a new run, except for what depends on its length.
    data: DataSplits
    model_config: ModelConfig
    feed_schema: FeedSchema
    corpus_cache: CorpusCache
    initial_model: PretrainedModel | None = None  # Of a new run.
    checkpoint: ModelDirectory | None = None  # Of a resumed run.
    is_finished: bool = False
    gpus: GpuSpec | None = None  # None on a CPU.


class _Sources(NamedTuple):
    settings: TrainSettings
    group: TaskGroup
    initial_model: PretrainedModel | None
    requests: DataRequests
    cache: CorpusCache


def resolve_inputs(
    settings: TrainSettings,
    cache_directory: Path,
    read_only_cache: Path | None = None,
    rank_info: RankInfo | None = None,
    gpus: GpuSpec | None = None,
) -> RunInputs:
    """Open the inputs of a new run.

    Args:
        settings: As the user gave them.
        cache_directory: Where files are prepared, unless it or `read_only_cache` has them.
        rank_info: The job's size; by default, one rank.
        gpus: The job's GPUs; None selects the defaults of a CPU.
    """
    rank_info = rank_info or RankInfo()
    defaults.resolve_micro_batches(settings, rank_info)
    settings, group, initial_model, requests, cache = _open_sources(
        settings, cache_directory, read_only_cache, rank_info, gpus is not None
    )
    legacy_ernie.report_ignored_flags(settings, group)
    data = DataSplits(group, requests, cache)
    size = defaults.DataSize(
        data.token_count, data.tokenizer.vocab_size, data.epoch_tokens, data.record_count
    )
    settings = defaults.apply_recipe(
        settings, group, size, initial_model, rank_info.world_size, gpus
    )
    config = defaults.resolve_model_config(settings, data.tokenizer.vocab_size, initial_model)
    if initial_model and not settings.ernie_config_path:
        before, after = initial_model.info.network.model_dump(), config.model_dump()
        if changes := defaults.describe_differences(before, after):
            logger.info(f"The model config changes: {changes}")

    feed_schema = build_feed_schema(config, group, settings)
    unusable, excluded_tasks = probe_tasks(data.train, feed_schema, settings.stage_max_seq_len)
    if excluded_tasks:
        group = group.exclude_tasks(excluded_tasks)
        data = DataSplits(group, requests, cache)
    data.exclude_sources(unusable)
    if settings.stage_ends:
        check_stage_ends(list_run_stages(settings, group), settings.stage_ends, math.inf)
    for message, level in data.messages.items():
        logger.log(level, message)

    # Segments that the initial model has learnt are kept, even if no task here uses them.
    trained_segments = initial_model.info.network.type_vocab_size if initial_model else 0
    segment_count = max(group.max_segments, data.max_segments, trained_segments)
    grown = config.grow_embeddings(segment_count, len(group))
    if changes := defaults.describe_differences(config.model_dump(), grown.model_dump()):
        logger.info(f"To hold the task group, the embeddings grow: {changes}")
    feed_schema = build_feed_schema(grown, group, settings)
    return RunInputs(settings, data, grown, feed_schema, cache, initial_model, gpus=gpus)


def prepare_corpora(
    settings: TrainSettings, cache_directory: Path, on_gpu: bool = False
) -> list[Corpus]:
    """Do the slow part of `resolve_inputs`, and return the corpora."""
    *_, requests, cache = _open_sources(settings, cache_directory, None, RankInfo(), on_gpu)
    return [
        cache.get_or_build_corpus(source)
        for request in (requests.run, *requests.by_task.values())
        for source in request.train + request.valid
    ]


def build_feed_schema(config: ModelConfig, group: TaskGroup, settings: TrainSettings) -> FeedSchema:
    """`settings` must have their recipe applied."""
    assert settings.max_seq_len and settings.mask_rate
    sizes = (settings.max_seq_len, settings.batch_tokens)
    return FeedSchema.from_config(config, group, *sizes, settings.mask_rate, settings.fixed_shapes)


def _open_sources(
    settings: TrainSettings,
    cache_directory: Path,
    read_only_cache: Path | None,
    rank_info: RankInfo,
    on_gpu: bool,
) -> _Sources:
    settings = legacy_ernie.apply_default_task_group(settings)
    model = open_model(settings.init_checkpoint, settings) if settings.init_checkpoint else None
    group = legacy_ernie.resolve_task_group(settings, model.info if model else None)
    if settings.new_rows_steps and not (model and model.info.new_tokens):
        raise ConfigError("--new_rows_steps needs an --init_checkpoint that `vocab add` wrote")
    _check_before_preparing(settings, group, model)
    requests = collect_data_requests(group, settings)
    check_wait = build_wait_check(settings, rank_info)
    tokenizer = resolve_tokenizer(requests, settings, model, check_wait, on_gpu)
    cache = CorpusCache(tokenizer, cache_directory, read_only_cache, check_wait)
    return _Sources(settings, group, model, requests, cache)


def _check_before_preparing(
    settings: TrainSettings, group: TaskGroup, model: PretrainedModel | None
) -> None:
    """An error in these must not surface only after an hour of preparing text."""
    if settings.model or settings.ernie_config_path or model:
        defaults.resolve_model_config(settings.fill_unset({"max_seq_len": MIN_SEQ_LEN}), 1, model)
    stages = list_run_stages(settings, group)
    # Excluding an optional task may remove a stage of the group.
    if settings.stage_ends and (settings.stage_count or len(settings.stage_ends) >= len(stages)):
        check_stage_ends(stages, settings.stage_ends, math.inf)
    specs = (task.spec for task in group.sampled_tasks.values())
    if settings.corpus and all(spec.reads_records or spec.corpus for spec in specs):
        raise ConfigError(f"every task of {group.location} has data of its own; drop --corpus")
