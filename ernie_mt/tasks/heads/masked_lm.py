"""The masked-LM loss, which every task with an `lm_weight` trains."""

import numpy as np

from ernie_mt.tasks.heads.base import (
    Feeds,
    FeedSizes,
    FeedSpec,
    GraphContext,
    Head,
    PackedBatch,
    Value,
)


class MaskedLMHead(Head):
    """Predicts the masked tokens. Unless `is_enabled`, it has its feeds and a loss of 0."""

    prefix, weight_feed = "lm_", "lm_weight"

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled

    def declare_feeds(self, sizes: FeedSizes) -> dict[str, FeedSpec]:
        return {
            "mask_pos": FeedSpec((sizes.masked,), "int64", is_position=True),
            "mask_label": FeedSpec((sizes.masked,), "int64", ("mask_pos",)),
            "mask_weight": FeedSpec((sizes.masked,), "float32", ("mask_pos",)),
            "lm_weight": FeedSpec((1,), "float32"),
        }

    def collate_feeds(self, batch: PackedBatch) -> tuple[Feeds, float]:
        """A masked token counts as its `mask_weights`."""
        weight_sum = float(batch.mask_weights.sum())
        return {
            "mask_pos": batch.masked_positions,
            "mask_label": batch.tokens.ids[batch.masked_positions],
            "mask_weight": batch.mask_weights / (weight_sum or 1),
            "lm_weight": np.array([batch.task.spec.lm_weight]),
        }, weight_sum

    def build_graph(self, graph: GraphContext) -> tuple[None, dict[str, Value]]:
        if not self.is_enabled:
            return None, {"loss": graph.zero, "acc": graph.zero}
        logits = graph.apply_lm_head(graph.states["mask_pos"])
        row_metrics = graph.losses.compute_cross_entropy(logits, graph.feeds["mask_label"])
        return None, graph.losses.sum_rows(row_metrics, graph.feeds["mask_weight"])
