"""Selects the task group, which the flags of ERNIE's own scripts can imply or modify."""

import logging

from ernie_mt.checkpoint.model_directory import ModelInfo
from ernie_mt.config.legacy_ernie import IGNORED_SETTINGS
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.schema_inference import infer_task_options
from ernie_mt.tasks import TaskGroup, load_task_group

logger = logging.getLogger(__name__)

ERNIE_1_TASK = {"task_name": "next_sent", "num_labels": 2}


def resolve_task_group(
    settings: TrainSettings, model: ModelInfo | None = None, is_resumed: bool = False
) -> TaskGroup:
    """Return the named group or, for ERNIE 1.0's flags, masked LM with one two-class task.

    `model` is where the weights come from. If `is_resumed`, its stored task options are kept.
    """
    if settings.task_group_json:
        group = load_task_group(
            settings.task_group_json,
            lambda spec: infer_task_options(spec, settings.encoding, model, is_resumed),
        )
    else:
        valid = (settings.do_test and settings.test_filelist) or settings.valid_filelist
        file_lists = {"train_filelist": settings.train_filelist or valid, "valid_filelist": valid}
        group = TaskGroup([ERNIE_1_TASK | file_lists], "--train_filelist")
    if not settings.generate_neg_sample:
        return group
    entries = group.dump_entries()
    # In any other task, label 0 does not mean "unrelated".
    for entry in entries:
        if "train_filelist" in entry and entry.get("num_labels") == 2 and "data_func" not in entry:
            entry["options"] = {"generate_neg_sample": True}
    return TaskGroup(entries, group.location)


def uses_file_lists(settings: TrainSettings) -> bool:
    """Whether ERNIE 1.0's flags name the data."""
    test_list = settings.do_test and (settings.test_filelist or settings.valid_filelist)
    return bool(settings.train_filelist or test_list)


def apply_default_task_group(settings: TrainSettings) -> TrainSettings:
    """Select `ernie2`, unless a task group or ERNIE 1.0's file lists are given."""
    if settings.task_group_json or uses_file_lists(settings):
        return settings
    return settings.model_copy(update={"task_group_json": "ernie2"})


def report_ignored_flags(settings: TrainSettings, group: TaskGroup) -> None:
    """Log the flags that are set but have no effect on this run."""
    ignored = [name for name in IGNORED_SETTINGS if getattr(settings, name) is not None]
    unread = ["train_filelist", "valid_filelist"] if settings.task_group_json else []
    unread += ["test_filelist"] * bool(settings.task_group_json or not settings.do_test)
    ignored += [name for name in unread if getattr(settings, name)]
    generates_negatives = any(spec.options.get("generate_neg_sample") for spec in group)
    if settings.generate_neg_sample and not generates_negatives:
        ignored.append("generate_neg_sample")
    if ignored:
        logger.warning(f"No effect on this run: {', '.join(f'--{name}' for name in ignored)}")
