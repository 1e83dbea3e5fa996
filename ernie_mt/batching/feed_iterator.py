"""Feeds for a graph that runs under the user's own Executor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import DataLoader
from ernie_mt.batching.prefetch import prefetch
from ernie_mt.batching.probe import probe_tasks
from ernie_mt.batching.tiles import Feeds
from ernie_mt.corpus.documents import Documents, WeightedSource
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks.stages import check_stage_ends
from ernie_mt.tokenization.tokenizer import check_same_tokenizer
from ernie_mt.utils.errors import ConfigError
from ernie_mt.utils.files import PathLike


def feed_dicts(
    corpus: PathLike | Corpus | Mapping[str, PathLike | Corpus],
    feed_schema: FeedSchema,
    seed: int = 0,
    stage_ends: Sequence[int] = (),
) -> Iterator[Feeds]:
    """Return an infinite iterator of prefetched feed dicts, one per micro-batch.

    Args:
        corpus: A prepared corpus or its directory, or a dict of those by task name.
        feed_schema: The `layout` of the model that `create_model` returned.
        seed: Determines the data order and the masks.
        stage_ends: For a task group with stages, the last step of each stage but the final one.
    """
    group = feed_schema.task_group
    check_stage_ends(group.stages, stage_ends, math.inf)
    corpora: dict[str, Corpus] = {}
    for task in group.sampled_tasks.values():
        name = task.spec.task_name
        source = corpus.get(name) if isinstance(corpus, Mapping) else corpus
        if source is None or (task.spec.corpus and source is corpus):
            raise ConfigError(f"{name} needs its own corpus; pass corpus as a dict by task name")
        corpora[name] = opened = source if isinstance(source, Corpus) else Corpus(source)
        opened.check_kind(task.spec.reads_records, name)
        first = next(iter(corpora.values()))
        check_same_tokenizer(first.tokenizer, first.directory, opened.tokenizer, opened.directory)
        feed_schema.check_corpus(opened)
    mixtures = {name: [WeightedSource(Documents(corpora[name]), 1.0)] for name in corpora}
    for name in probe_tasks(mixtures, feed_schema).excluded_tasks:
        mixtures.pop(name, None)  # An auxiliary task has no mixture.
    loader = DataLoader(mixtures, feed_schema, seed, stage_ends=stage_ends)
    return prefetch(loader.get_batches(step)[0].feeds for step in count(1))
