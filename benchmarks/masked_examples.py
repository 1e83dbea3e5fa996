"""Unpacks ernie-mt's masked micro-batches, so that a peer gets the same examples and masks."""

import random
from collections.abc import Iterator

import numpy as np
from measuring import IGNORE_INDEX

from ernie_mt.batching.collator import MicroBatch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import build_next_batch
from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import load_task_group
from ernie_mt.training import evaluator


def unpack_batch(batch: MicroBatch) -> list[np.ndarray]:
    """Return each example's masked input ids, masked-LM labels and segment ids, as [3, length]."""
    feeds, labels = batch.feeds, np.full(batch.tokens, IGNORE_INDEX)
    labels[feeds["mask_pos"]] = feeds["mask_label"]
    example_starts = np.flatnonzero(feeds["pos_ids"] == 0)
    return np.split(np.stack([feeds["src_ids"], labels, feeds["sent_ids"]]), example_starts[1:], 1)


def iterate_validation_examples(
    corpus: Corpus, max_seq_len: int, max_tokens: float
) -> Iterator[np.ndarray]:
    """Yield the unpacked examples that validation would score, for at most one epoch."""
    group, vocab_size = load_task_group("mlm"), corpus.tokenizer.vocab_size
    feed_schema = FeedSchema(
        group, [None], vocab_size, max_seq_len, evaluator.MIN_BATCH_SIZE, evaluator.MASK_RATE
    )
    sampler = ExampleSampler(
        group.tasks[0], Documents(corpus), max_seq_len, evaluator.SEED, one_epoch=True
    )
    rng, token_count = random.Random(evaluator.SEED), 0
    while token_count < max_tokens and (
        batch := build_next_batch(sampler, 0, feed_schema, rng, ())
    ):
        token_count += batch.tokens
        yield from unpack_batch(batch)
