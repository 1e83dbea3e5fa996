"""Checks, before training, that the data yields examples and labels for each task."""

import logging
import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ernie_mt.batching.collator import MicroBatch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import TaskMixtures, build_next_batch, format_no_data_error
from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.corpus.documents import Documents, WeightedSource
from ernie_mt.tasks import Task
from ernie_mt.utils.errors import DataError

logger = logging.getLogger(__name__)

# An optional task needs this many examples within this many passages, or it would overfit them.
MIN_OPTIONAL_EXAMPLES, MAX_OPTIONAL_PASSAGES = 16, 2000
_MAX_PROBE_BATCHES = 20

UnusableSources = dict[str, list[int]]  # By task name: source indices that yield no examples.


class ProbeResult(NamedTuple):
    """The sources and the optional tasks that training must exclude."""

    unusable_sources: UnusableSources
    excluded_tasks: list[str]


def probe_tasks(
    mixtures: TaskMixtures, feed_schema: FeedSchema, stage_lengths: Sequence[int] | None = None
) -> ProbeResult:
    """Sample each task's sources, and log and return the sources and tasks to exclude.

    A source must yield examples at each of `stage_lengths`, by default the schema's `max_seq_len`.

    Raises:
        DataError: A task that is not optional has no data, or all sampled tasks are excluded.
    """
    group = feed_schema.task_group
    unusable: UnusableSources = {}
    excluded, lengths = [], sorted(set(stage_lengths or [feed_schema.max_seq_len]))
    for task in group.sampled_tasks.values():
        name = task.spec.task_name
        sources = [documents for documents, _ in mixtures[name]]
        errors = {
            index: format_no_data_error(task, documents, length)
            for index, documents in enumerate(sources)
            for length in lengths
            if not _has_examples(task, documents, length, feed_schema.batch_size)
        }
        unusable[name] = list(errors)
        if len(errors) < len(sources):
            for message in errors.values():
                logger.warning(f"{message}; the task reads only its other corpora")
        elif task.spec.optional:
            excluded.append(task)
        else:
            raise DataError(
                f"{errors[0]}; check --documents, or "
                "train without the task, as with --task_group_json mlm"
            )

    usable_mixtures = exclude_unusable_sources(mixtures, unusable)
    for task_id, task in group.token_tasks.items():
        if task not in excluded and not _has_two_classes(task_id, usable_mixtures, feed_schema):
            if not task.spec.optional:
                raise DataError(
                    f"the data yields fewer than two classes for task {task.spec.task_name}, "
                    f"which needs {task.needs}"
                )
            excluded.append(task)
    weighted_tasks = zip(group.tasks, group.task_weights, strict=True)
    if all(task in excluded for task, weight in weighted_tasks if weight):
        raise DataError(f"the data yields no examples for any task of {group.location}")
    for task in excluded:
        logger.info(f"Excluded the optional task {task.spec.task_name}, which needs {task.needs}")
    return ProbeResult(unusable, [task.spec.task_name for task in excluded])


def exclude_unusable_sources(mixtures: TaskMixtures, unusable: UnusableSources) -> TaskMixtures:
    """Return `mixtures` with weight 0 for each `unusable` source, so that indices stay valid."""
    return {
        name: [
            WeightedSource(documents, 0.0 if index in unusable[name] else weight)
            for index, (documents, weight) in enumerate(mixture)
        ]
        for name, mixture in mixtures.items()
    }


def _has_examples(task: Task, documents: Documents, max_seq_len: int, max_tokens: int) -> bool:
    task.check(documents)
    sampler = ExampleSampler(task, documents, max_seq_len, 0, one_epoch=True)
    rng = random.Random(0)
    if not task.spec.optional:
        return bool(sampler.take_examples(max_tokens, 1, rng))
    examples = sampler.take_examples(MIN_OPTIONAL_EXAMPLES * max_tokens, MIN_OPTIONAL_EXAMPLES, rng)
    return len(examples) == MIN_OPTIONAL_EXAMPLES and sampler.sampled_count <= MAX_OPTIONAL_PASSAGES


def _has_two_classes(token_task_id: int, mixtures: TaskMixtures, feed_schema: FeedSchema) -> bool:
    """Return whether a token-level task has two classes in the micro-batches that it labels."""
    group = feed_schema.task_group
    name, classes = group.names[token_task_id], set()
    active_stages = [stage for stage in group.stages if token_task_id in stage.auxiliary_ids]
    for task_id, task in group.sampled_tasks.items():
        if task_id != token_task_id and not any(stage.steps[task_id] for stage in active_stages):
            continue
        sources = [documents for documents, weight in mixtures[task.spec.task_name] if weight]
        for documents in sources:
            batches = _iterate_probe_batches(task_id, documents, feed_schema, token_task_id)
            for batch in islice(batches, _MAX_PROBE_BATCHES):
                classes.update(batch.token_labels[name].tolist())
                if len(classes) > 1:
                    return True
    return False


def _iterate_probe_batches(
    task_id: int, documents: Documents, feed_schema: FeedSchema, auxiliary_id: int
) -> Iterator[MicroBatch]:
    task, rng = feed_schema.task_group.tasks[task_id], random.Random(0)
    sampler = ExampleSampler(
        task, documents, feed_schema.max_seq_len, 0, separator_count=feed_schema.separator_count
    )
    while batch := build_next_batch(sampler, task_id, feed_schema, rng, [auxiliary_id]):
        yield batch
