"""The head that points at the first and the last token of an answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.tasks.heads.base import (
    Feeds,
    FeedSizes,
    FeedSpec,
    GraphContext,
    PackedBatch,
    TaskHead,
    Value,
)
from ernie_mt.tasks.heads.token import TokenHead

if TYPE_CHECKING:
    from ernie_mt.tasks.base import Example

NO_SPAN = (-1, -1)
_MASK_PENALTY = 1e4


class SpanHead(TaskHead):
    """The mean cross-entropy of the start and the end, each over all tokens of the example.

    A label is the first and last index within the second segment, or NO_SPAN, which selects [CLS].
    """

    prediction_level, layer_prefix = "span", TokenHead.layer_prefix

    def parse_label(self, label: Any) -> list[int]:
        first, last = map(int, label)
        return [first, last]

    def declare_feeds(self, sizes: FeedSizes) -> dict[str, FeedSpec]:
        return {
            "span_pos": FeedSpec((sizes.tokens,), "int64", is_position=True),
            # The example that each row belongs to, from 1, as padding is 0.
            "span_row_examples": FeedSpec((sizes.tokens,), "int64", ("span_pos",)),
            "span_examples": FeedSpec((sizes.examples,), "int64", ("cls_pos",)),
            self.label_feed: FeedSpec((sizes.examples, 2), "int64", ("cls_pos",)),
        }

    def collate_feeds(self, batch: PackedBatch) -> tuple[Feeds, float]:
        count = len(batch.examples)
        if batch.examples[0].label is None:
            return {}, 0
        feeds = {"span_examples": np.arange(count) + 1, self.label_feed: np.zeros((count, 2))}
        if self.task_id not in batch.active_ids:
            return feeds, 0
        labels = np.array([example.label for example in batch.examples])
        question_lengths = np.diff([example.segments[0] for example in batch.examples])
        passage_starts = 1 + question_lengths + batch.examples[0].separator_count
        return feeds | {
            "span_pos": np.arange(len(batch.tokens.ids)),
            "span_row_examples": batch.tokens.example + 1,
            self.label_feed: np.where(labels < 0, 0, labels + passage_starts),
        }, count

    def uses_pooler(self, config: ModelConfig) -> bool:
        """ModernBERT's head has that layer too."""
        return config.pooler == "norm"

    def build_graph(self, graph: GraphContext) -> tuple[Value, dict[str, Value]]:
        feeds = graph.feeds
        logits = self.build_inference_outputs(graph, graph.states["span_pos"])
        in_example = feeds["span_examples"].unsqueeze(1) == feeds["span_row_examples"].unsqueeze(0)
        mask = (in_example.cast("float32") - 1) * _MASK_PENALTY  # [examples, rows]
        first_rows = mask.argmax(axis=1)
        start_loss, end_loss = (
            graph.losses.compute_cross_entropy(
                logits[:, side].unsqueeze(0) + mask, first_rows + feeds[self.label_feed][:, side]
            )["loss"]
            for side in range(2)
        )
        weights = feeds["label_weight"] * (feeds[self.weight_feed] > 0).cast("float32")
        return logits, graph.losses.sum_rows({"loss": (start_loss + end_loss) / 2}, weights)

    def build_inference_outputs(self, graph: GraphContext, states: Value) -> Value:
        inputs = graph.pooler(states) if self.uses_pooler(graph.config) else states
        return graph.apply_linear(self.layer_name, inputs, 2)

    def select_output_rows(self, examples: Sequence["Example"], feeds: Feeds) -> np.ndarray:
        """Each example's [CLS] and second segment."""
        rows, stop = [], 0
        for example in examples:
            start, stop = stop, stop + example.length
            rows += [start, *range(stop - 1 - len(range(*example.segments[1])), stop - 1)]
        return np.array(rows)

    def format_label(self, label: Any) -> str:
        return f"tokens {label[0]} to {label[1]}" if label[0] else "no answer"
