"""How the data changes with the step: the batch-size warm-up, and the settings of each stage."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ernie_mt.tasks import TaskGroup


class DataStage(NamedTuple):
    """The data settings of one stage. The feed schema has the largest length and rate of all."""

    max_seq_len: int
    mask_rate: float
    source_weights: Mapping[str, Sequence[float]]  # By task name, then as in its mixture.


class BatchSchedule(NamedTuple):
    """The capacity of each micro-batch, which grows linearly during `warmup_steps`."""

    batch_size: int
    micro_batches: int
    initial_size: int = 0
    warmup_steps: int = 0

    @property
    def step_tokens(self) -> int:
        """The capacity of a step after the warm-up."""
        return self.batch_size * self.micro_batches

    def get_batch_size(self, step: int) -> int:
        """Return the tokens that a micro-batch of `step`, counted from 1, may hold."""
        if step > self.warmup_steps:
            return self.batch_size
        growth = self.batch_size - self.initial_size
        return self.initial_size + growth * (step - 1) // self.warmup_steps

    def count_tokens(self, step_count: int) -> float:
        """Return the capacity of the first `step_count` steps, to within a token a micro-batch."""
        ramp_steps = min(step_count, self.warmup_steps)
        mean_size = (self.initial_size + self.get_batch_size(ramp_steps)) / 2 if ramp_steps else 0
        full_tokens = (step_count - ramp_steps) * self.step_tokens
        return ramp_steps * mean_size * self.micro_batches + full_tokens

    def count_steps(self, token_count: float) -> float:
        """Return the steps, with a fraction, whose capacity is `token_count`."""
        remaining_tokens = token_count - self.count_tokens(self.warmup_steps)
        if remaining_tokens >= 0:
            return self.warmup_steps + remaining_tokens / self.step_tokens
        return bisect_left(range(self.warmup_steps), token_count, key=self.count_tokens)


def get_min_batch_size(group: TaskGroup, max_seq_len: int) -> int:
    """Return the tokens of one example or, for a contrastive loss, of at least two pairs."""
    text_counts = [max(group.tasks[task_id].max_texts, 4) for task_id in group.pair_tasks]
    return max_seq_len * max(text_counts, default=4 if group.contrastive else 1)
