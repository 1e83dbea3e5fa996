"""The head that finds each view's positive among the other texts of its micro-batch."""

from collections.abc import Sequence

import numpy as np

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.tasks.heads.base import (
    Feeds,
    FeedSizes,
    FeedSpec,
    GraphContext,
    Head,
    PackedBatch,
    Value,
    get_task_feed_names,
)
from ernie_mt.tasks.metrics import assign_unique_ids
from ernie_mt.tasks.packed import PackedTokens

DEFAULT_TEMPERATURE, MIN_TEMPERATURE = 0.05, 0.001


class ContrastiveHead(Head):
    """Pairs the two views of each example, for the tasks with `task_ids`."""

    prefix = "contrastive_"

    def __init__(self, task_ids: Sequence[int]) -> None:
        self.task_ids = task_ids

    def declare_feeds(self, sizes: FeedSizes) -> dict[str, FeedSpec]:
        if not self.task_ids:
            return {}
        mask = FeedSpec((sizes.views, sizes.views), "float32")
        indices = FeedSpec((sizes.views,), "int64")
        return {"view_idx": indices, "batch_mask": mask, "loss_mask": mask}

    def collate_feeds(self, batch: PackedBatch) -> tuple[Feeds, float]:
        """All first views precede all second views. An example's two views are one label."""
        if not batch.task.spec.contrastive:
            return {}, 0
        text_ids = np.tile(_assign_text_ids(batch.tokens), 2)
        positives = np.roll(np.eye(len(text_ids), dtype=bool), len(text_ids) // 2, axis=1)
        return {
            "view_idx": np.arange(len(text_ids)),
            # Neither the view itself nor a copy of its text is a negative.
            "batch_mask": positives | (text_ids[:, None] != text_ids),
            "loss_mask": positives,
        }, len(batch.examples)

    def uses_pooler(self, config: ModelConfig) -> bool:
        return bool(self.task_ids)

    def build_graph(self, graph: GraphContext) -> tuple[None, dict[str, Value]]:
        feeds, total = graph.feeds, graph.zero
        if self.task_ids:
            views = graph.pooled_states.gather(feeds["view_idx"])
            loss = graph.losses.compute_contrastive_loss(
                views, feeds["batch_mask"], feeds["loss_mask"]
            )
            for _, weight_feed in map(get_task_feed_names, self.task_ids):
                total = total + feeds[weight_feed].sum() * loss
        return None, {"loss": total}


def _assign_text_ids(tokens: PackedTokens) -> np.ndarray:
    """Return [texts] ids, which equal texts share."""
    return assign_unique_ids(np.split(tokens.ids, np.flatnonzero(np.diff(tokens.example)) + 1))
