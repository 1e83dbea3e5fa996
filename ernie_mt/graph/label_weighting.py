"""Gives every label of a task the same weight within a step.

A micro-batch's loss terms are means over its own labels, and a step averages its micro-batches.
Multiplying each term by

    factor = micro-batch's label count × task's micro-batch count / task's label count

makes it a mean over the task's labels in the whole step, weighted by the task's share of the
micro-batches. The step's totals are all-reduced in the graph and the factors stay on the device, so
the host waits for neither.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import paddle
import paddle.distributed as dist

from ernie_mt.backend import ops
from ernie_mt.backend.ops import Value
from ernie_mt.backend.session import Session
from ernie_mt.batching.collator import MicroBatch
from ernie_mt.distributed.process_group import translate_rank_errors
from ernie_mt.tasks import TaskGroup

_FACTOR_TABLE = "loss_factors.rows"


def gather_loss_factors(group: TaskGroup, capacity: int, row: Value) -> dict[str, Value]:
    """Return each loss term's scalar factor at [1] `row`; 1 until `LabelWeighting` writes it."""
    terms = _list_loss_terms(group)
    factors = _declare_factor_table(capacity, len(terms)).gather(row).reshape([-1]).unbind()
    return dict(zip(terms, factors, strict=True))


def _list_loss_terms(group: TaskGroup) -> list[str]:
    """Return the table's columns: the shared heads' terms, then the task heads'."""
    return [head.term for head in (*group.shared_heads, *group.task_heads.values())]


def _declare_factor_table(capacity: int, term_count: int) -> Value:
    table = ops.declare_variable(_FACTOR_TABLE, [capacity, term_count], fill=1.0)
    table.stop_gradient = True
    return table


class LabelWeighting:
    """Writes a step's factors to a table of `capacity` rows, one row for each micro-batch."""

    def __init__(self, session: Session, group: TaskGroup, capacity: int, world_size: int) -> None:
        self._session, self._task_names = session, group.names
        self._terms, self._world_size = _list_loss_terms(group), world_size
        term_count = len(self._terms)
        with session.build_program() as (self._program, _):
            # float64, since a task's mask_weights may have any magnitude.
            counts = paddle.static.data("label_counts", [-1, term_count], "float64")
            tasks = paddle.static.data("sampled_tasks", [-1, len(group)], "float64")  # One-hot.
            rows = paddle.static.data("factor_rows", [-1], "int64")

            # [tasks, terms + 1]: each sampled task's label counts, then its micro-batch count.
            columns = paddle.concat([counts, tasks.sum(axis=1, keepdim=True)], axis=1)
            totals = paddle.matmul(tasks, columns, transpose_x=True)
            if world_size > 1:
                dist.all_reduce(totals)
            label_totals = totals[:, :term_count]
            batch_totals = totals[:, term_count:] * (label_totals > 0).cast("float64")
            batch_totals = _sum_task_head_columns(batch_totals, len(group.shared_heads))
            label_totals = _sum_task_head_columns(label_totals, len(group.shared_heads))
            # Not `== 0`, which Paddle evaluates with a tolerance of 1e-8.
            per_label = batch_totals / (label_totals + (label_totals <= 0).cast("float64"))
            factors = (counts * (tasks @ per_label)).cast("float32")
            ops.set_rows(_declare_factor_table(capacity, term_count), rows, factors)

    def write_factors(self, batches: Sequence[MicroBatch], first_row: int) -> None:
        """Write a row for each of this rank's `batches` of a step. This is a collective."""
        counts = [[batch.label_counts.get(term, 0) for term in self._terms] for batch in batches]
        task_ids = [self._task_names.index(batch.spec.task_name) for batch in batches]
        feeds = {
            "label_counts": np.array(counts, np.float64),
            "sampled_tasks": np.eye(len(self._task_names))[task_ids],
            "factor_rows": first_row + np.arange(len(batches)),
        }
        with translate_rank_errors() if self._world_size > 1 else nullcontext():
            self._session.run_program(self._program, feeds)

    def read_factors(self, row_count: int) -> list[dict[str, float]]:
        """Return the first `row_count` rows, by loss term. This waits for the device."""
        table = self._session.read_variables([_FACTOR_TABLE])[_FACTOR_TABLE]
        return [dict(zip(self._terms, row, strict=True)) for row in table[:row_count].tolist()]


def _sum_task_head_columns(totals: Value, shared_count: int) -> Value:
    """Sum [tasks, terms] over tasks past column `shared_count`: an auxiliary task spans several."""
    shared, task_heads = totals[:, :shared_count], totals[:, shared_count:]
    if not task_heads.shape[1]:
        return totals
    return paddle.concat([shared, task_heads.sum(axis=0).expand(task_heads.shape)], axis=1)
