"""What a resumed run takes from its checkpoint, and which changes it rejects."""

import logging
from typing import Any

from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.config.gpus import GpuSpec
from ernie_mt.config.loading import dump_settings, load_settings
from ernie_mt.config.schema import TrainSettings
from ernie_mt.convert.importing import open_model
from ernie_mt.run_config import defaults, legacy_ernie
from ernie_mt.run_config.data_sources import (
    CorpusCache,
    build_wait_check,
    collect_data_requests,
    resolve_tokenizer,
)
from ernie_mt.run_config.data_splits import DataSplits
from ernie_mt.run_config.defaults import describe_differences
from ernie_mt.run_config.inputs import RunInputs, build_feed_schema
from ernie_mt.tasks import TaskGroup
from ernie_mt.tasks.group import list_builtin_groups
from ernie_mt.tasks.spec import PATH_KEYS
from ernie_mt.utils.errors import ResumeError, parse_config
from ernie_mt.utils.processes import RankInfo

logger = logging.getLogger(__name__)

# These change neither the weights nor the metrics. The content of files is compared by digest.
_OPERATIONAL_SETTINGS = {
    *("out", "corpus", "valid_corpus", "tokenizer", "ernie_config_path", "task_group_json"),
    *("train_filelist", "valid_filelist", "test_filelist", "lexicon", "plugin", "epoch"),
    *("save_steps", "save_minutes", "keep_checkpoints", "skip_steps", "tensorboard"),
    *("loader_workers", "shard_optimizer", "use_recompute", "max_non_finite_steps"),
}


def resolve_resumed_inputs(
    requested: TrainSettings,
    run_directory: RunDirectory,
    checkpoint: ModelDirectory,
    rank_info: RankInfo,
    gpus: GpuSpec | None = None,
) -> RunInputs:
    """Open the inputs of the run in `checkpoint`, with the changes that `requested` makes.

    Raises:
        ResumeError: If the request describes another run.
    """
    state, config = checkpoint.training_state, checkpoint.info.network
    stored = parse_config(TrainSettings, state.settings, str(checkpoint.path))
    settings = _merge_settings(requested, stored, run_directory, checkpoint)
    defaults.resolve_micro_batches(settings, rank_info)
    _check_init_checkpoint(requested, checkpoint)
    group = _resolve_group(requested, settings, checkpoint)
    legacy_ernie.report_ignored_flags(settings, group)
    if requested.ernie_config_path:
        _check_model_config(settings, group, checkpoint)

    # The checkpoint has the tokenizer, so the file that it first came from may be gone.
    source_settings = settings.model_copy(update={"tokenizer": requested.tokenizer})
    requests = collect_data_requests(group, source_settings)
    tokenizer = resolve_tokenizer(requests, source_settings, checkpoint)
    check_wait = build_wait_check(source_settings, rank_info)
    cache = CorpusCache(tokenizer, run_directory.prepared, check_source=check_wait, is_resumed=True)
    data = DataSplits(group, requests, cache, state.excludes_near_duplicates)
    _check_data(data, settings, checkpoint)
    data.exclude_sources(state.idle)

    is_limited_by_epochs = requested.epoch and not (requested.num_train_steps or settings.minutes)
    steps = None if is_limited_by_epochs else settings.num_train_steps
    steps = defaults.limit_steps_to_epochs(settings, group, steps, data.epoch_tokens)
    if steps < state.step:
        raise _make_resume_error(checkpoint, f"it is past num_train_steps {steps}")
    if stored.num_train_steps and steps < stored.num_train_steps:
        previous_defaults = defaults.compute_length_defaults(stored.num_train_steps, group)
        settings = _unset_length_defaults(settings, requested, previous_defaults, state.step)
    settings = defaults.apply_length(settings, steps, group)

    limit = settings.early_stopping
    is_finished = steps == state.step or bool(limit and state.evaluations_since_best >= limit)
    if is_finished:
        _check_finished_run(stored, settings, data, checkpoint)
    elif changes := describe_differences(dump_settings(stored), dump_settings(settings)):
        logger.info(f"Resuming with changes: {changes}")
        if changes := _describe_changes(stored, settings):
            state.history.append(f"Changed after step {state.step}: {changes}")
    schema = build_feed_schema(config, group, settings)
    return RunInputs(settings, data, config, schema, cache, None, checkpoint, is_finished, gpus)


def _merge_settings(
    requested: TrainSettings,
    stored: TrainSettings,
    run_directory: RunDirectory,
    checkpoint: ModelDirectory,
) -> TrainSettings:
    """The request overrides run.yaml, which overrides the checkpoint."""
    path = run_directory.settings
    values: dict[str, Any] = {}
    for source in (stored, load_settings(path if path.exists() else None, {}), requested):
        values |= source.model_dump(exclude_unset=True)
    settings = parse_config(TrainSettings, values | {"out": run_directory.path}, str(path))

    immutable = TrainSettings.list_marked("immutable_on_resume")
    before, after = (
        {name: value for name, value in dump_settings(source).items() if name in immutable}
        for source in (stored, settings)
    )
    if changes := describe_differences(before, after):
        raise _make_resume_error(checkpoint, f"its settings change: {changes}")
    if settings.early_stopping and not settings.keep_best:
        raise _make_resume_error(checkpoint, "--early_stopping needs a run with --keep_best")
    return settings


def _check_init_checkpoint(requested: TrainSettings, checkpoint: ModelDirectory) -> None:
    """A local model that the command names again must be the one that the run started from."""
    source, digest = requested.init_checkpoint, checkpoint.training_state.init_digest
    if not (source and digest and source.is_absolute() and source.exists()):
        return
    if open_model(source, requested).compute_digest() != digest:
        raise ResumeError(
            f"the model {source} has changed since the run in {checkpoint.path.parent} started "
            "from it; choose another --out or pass --overwrite to start from the new model, or "
            f"keep the earlier start with `ernie-mt train --out {checkpoint.path.parent}`"
        )


def _resolve_group(
    requested: TrainSettings, settings: TrainSettings, checkpoint: ModelDirectory
) -> TaskGroup:
    """The checkpoint's group. One that the command names again must match, except in its paths."""
    stored = TaskGroup(checkpoint.info.task_group, f"the task group of {checkpoint.path}")
    name = settings.task_group_json
    # A later release may ship another group under the same name; the run keeps its own.
    stored_name = checkpoint.training_state.settings.get("task_group_json")
    is_builtin = name == stored_name and name in list(list_builtin_groups())
    if name and (not requested.task_group_json or is_builtin):
        return stored
    group = legacy_ernie.resolve_task_group(settings, checkpoint.info, is_resumed=True)
    optional = [spec.task_name for spec in group if spec.optional]
    excluded = [task_name for task_name in optional if task_name not in stored.names]
    if len(excluded) < len(group):
        group = group.exclude_tasks(excluded)
    if group.dump_entries(PATH_KEYS) != stored.dump_entries(PATH_KEYS):
        subject = f"task group {name}" if isinstance(name, str) else "task group"
        raise _make_resume_error(checkpoint, f"the {subject} differs from the one it trained on")
    return group


def _check_model_config(
    settings: TrainSettings, group: TaskGroup, checkpoint: ModelDirectory
) -> None:
    stored = checkpoint.info.network
    config = defaults.resolve_model_config(settings, checkpoint.tokenizer.vocab_size, None)
    config = config.grow_embeddings(max(group.max_segments, stored.type_vocab_size), len(group))
    if changes := describe_differences(stored.model_dump(), config.model_dump()):
        raise _make_resume_error(checkpoint, f"{settings.ernie_config_path} changes {changes}")


def _check_data(data: DataSplits, settings: TrainSettings, checkpoint: ModelDirectory) -> None:
    state = checkpoint.training_state
    for name, digests in data.compute_fingerprint().items():
        if [corpus for corpus, _ in digests] != [corpus for corpus, _ in state.data[name]]:
            raise _make_resume_error(checkpoint, f"the corpus has changed (that of {name})")
        if digests != state.data[name]:
            reason = "the valid_corpus changes which documents are held out"
            raise _make_resume_error(checkpoint, reason)
    if settings.keep_best and data.get_valid_digests() != state.valid_data:
        reason = "the validation data that chose its best model has changed"
        raise _make_resume_error(checkpoint, reason)


def _unset_length_defaults(
    settings: TrainSettings, requested: TrainSettings, previous_defaults: dict[str, int], step: int
) -> TrainSettings:
    """In a shortened run, unset the values that were derived from the previous length."""
    derived = {
        name for name, value in previous_defaults.items() if getattr(settings, name) == value
    }
    if step >= previous_defaults["warmup_steps"]:  # It has ended, and the record must describe it.
        derived.discard("warmup_steps")
    return settings.model_copy(update=dict.fromkeys(derived - requested.model_fields_set))


def _describe_changes(stored: TrainSettings, settings: TrainSettings) -> str:
    before, after = (
        {
            key: value
            for key, value in dump_settings(source).items()
            if key not in _OPERATIONAL_SETTINGS
        }
        for source in (stored, settings)
    )
    return describe_differences(before, after)


def _check_finished_run(
    stored: TrainSettings, settings: TrainSettings, data: DataSplits, checkpoint: ModelDirectory
) -> None:
    """With no step left, a changed request would be answered with the earlier run's results."""
    state, changes = checkpoint.training_state, _describe_changes(stored, settings)
    if not changes and data.get_valid_digests() != state.valid_data:
        changes = "the validation data"
    if changes:
        limit = "num_train_steps" if state.step == settings.num_train_steps else "early_stopping"
        raise ResumeError(
            f"the run in {checkpoint.path.parent} has no steps left after step {state.step:,}, but "
            f"the request changes {changes}; choose another --out, pass --overwrite to train "
            f"again, or raise --{limit}"
        )
    logger.info(f"The run in {checkpoint.path.parent} is already finished; these are its results")


def _make_resume_error(checkpoint: ModelDirectory, reason: str) -> ResumeError:
    return ResumeError(
        f"cannot resume from {checkpoint.path}: {reason}; undo that, or start a new run with "
        "another --out (--init_checkpoint keeps the weights)"
    )
