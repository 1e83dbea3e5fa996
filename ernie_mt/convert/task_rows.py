"""The row order of an exported task embedding, as other libraries default to task id 0."""

from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from ernie_mt.checkpoint.model_directory import ModelInfo
from ernie_mt.checkpoint.parameters import TASK_EMBEDDING
from ernie_mt.convert.weight_map import Tensors
from ernie_mt.utils.errors import ModelError, parse_config

CONFIG_KEY = "ernie_mt_task_ids"
# `ModelInfo.vector_task_id` finds the row of `embed` by this entry.
_EMBED_TASK = {"task_name": "text_embedding", "contrastive": True}


class TaskIds(BaseModel):
    """The task ids that `fill` and `embed` use."""

    fill: NonNegativeInt = 0
    embed: NonNegativeInt = 0


def get_default_task_id(info: ModelInfo, head: str | None) -> int:
    """Return the task id that an export of `head`, or of the whole model, computes with."""
    # An auxiliary task never had micro-batches under its own id.
    if head and (info.get_entry(head) or {}).keys() & {"prob", "stages"}:
        return info.task_names.index(head)
    has_retrieval = any(task.pooling for task in info.labelled_tasks.values())
    return info.vector_task_id if has_retrieval and not head else info.task_id


def move_row_first(tensors: Tensors, task_id: int, task_ids: TaskIds) -> tuple[Tensors, TaskIds]:
    """Return `tensors` and `task_ids` after swapping row `task_id` with row 0."""
    if TASK_EMBEDDING not in tensors:
        return tensors, TaskIds()
    rows = np.arange(len(tensors[TASK_EMBEDDING]))
    rows[[0, task_id]] = task_id, 0
    moved_ids = TaskIds(fill=int(rows[task_ids.fill]), embed=int(rows[task_ids.embed]))
    return tensors | {TASK_EMBEDDING: tensors[TASK_EMBEDDING][rows]}, moved_ids


def read_task_ids(tensors: Tensors, config: dict[str, Any]) -> TaskIds:
    """Return the rows of the task embedding in `tensors` that the exported `config` names."""
    if CONFIG_KEY not in config or TASK_EMBEDDING not in tensors:
        return TaskIds()
    task_ids = parse_config(TaskIds, config[CONFIG_KEY], CONFIG_KEY)
    row_count = len(tensors[TASK_EMBEDDING])
    if max(task_ids.fill, task_ids.embed) >= row_count:
        raise ModelError(
            f"{CONFIG_KEY} ({task_ids}) must be below task_type_vocab_size {row_count}"
        )
    return task_ids


def restore_rows(tensors: Tensors, config: dict[str, Any]) -> list[dict[str, Any]]:
    """Reorder the task embedding in `tensors` by the exported `config`; return its task group."""
    task_group: list[dict[str, Any]] = [{"task_name": "mlm"}]
    if (task_ids := read_task_ids(tensors, config)) == TaskIds():
        return task_group
    row_count = len(tensors[TASK_EMBEDDING])
    rows = list(dict.fromkeys([task_ids.fill, task_ids.embed, *range(row_count)]))
    tensors[TASK_EMBEDDING] = tensors[TASK_EMBEDDING][rows]
    return task_group if task_ids.embed == task_ids.fill else [*task_group, _EMBED_TASK]
