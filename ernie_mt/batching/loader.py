"""The data loader, which builds the micro-batches of each step.

A step has one data shard per micro-batch. Each shard reads its own part of the shuffled corpus and
seeds its RNG from the seed, the step and its index, so its batches do not depend on which rank or
worker builds them.
"""

import random
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from ernie_mt.batching.collator import MicroBatch, collate_batch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.batching.schedule import BatchSchedule, DataStage
from ernie_mt.batching.shuffle import derive_seed
from ernie_mt.corpus.documents import Documents, Mixture, WeightedSource
from ernie_mt.tasks import Task, TaskGroup
from ernie_mt.tasks.stages import select_stage
from ernie_mt.utils.errors import DataError

TaskMixtures = Mapping[str, Mixture]  # By task name.
ShardState = dict[str, list[dict[str, Any]]]  # Sampler states, by task name and source index.


class DataLoader:
    """Samples a task and a source for each data shard, and collates a micro-batch from them.

    Args:
        mixtures: Each task's weighted sources. A task without an entry is never sampled.
        shard_count: The number of micro-batches in a step, over all ranks.
        stage_ends: The last step of each stage but the final one.
        local_shards: The indices of the shards that this loader builds; by default all.
        data_stages: One for each stage; by default, the settings of `feed_schema` and `mixtures`.
        batch_schedule: By default, every micro-batch has the `batch_size` of `feed_schema`.
    """

    def __init__(
        self,
        mixtures: TaskMixtures,
        feed_schema: FeedSchema,
        seed: int,
        shard_count: int = 1,
        stage_ends: Sequence[int] = (),
        local_shards: Sequence[int] | None = None,
        data_stages: Sequence[DataStage] = (),
        batch_schedule: BatchSchedule | None = None,
    ) -> None:
        self.mixtures, self.feed_schema, self.seed = mixtures, feed_schema, seed
        self.shard_count, self.stage_ends = shard_count, stage_ends
        weights = {name: [weight for _, weight in mixtures[name]] for name in mixtures}
        max_seq_len = feed_schema.max_seq_len
        default_stage = DataStage(max_seq_len, feed_schema.mask_rate, weights)
        self.data_stages = data_stages or [default_stage] * (len(stage_ends) + 1)
        self.batch_schedule = batch_schedule or BatchSchedule(feed_schema.batch_size, shard_count)
        self._samplers = {
            shard: {
                name: [
                    ExampleSampler(
                        task,
                        documents,
                        max_seq_len,
                        seed,
                        shard,
                        shard_count,
                        separator_count=feed_schema.separator_count,
                    )
                    for documents, _ in mixtures[name]
                ]
                for task in feed_schema.task_group.sampled_tasks.values()
                if (name := task.spec.task_name) in mixtures
            }
            for shard in (range(shard_count) if local_shards is None else local_shards)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        # Tasks are rebuilt from their group, so a plugin's task need not be picklable.
        return DataLoader, self._get_arguments(list(self._samplers)), self.state_dict()

    def __setstate__(self, states: Mapping[int, ShardState]) -> None:
        self.load_state_dict(states)

    def partition_shards(self, count: int) -> list["DataLoader"]:
        """Return up to `count` loaders that continue from this state, on consecutive shards."""
        partitions = np.array_split(list(self._samplers), min(count, len(self._samplers)))
        loaders = [DataLoader(*self._get_arguments(shards.tolist())) for shards in partitions]
        for loader in loaders:
            loader.load_state_dict(self.state_dict())
        return loaders

    def _get_arguments(self, shards: list[int]) -> tuple[Any, ...]:
        arguments = self.mixtures, self.feed_schema, self.seed, self.shard_count, self.stage_ends
        return *arguments, shards, self.data_stages, self.batch_schedule

    def state_dict(self) -> dict[int, ShardState]:
        """Return the state of each local shard, by shard index."""
        return {
            shard: {name: [sampler.state_dict() for sampler in by_task[name]] for name in by_task}
            for shard, by_task in self._samplers.items()
        }

    def load_state_dict(self, states: Mapping[int, ShardState]) -> None:
        """Restore each local shard from `states`, which may also hold other shards."""
        for shard, by_task in self._samplers.items():
            for name, samplers in by_task.items():
                for sampler, state in zip(samplers, states[shard][name], strict=True):
                    sampler.load_state_dict(state)

    def get_stage_index(self, step: int) -> int:
        """Return the zero-based index of the stage that contains `step`."""
        return bisect_left(self.stage_ends, step)

    def get_batches(self, step: int) -> list[MicroBatch]:
        """Return one micro-batch per local shard. This advances the state, so go in step order."""
        batches = []
        schema, group = self.feed_schema, self.feed_schema.task_group
        names, index = group.names, self.get_stage_index(step)
        stage = select_stage(group.stages, index)
        max_seq_len, mask_rate, source_weights = self.data_stages[index]
        self._apply_max_seq_len(step, max_seq_len)
        batch_size = self.batch_schedule.get_batch_size(step)
        task_weights = [
            stage.steps[i] if name in self.mixtures else 0 for i, name in enumerate(names)
        ]
        for shard, by_task in self._samplers.items():
            rng = random.Random(derive_seed(f"{self.seed}/{step}/{shard}"))
            [task_id] = rng.choices(range(len(names)), task_weights)
            name = names[task_id]
            [sampler] = rng.choices(by_task[name], source_weights[name])
            batch = build_next_batch(
                sampler, task_id, schema, rng, stage.auxiliary_ids, batch_size, mask_rate
            )
            if batch is None:
                raise DataError(format_no_data_error(sampler.task, sampler.documents, max_seq_len))
            batches.append(batch)
        return batches

    def _apply_max_seq_len(self, step: int, max_seq_len: int) -> None:
        """A cursor counts the passages of one length, so a new length starts a new buffer."""
        is_changed = max_seq_len != self.data_stages[self.get_stage_index(step - 1)].max_seq_len
        for by_task in self._samplers.values():
            for sampler in chain.from_iterable(by_task.values()):
                if sampler.max_seq_len != max_seq_len:
                    sampler.set_max_seq_len(max_seq_len)
                if is_changed:
                    sampler.start_next_buffer()

    def iterate_task_batches(self) -> Iterator[MicroBatch]:
        """Yield a micro-batch of each task from each of its sources, with all auxiliary tasks."""
        group, rng = self.feed_schema.task_group, random.Random(self.seed)
        for name, samplers in next(iter(self._samplers.values())).items():
            arguments = group.names.index(name), self.feed_schema, rng, group.auxiliary_ids
            for sampler, (_, weight) in zip(samplers, self.mixtures[name], strict=True):
                if weight and (batch := build_next_batch(sampler, *arguments)):
                    yield batch


def build_next_batch(
    sampler: ExampleSampler,
    task_id: int,
    feed_schema: FeedSchema,
    rng: random.Random,
    auxiliary_ids: Collection[int],
    batch_size: int | None = None,
    mask_rate: float | None = None,
) -> MicroBatch | None:
    """Collate the next examples of `sampler`, or return None if it is exhausted.

    Args:
        task_id: The id of the sampler's task.
        auxiliary_ids: The ids of the token-level tasks that also label the micro-batch.
        batch_size, mask_rate: Lower values than those of `feed_schema`, whose feeds stay the same.
    """
    assert sampler.separator_count == feed_schema.separator_count
    limits = replace(feed_schema, batch_size=batch_size) if batch_size else feed_schema
    examples = sampler.take_examples(*limits.get_capacity(sampler.task), rng)
    if not examples:
        return None
    numpy_rng = np.random.default_rng(rng.getrandbits(64))
    return collate_batch(
        examples,
        sampler.task,
        task_id,
        sampler.documents,
        feed_schema,
        numpy_rng,
        auxiliary_ids,
        mask_rate,
    )


def build_uniform_mixtures(documents: Documents, group: TaskGroup) -> TaskMixtures:
    """Return mixtures in which `documents` is the only source of every sampled task."""
    return {
        task.spec.task_name: [WeightedSource(documents, 1.0)]
        for task in group.sampled_tasks.values()
    }


def format_no_data_error(task: Task, documents: Documents, max_seq_len: int) -> str:
    """Return the message for `documents` from which `task` can build no examples."""
    return (
        f"{documents.corpus.name} yields no examples for task {task.spec.task_name}, which needs "
        f"{task.needs} (max_seq_len is {max_seq_len})"
    )
