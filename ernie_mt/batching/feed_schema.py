"""The names, shapes and types of a graph's feeds, shared by the graph and the collator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from ernie_mt.batching.schedule import get_min_batch_size
from ernie_mt.batching.tiles import Feeds, TilePlan, get_queries_per_tile
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import Task, TaskGroup, TokenTask
from ernie_mt.tasks.heads.base import FeedSizes, FeedSpec, get_task_feed_names
from ernie_mt.utils.errors import ConfigError, ModelError

# Token-level heads read at most this fraction of the tokens beside the masked ones, so that the
# last layer stays strided.
TOKEN_SAMPLE_RATE = 0.15
TOKEN_FEEDS = ("src_ids", "pos_ids", "sent_ids", "task_ids")
MIN_EXAMPLE_TOKENS = 3  # [CLS], a token, [SEP]
# Bounds the contrastive loss's square matrices. It only limits texts that are shorter.
MIN_VIEW_TOKENS = 8
# The order of the last layer's rows, which does not depend on the order of the tasks.
_POSITION_FEED_ORDER = ("mask_pos", "token_pos", "cls_pos", "pool_pos")


def get_token_sample_rate(tasks: Iterable[TokenTask]) -> float:
    """Return the maximum fraction of a micro-batch's tokens in `token_pos`, for these `tasks`."""
    return 1.0 if any(task.every_token for task in tasks) else TOKEN_SAMPLE_RATE


@dataclass(frozen=True)
class FeedSchema:
    """Declares the feeds of `task_group`, and pads values to their shapes.

    Attributes:
        windows: Each layer's attention window; None is global attention.
        batch_size: In tokens.
        flash: Whether the layers use flash attention.
        pooled_vector_size: The hidden size, if retrieval's negatives are pooled over micro-batches.
    """

    task_group: TaskGroup
    windows: Sequence[int | None]
    vocab_size: int
    max_seq_len: int
    batch_size: int
    mask_rate: float
    fixed_shapes: bool = False
    type_vocab_size: int = 0
    flash: bool = False
    separator_count: int = 1
    pooled_vector_size: int = 0

    @classmethod
    def from_config(
        cls,
        config: ModelConfig,
        task_group: TaskGroup,
        max_seq_len: int,
        batch_size: int,
        mask_rate: float,
        fixed_shapes: bool = False,
    ) -> Self:
        """Return the schema of a model with `config`. `batch_size` counts tokens."""
        config.check_length(max_seq_len, "max_seq_len")
        sizes = (config.vocab_size, max_seq_len, batch_size)
        options = config.model_dump(include={"type_vocab_size", "separator_count"})
        return cls(task_group, config.windows, *sizes, mask_rate, fixed_shapes, **options)

    def __post_init__(self) -> None:
        if self.batch_size < self.max_seq_len:
            raise ConfigError(
                f"batch_size counts tokens, and {self.batch_size} cannot hold one example of "
                f"max_seq_len {self.max_seq_len}; raise it"
            )
        if self.batch_size < (min_size := get_min_batch_size(self.task_group, self.max_seq_len)):
            raise ConfigError(
                "the contrastive loss needs two views of at least two examples, or an example's "
                f"negatives, in a micro-batch; raise batch_size from {self.batch_size} to "
                f"{min_size} or more"
            )

    def check_corpus(self, corpus: Corpus) -> None:
        """Raise ModelError if `corpus` has token or segment ids that the embeddings lack."""
        for name, required, size in (
            ("vocab_size", corpus.tokenizer.vocab_size, self.vocab_size),
            ("type_vocab_size", corpus.max_segments, self.type_vocab_size),
        ):
            if 0 < size < required:
                raise ModelError(
                    f"{corpus.name} needs {name} {required}, but the model's is {size}"
                )

    def get_capacity(self, task: Task) -> tuple[int, int]:
        """Return the maximum tokens and examples in `task`'s micro-batch, without second views."""
        is_contrastive = task.spec.contrastive or task.pooling
        min_tokens = task.max_texts * MIN_VIEW_TOKENS if is_contrastive else MIN_EXAMPLE_TOKENS
        return self.batch_size // (2 if task.spec.contrastive else 1), self.batch_size // min_tokens

    @cached_property
    def tile_plans(self) -> list[TilePlan]:
        """Each layer's attention plan. Layers with the same window share one."""
        plans, max_distance = [], self.max_seq_len - 1
        for layer, window in enumerate(self.windows, 1):
            if window is not None and window >= max_distance:
                window = None
            name = "global" if window is None else f"window{window}"
            if self.fixed_shapes:
                # A window as wide as the longest example covers an example at any offset.
                window = max_distance if window is None else window
                tile_count = ceil(self.batch_size / get_queries_per_tile(window))
                plans.append(TilePlan(name, window, False, tile_count))
            elif layer == len(self.windows):
                plans.append(
                    TilePlan(name if self.flash else "last", window, True, None, self.flash)
                )
            else:
                plans.append(TilePlan(name, window, False, flash=self.flash))
        return plans

    @cached_property
    def sizes(self) -> FeedSizes:
        if not self.fixed_shapes:
            return FeedSizes(pooled_vector=self.pooled_vector_size)
        tokens, masked = self.batch_size, ceil(self.mask_rate * self.batch_size)
        sampled = ceil(get_token_sample_rate(self.task_group.token_tasks.values()) * tokens)
        counts = tokens // MIN_EXAMPLE_TOKENS, tokens // MIN_VIEW_TOKENS, self.pooled_vector_size
        return FeedSizes(tokens, masked, sampled, masked + sampled, *counts)

    @cached_property
    def head_feeds(self) -> dict[str, FeedSpec]:
        """The feeds that the heads declare."""
        declarations = (head.declare_feeds(self.sizes) for head in self.task_group.heads)
        return {name: spec for feeds in declarations for name, spec in feeds.items()}

    @cached_property
    def feeds(self) -> dict[str, FeedSpec]:
        """All feeds: those of every task group, of the heads, and of the attention plans."""
        tokens, examples = self.sizes.tokens, (self.sizes.examples,)
        feeds = dict.fromkeys(TOKEN_FEEDS, FeedSpec((tokens,), "int64")) | {
            "cls_pos": FeedSpec(examples, "int64", is_position=True),
            "gather_idx": FeedSpec(examples, "int64"),
            "label_weight": FeedSpec(examples, "float32", ("cls_pos",)),
        }
        for label_feed, weight_feed in map(get_task_feed_names, range(len(self.task_group))):
            feeds[label_feed] = FeedSpec(examples, "int64")  # A head may declare it otherwise.
            feeds[weight_feed] = FeedSpec((1,), "float32")
        feeds |= self.head_feeds
        for plan in self.tile_plans:
            feeds |= {
                name: FeedSpec(shape, "int64")
                for name, shape in plan.get_feed_shapes(tokens).items()
            }
        return feeds | {"dropout_seed": FeedSpec((1,), "int32")}

    @cached_property
    def position_feeds(self) -> list[str]:
        """The feeds of the positions that heads read, in the order of the last layer's rows."""
        names = [name for name, spec in self.feeds.items() if spec.is_position]
        return [name for name in dict.fromkeys([*_POSITION_FEED_ORDER, *names]) if name in names]

    def complete_feeds(self, feeds: Feeds, lengths: np.ndarray) -> Feeds:
        """Return `feeds` padded, with the positions and attention plans for [texts] `lengths`.

        Padding and omitted feeds are zeros. The loss weights are feeds too, so padded rows add
        nothing to any loss. No feed is empty, which some operators reject.
        """
        stops = np.repeat(np.cumsum(lengths), lengths)
        starts = stops - np.repeat(lengths, lengths)
        all_rows = np.arange(len(stops))
        feeds = feeds | {"pos_ids": all_rows - starts}
        head_rows = np.concatenate([self._pad_feed(feeds, name) for name in self.position_feeds])
        for plan in set(self.tile_plans):
            rows = head_rows if plan.has_strided_queries else all_rows
            feeds |= plan.build_feeds(rows, starts[rows], stops[rows])
        return {name: self._pad_feed(feeds, name) for name in self.feeds}

    def join_rows(self, parts: Feeds) -> np.ndarray:
        """Concatenate `parts`, each padded to the length of the position feed that is its key."""
        return np.concatenate(
            [
                _pad_array(part, (*self.feeds[name].shape, *part.shape[1:]), part.dtype)
                for name, part in parts.items()
            ]
        )

    def _pad_feed(self, feeds: Feeds, name: str) -> np.ndarray:
        shape, dtype, *_ = self.feeds[name]
        return _pad_array(feeds.get(name, np.zeros([0] * len(shape))), shape, dtype)


def _pad_array(values: np.ndarray, declared: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Pad with zeros to the `declared` shape, in which -1 is any size but 0."""
    array = np.asarray(values, dtype)
    shape = tuple(
        max(size, 1) if fixed < 0 else fixed
        for size, fixed in zip(array.shape, declared, strict=True)
    )
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
