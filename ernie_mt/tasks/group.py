"""Task groups: the JSON list of the tasks that train together, and their settings."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from ernie_mt.tasks.base import TASK_REGISTRY, Task, TokenTask
from ernie_mt.tasks.heads.base import Head
from ernie_mt.tasks.heads.contrastive import ContrastiveHead
from ernie_mt.tasks.heads.masked_lm import MaskedLMHead
from ernie_mt.tasks.labelled import LabelledTask
from ernie_mt.tasks.masked_lm import MaskedLM
from ernie_mt.tasks.records import RecordTask
from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.tasks.stages import build_stages, compute_task_weights
from ernie_mt.utils.errors import ConfigError, InputError, parse_config, suggest_closest
from ernie_mt.utils.files import PathLike, read_json

Completion = Callable[[TaskSpec], TaskSpec]  # Fills in an entry before its task is built.
_SAMPLED_ONLY_KEYS = (
    *("contrastive", "corpus", "valid_corpus", "whole_word_prob", "whole_span_prob"),
    *("max_mask_rate", "lm_weight"),
)


def build_task(spec: TaskSpec, task_id: int = 0) -> Task:
    """Return the task of `spec` with its head. Its own `spec` has the defaults filled in."""
    task = RecordTask(spec) if spec.train_filelist else TASK_REGISTRY[spec.registered_name](spec)
    if spec.num_labels not in (None, task.num_labels):
        raise ConfigError(f"num_labels is {spec.num_labels}, but the task has {task.num_labels}")
    if spec.table and not task.columns:
        raise ConfigError(f"the task {spec.registered_name} cannot read a table")
    updates = {"num_labels": task.num_labels, "options": task.options.model_dump(mode="json")}
    if isinstance(task, TokenTask) and not (spec.prob or spec.stages or spec.table):
        _check_auxiliary_spec(spec)
        updates["prob"] = None
    elif spec.first_stage:
        raise ConfigError("first_stage is only for an auxiliary token-level task; use stages")
    elif spec.prob is None and not spec.stages:
        updates["prob"] = 1.0
    task.spec = spec.model_copy(update=updates)
    task.head = task.create_head(task_id)
    if not (spec.lm_weight or spec.contrastive or (task.head and spec.loss_weight)):
        raise ConfigError(f"{spec.task_name} has no loss to learn from; raise its lm_weight")
    return task


def _require_table(spec: TaskSpec) -> None:
    if spec.reads_records:
        return
    if issubclass(TASK_REGISTRY[spec.registered_name], LabelledTask):
        raise ConfigError(f"the task {spec.registered_name} needs a table")


def _check_auxiliary_spec(spec: TaskSpec) -> None:
    for key in _SAMPLED_ONLY_KEYS:
        if getattr(spec, key) != TaskSpec.model_fields[key].default:
            raise ConfigError(
                f"{key} has no effect on an auxiliary task; remove it, or give the task a prob"
            )


class TaskGroup:
    """Validated entries and their tasks. A task's index is its task id.

    Args:
        entries: The JSON list.
        location: The start of error messages.

    Attributes:
        task_weights: Each task's fraction of all micro-batches.
        sampled_tasks: By id, the tasks that a micro-batch can belong to; the rest are auxiliary.
        task_heads: By id, the heads of the tasks that have one.
        shared_heads: The heads that each sampled task trains on its own micro-batches.
        heads: All of both, in the order of the total loss's terms.
    """

    def __init__(
        self, entries: Any, location: str = "task group", complete: Completion | None = None
    ) -> None:
        if not isinstance(entries, list) or not entries:
            raise ConfigError(
                f'{location}: expected a list of tasks, like [{{"task_name": "mlm"}}]'
            )
        self.location = location
        self.tasks: list[Task] = []
        for task_id, entry in enumerate(entries):
            prefix = f"{location}, entry {task_id + 1}"
            spec = parse_config(TaskSpec, entry, prefix)
            if spec.task_name in self.names:
                raise ConfigError(
                    f'{prefix}: task_name {spec.task_name} is repeated; rename one and set "task"'
                )
            spec = complete(spec) if complete else spec
            try:
                _require_table(spec)
                self.tasks.append(build_task(spec, task_id))
            except InputError as error:
                raise type(error)(f"{prefix}: {error}") from None
        self.specs = [task.spec for task in self.tasks]
        self.stages = build_stages(self.specs, location)
        self.task_weights = compute_task_weights(self.stages)
        self.max_segments = max(task.max_segments for task in self.tasks)

        by_id = list(enumerate(self.tasks))
        self.token_tasks = {i: task for i, task in by_id if isinstance(task, TokenTask)}
        self.pair_tasks = [i for i, task in by_id if task.pooling]
        self.labelled = {i: task for i, task in by_id if isinstance(task, LabelledTask)}
        self.sampled_tasks = {i: task for i, task in by_id if not task.spec.is_auxiliary}
        self.auxiliary_ids = frozenset(i for i, task in by_id if task.spec.is_auxiliary)

        self.task_heads = {i: task.head for i, task in by_id if task.head}
        lm_head = MaskedLMHead(self.has_lm)
        contrastive_head = ContrastiveHead([i for i, task in by_id if task.spec.contrastive])
        self.shared_heads: list[Head] = [lm_head, contrastive_head]
        self.heads: list[Head] = [lm_head, *self.task_heads.values(), contrastive_head]

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskGroup, (self.dump_entries(), self.location)

    def __iter__(self) -> Iterator[TaskSpec]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)

    @property
    def names(self) -> list[str]:
        return [task.spec.task_name for task in self.tasks]

    @property
    def contrastive(self) -> bool:
        return any(spec.contrastive for spec in self)

    @property
    def has_lm(self) -> bool:
        return any(task.spec.lm_weight for task in self.sampled_tasks.values())

    @property
    def is_finetuning(self) -> bool:
        return len(self.labelled) == len(self) and not self.has_lm

    @property
    def lm_task_id(self) -> int:
        """The task id for plain text: that of `mlm`, or else of the task with the most LM loss."""

        def get_priority(task_id: int) -> tuple[bool, float]:
            lm_weight = self.task_weights[task_id] * self.specs[task_id].lm_weight
            return isinstance(self.tasks[task_id], MaskedLM) and lm_weight > 0, lm_weight

        return max(self.sampled_tasks, key=get_priority)

    def dump_entries(self, excluded_keys: Collection[str] = ()) -> list[dict[str, Any]]:
        """Return the entries as JSON values, without `excluded_keys`."""
        return [
            spec.model_dump(mode="json", exclude_none=True, exclude=set(excluded_keys))
            for spec in self
        ]

    def exclude_tasks(self, names: Collection[str]) -> "TaskGroup":
        """Return a group without the tasks that have these `names`."""
        entries = [entry for entry in self.dump_entries() if entry["task_name"] not in names]
        return TaskGroup(entries, self.location)


def list_builtin_groups() -> dict[str, Path]:
    """Return the files of the built-in task groups, by name."""
    paths = (Path(str(file)) for file in files("ernie_mt.task_configs").iterdir())
    return {path.stem: path for path in paths if path.suffix == ".json"}


def load_task_group(
    source: PathLike | TaskGroup | Sequence[Any], complete: Completion | None = None
) -> TaskGroup:
    """Return the group of `source`: a built-in group's name, a path, or the entries."""
    if isinstance(source, TaskGroup):
        return source
    if not isinstance(source, str | os.PathLike):
        return TaskGroup(list(source), complete=complete)
    builtin_groups = list_builtin_groups()
    path = builtin_groups.get(str(source), Path(source))
    if not path.is_file():
        raise ConfigError(
            f"task group {source} is neither a file nor a built-in group; "
            f"{suggest_closest(str(source), builtin_groups)}"
        )
    return TaskGroup(read_json(path), str(source), complete)
