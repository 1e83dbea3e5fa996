"""The head that finds each query's passage, and each passage's query, among the other texts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.corpus.store.corpus import hash_content
from ernie_mt.tasks.heads.base import (
    Feeds,
    FeedSizes,
    FeedSpec,
    GraphContext,
    PackedBatch,
    TaskHead,
    Value,
)

if TYPE_CHECKING:
    from ernie_mt.tasks.base import Example

QUERY, PASSAGE, NEGATIVE = range(3)  # The roles of an example's texts, in order.


class PairHead(TaskHead):
    """Pools each text by the task's `pooling`. Its outputs are the texts' vectors.

    With negatives from one micro-batch, the graph computes the loss. With those of a whole step,
    `training.negative_pool` computes it first, and feeds its gradient by the vectors.
    """

    def declare_feeds(self, sizes: FeedSizes) -> dict[str, FeedSpec]:
        texts, rows = (sizes.views,), ("pair_pos",)
        feeds = {"pool_pos": FeedSpec((sizes.tokens,), "int64", is_position=True)}
        weights = FeedSpec((sizes.views, sizes.tokens), "float32")
        if not sizes.pooled_vector:
            mask = FeedSpec((sizes.views, sizes.views), "float32")
            return feeds | {"pool_weight": weights, "pair_candidates": mask, "pair_partners": mask}
        return feeds | {
            "pool_weight": weights._replace(rows=rows, columns="pool_pos"),
            "pair_pos": FeedSpec(texts, "int64", is_position=True),
            "pair_hashes": FeedSpec(texts, "int64", rows),
            "pair_loss": FeedSpec(texts, "float32", rows),
            "pair_gradient": FeedSpec((sizes.views, sizes.pooled_vector), "float32", rows),
        }

    def collate_feeds(self, batch: PackedBatch) -> tuple[Feeds, float]:
        if self.task_id not in batch.active_ids:
            return {}, 0
        lengths = np.bincount(batch.tokens.example)
        starts = np.cumsum(lengths) - lengths
        hashes = np.array([hash_tokens(ids) for ids in np.split(batch.tokens.ids, starts[1:])])
        candidates, positives = build_pair_masks(hashes, list_roles(batch.examples), slice(None))
        return self.collate_pooling(lengths) | {
            "pair_candidates": candidates,
            "pair_partners": positives,
            "pair_pos": starts,
            "pair_hashes": hashes,
            "pair_loss": np.zeros(len(starts)),
            "pair_gradient": np.zeros((len(starts), 0)),
        }, len(batch.examples)

    def collate_pooling(self, lengths: np.ndarray) -> Feeds:
        """Return the feeds that pool consecutive texts of [texts] `lengths`."""
        is_mean = self.task.pooling == "mean"
        positions = np.arange(lengths.sum()) if is_mean else np.cumsum(lengths) - lengths
        counts = lengths if is_mean else np.ones_like(lengths)
        weights = np.repeat(np.diag(1 / counts).astype(np.float32), counts, axis=1)
        return {"pool_pos": positions, "pool_weight": weights}

    def uses_pooler(self, config: ModelConfig) -> bool:
        return self.task.pooling == "pooler"

    def build_graph(self, graph: GraphContext) -> tuple[Value, dict[str, Value]]:
        feeds = graph.feeds
        vectors = graph.build_once(
            PairHead, lambda: feeds["pool_weight"] @ graph.states["pool_pos"]
        )
        vectors = graph.pooler(vectors) if self.uses_pooler(graph.config) else vectors
        if "pair_gradient" in feeds:
            # Cosines ignore a vector's scale, so the products sum to 0.
            loss = (vectors * feeds["pair_gradient"]).sum() + feeds["pair_loss"].sum()
        else:
            masks = feeds["pair_candidates"], feeds["pair_partners"]
            loss = graph.losses.compute_contrastive_loss(vectors, *masks, self.task.temperature)
        return vectors, {"loss": loss}

    def select_output_rows(self, examples: Sequence["Example"], feeds: Feeds) -> np.ndarray:
        return np.arange(sum(len(example.segments) for example in examples))

    def reduce_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs / np.linalg.norm(outputs, axis=1, keepdims=True).clip(1e-12)


def hash_tokens(ids: Sequence[int] | np.ndarray) -> int:
    """Return a hash of the token `ids` that fits in int64."""
    return hash_content(np.asarray(ids, np.int64).tobytes()) >> 1


def list_roles(examples: Sequence["Example"]) -> np.ndarray:
    """Return [texts] roles for the texts of `examples`."""
    indices = [index for example in examples for index in range(len(example.segments))]
    return np.minimum(indices, NEGATIVE)


def build_pair_masks(
    hashes: np.ndarray, roles: np.ndarray, rows: slice
) -> tuple[np.ndarray, np.ndarray]:
    """Return the [rows, texts] masks of the candidates and the positive of the texts `rows`.

    A text is no candidate for its copy, or for one that it is paired with in any example. A hard
    negative is a candidate for every other query, and has no candidates itself.
    """
    indices, (unique, ids) = np.arange(len(roles)), np.unique(hashes, return_inverse=True)
    is_query, is_paired = roles == QUERY, roles != NEGATIVE
    positive_indices = np.where(is_query, indices + 1, indices - 1)
    is_related = ids[rows, None] == np.arange(len(unique))  # [rows, distinct texts]
    row_indices, copies = np.nonzero((ids[rows, None] == ids) & is_paired)
    is_related[row_indices, ids[positive_indices[copies]]] = True
    positives = (positive_indices[rows, None] == indices) & is_paired[rows, None]
    negatives = ~is_related[:, ids] & (is_query[rows, None] != is_query) & is_paired[rows, None]
    return positives | negatives, positives
