"""Continual multi-task learning: the stages of a task group, and their step boundaries."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.utils.errors import ConfigError


class Stage(NamedTuple):
    """A range of steps in which tasks are sampled with fixed weights."""

    steps: list[float]  # By task id, relative to all other tasks and stages.
    auxiliary_ids: frozenset[int]  # The token-level tasks that label every micro-batch.


def build_stages(specs: Sequence[TaskSpec], location: str) -> list[Stage]:
    """Return the stages in which any task has steps. A group without `stages` has one.

    Args:
        location: The task group's name in error messages.
    """
    is_staged = any(spec.stages for spec in specs)
    count = max(len(spec.stages or [0]) for spec in specs)
    steps_by_task = []
    for number, spec in enumerate(specs, 1):
        entry = f"{location}, entry {number}"
        if (spec.first_stage or 1) > count:
            raise ConfigError(f"{entry}: first_stage exceeds the number of stages ({count})")
        if is_staged and not spec.is_auxiliary and len(spec.stages or []) != count:
            raise ConfigError(f"{entry}: stages must list {count} step counts")
        steps_by_task.append(spec.stages or [spec.prob or 0.0] * count)
    first_stages = {i: spec.first_stage or 1 for i, spec in enumerate(specs) if spec.is_auxiliary}
    stages = [
        Stage(list(steps), frozenset(i for i, first in first_stages.items() if first <= number))
        for number, steps in enumerate(zip(*steps_by_task, strict=True), 1)
        if any(steps)
    ]
    if not stages:
        key = "number in stages" if is_staged else "prob"
        raise ConfigError(f"{location}: every {key} is 0; set one above 0")
    return stages


def select_stage(stages: Sequence[Stage], index: int) -> Stage:
    """Return the tasks of the run's stage `index`. A group with one stage has it throughout."""
    return stages[index if len(stages) > 1 else 0]


def compute_task_weights(stages: Sequence[Stage]) -> list[float]:
    """Return each task's fraction of the micro-batches of the whole run, by task id."""
    totals = [sum(steps) for steps in zip(*(stage.steps for stage in stages), strict=True)]
    return [steps / sum(totals) for steps in totals]


def scale_stage_ends(stages: Sequence[Stage], total_steps: int) -> list[int]:
    """Return the last step of each stage but the final one, in a run of `total_steps`.

    Each stage gets at least one step if `total_steps` allows it.
    """
    *relative_ends, relative_total = accumulate(sum(stage.steps) for stage in stages)
    ends = [0]
    for index, relative_end in enumerate(relative_ends):
        min_end, max_end = ends[-1] + 1, total_steps - (len(relative_ends) - index)
        ends.append(min(max(round(total_steps * relative_end / relative_total), min_end), max_end))
    return ends[1:]


def check_stage_ends(stages: Sequence[Stage], ends: Sequence[int], total_steps: float) -> None:
    """Raise a ConfigError unless `ends` splits `total_steps` into one non-empty range per stage."""
    if len(ends) != len(stages) - 1:
        raise ConfigError(
            f"the run has {len(stages)} stage(s), so stage_ends needs {len(stages) - 1} "
            f"number(s), not {len(ends)}"
        )
    if any(start >= end for start, end in pairwise([0, *ends, total_steps])):
        raise ConfigError(
            f"each of the {len(stages)} stages needs a step; raise num_train_steps from "
            f"{total_steps}, or correct stage_ends"
        )
