"""Concatenates and masks one task's examples, and collects the feeds of all heads."""

from collections.abc import Collection, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from ernie_mt.batching.feed_schema import FeedSchema, get_token_sample_rate
from ernie_mt.batching.tiles import Feeds
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import NO_LABEL, Example, PackedTokens, Task, TaskSpec, TokenTask
from ernie_mt.tasks.contrastive import augment_views
from ernie_mt.tasks.heads.base import PackedBatch, get_task_feed_names
from ernie_mt.tasks.masking import mask_tokens
from ernie_mt.tokenization.boundaries import CONTINUES_SPAN, WORD_START
from ernie_mt.utils.errors import PluginError

# Each dropout site adds its number to the fed seed, which must stay a positive int32.
MAX_DROPOUT_SEED = 2**31 - 2**16


class MicroBatch(NamedTuple):
    """The feeds for some examples of the task with `spec`, and their statistics."""

    feeds: Feeds
    spec: TaskSpec
    examples: Sequence[Example]
    tokens: int  # Second views included, padding excluded.
    masked: int
    lengths: np.ndarray  # [texts], which sum to `tokens`.
    label_counts: dict[str, float]  # By `Head.term`, the denominator of its mean, if nonzero.
    token_labels: dict[str, np.ndarray]  # By token-level task, the labels that its loss reads.


def collate_batch(
    examples: Sequence[Example],
    task: Task,
    task_id: int,
    documents: Documents,
    feed_schema: FeedSchema,
    rng: np.random.Generator,
    auxiliary_ids: Collection[int] = (),
    mask_rate: float | None = None,
) -> MicroBatch:
    """Return the micro-batch of `task`'s `examples`, which the `auxiliary_ids` tasks also label.

    `mask_rate` defaults to that of `feed_schema`, and must not exceed it.
    """
    spec, group, count = task.spec, feed_schema.task_group, len(examples)
    texts = examples
    if examples[0].encode_separately:
        texts = [Example([span]) for example in examples for span in example.segments]
    tokens, segment_ids = concatenate_examples(texts, documents.corpus)
    input_ids, text_indices = tokens.ids, tokens.example
    feeds: Feeds = {"dropout_seed": rng.integers(1, MAX_DROPOUT_SEED, 1)}

    masked, mask_weights = np.zeros(0, np.int64), np.zeros(0)
    if spec.lm_weight:
        mask_rate = min(mask_rate or feed_schema.mask_rate, spec.max_mask_rate)
        input_ids, masked, mask_weights = _mask_batch(tokens, task, documents, mask_rate, rng)
    # Plain masked LM may run under the id of a task that has a head.
    active_ids = {*auxiliary_ids, task_id} if task.head else auxiliary_ids
    token_tasks = {i: group.token_tasks[i] for i in active_ids if i in group.token_tasks}
    labels = {i: _compute_labels(token_tasks[i], tokens, input_ids, documents) for i in token_tasks}

    if spec.contrastive:
        tokenizer = documents.corpus.tokenizer
        view, kept = augment_views(tokens.ids, tokens.starts_word, text_indices, tokenizer, rng)
        input_ids = np.concatenate([input_ids, view[kept]])
        segment_ids = np.concatenate([segment_ids, segment_ids[kept]])
        text_indices = np.concatenate([text_indices, text_indices[kept] + count])
    task_ids, lengths = np.full(len(input_ids), task_id), np.bincount(text_indices)
    feeds |= {"src_ids": input_ids, "sent_ids": segment_ids, "task_ids": task_ids}
    if examples[0].label is not None or spec.contrastive:
        feeds["cls_pos"] = np.cumsum(lengths) - lengths
    if examples[0].label is not None:
        feeds |= {"gather_idx": np.arange(count), "label_weight": np.ones(count) / count}

    token_rows = masked[:0]
    if group.token_tasks:
        sample_rate = get_token_sample_rate(token_tasks.values())
        feeds["token_pos"] = sampled = _sample_positions(labels.values(), masked, sample_rate, rng)
        # Shifted, so that the zeros of padding become -1.
        token_rows = feed_schema.join_rows({"mask_pos": masked + 1, "token_pos": sampled + 1}) - 1

    batch = PackedBatch(
        task, active_ids, examples, tokens, masked, mask_weights, token_rows, labels
    )
    head_feeds, label_counts = _collate_heads(batch, task_id, feed_schema)
    feeds = feed_schema.complete_feeds(feeds | head_feeds, lengths)
    token_labels = {
        group.names[i]: feeds[head.label_feed][head.select_output_rows(examples, feeds)]
        for i, head in group.task_heads.items()
        if i in group.token_tasks
    }
    return MicroBatch(
        feeds, spec, examples, len(input_ids), len(masked), lengths, label_counts, token_labels
    )


def _collate_heads(
    batch: PackedBatch, task_id: int, feed_schema: FeedSchema
) -> tuple[Feeds, dict[str, float]]:
    """Return the feeds of all heads with the task weights, and the nonzero label counts."""
    group, label_counts = feed_schema.task_group, {}
    _, weight_feed = get_task_feed_names(task_id)
    feeds: Feeds = {weight_feed: np.ones(1)}
    for head in (*group.shared_heads, *group.task_heads.values()):
        head_feeds, label_counts[head.term] = head.collate_feeds(batch)
        feeds |= head_feeds
    for head in group.task_heads.values():
        feeds[head.weight_feed] = np.array([label_counts[head.term] > 0])
    return feeds, {term: count for term, count in label_counts.items() if count}


def _mask_batch(
    tokens: PackedTokens, task: Task, documents: Documents, rate: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the [tokens] corrupted ids, and the [masked] positions and relative loss weights."""
    units = np.asarray(task.mask_units(tokens, documents, rng), np.int64)
    if units.shape != tokens.ids.shape:
        raise PluginError(f"mask_units of {task.spec.task_name} must give each token a number")
    units = units * len(tokens.ids) + tokens.example
    input_ids, masked = mask_tokens(tokens.ids, units, rate, documents.corpus.tokenizer, rng)
    weights = np.asarray(task.mask_weights(tokens.ids[masked], documents), float)
    if weights.shape != masked.shape or not (np.isfinite(weights) & (weights >= 0)).all():
        raise PluginError(f"mask_weights of {task.spec.task_name} must give each id 0 or more")
    return input_ids, masked, weights


def _compute_labels(
    task: TokenTask, tokens: PackedTokens, masked_input_ids: np.ndarray, documents: Documents
) -> np.ndarray:
    """Return `task`'s validated [tokens] labels, with NO_LABEL at special tokens."""
    labels = np.asarray(task.labels(tokens, masked_input_ids, documents), np.int64)
    in_range = (labels >= NO_LABEL) & (labels < (task.num_labels or 0))
    if labels.shape != tokens.ids.shape or not in_range.all():
        raise PluginError(
            f"task {task.spec.task_name} must give each token NO_LABEL or a label below "
            f"num_labels, which is {task.num_labels}"
        )
    is_text = tokens.source >= 0
    is_eligible = (
        is_text if task.every_token else documents.corpus.tokenizer.is_ordinary[tokens.ids]
    )
    return np.where(is_eligible, labels, NO_LABEL)


def _sample_positions(
    labels: Collection[np.ndarray], masked: np.ndarray, rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Return at most `rate` of all positions, from those that have a label and are not `masked`."""
    if not labels:
        return masked[:0]
    is_candidate = np.any([task_labels != NO_LABEL for task_labels in labels], axis=0)
    is_candidate[masked] = False
    return np.sort(rng.permutation(np.flatnonzero(is_candidate))[: ceil(rate * len(is_candidate))])


def concatenate_examples(
    examples: Sequence[Example], corpus: Corpus
) -> tuple[PackedTokens, np.ndarray]:
    """Return the tokens of `examples` with [CLS] and [SEP], and their [tokens] segment ids."""
    starts, stops, segment, segment_id, example = np.array(
        [
            (*span, segment, ids[segment] if ids else segment, index)
            for index, (spans, _, ids, *_) in enumerate(examples)
            for segment, span in enumerate(spans)
        ]
    ).T
    has_cls = segment == 0
    has_prefix = has_cls | (examples[0].separator_count > 1)  # [CLS], or the repeated [SEP].
    sizes = has_prefix + (stops - starts) + 1
    sep_rows = np.cumsum(sizes) - 1
    first_rows = sep_rows - (stops - starts)
    special_rows = np.concatenate([first_rows[has_prefix] - 1, sep_rows])

    # The rows of [CLS] and [SEP] read an adjacent token of the corpus, and are then overwritten.
    source = np.arange(sizes.sum()) + np.repeat(starts - first_rows, sizes)
    ids = corpus.tokens.take(source, mode="clip").astype(np.int64)
    ids[special_rows] = corpus.tokenizer.sep_id
    ids[first_rows[has_cls] - 1] = corpus.tokenizer.cls_id
    flags = corpus.flags.take(source, mode="clip")
    source[special_rows], flags[special_rows] = -1, WORD_START
    flags[first_rows] = flags[first_rows] & ~np.uint8(CONTINUES_SPAN) | WORD_START
    tokens = PackedTokens(ids, flags, np.repeat(segment, sizes), np.repeat(example, sizes), source)
    segment_ids, repeated_rows = np.repeat(segment_id, sizes), first_rows[has_prefix & ~has_cls] - 1
    segment_ids[repeated_rows] = segment_ids[repeated_rows - 1]
    return tokens, segment_ids
