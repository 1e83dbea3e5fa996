"""The head that classifies tokens."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.corpus.store.schema import NO_LABEL
from ernie_mt.tasks.heads.base import (
    Feeds,
    FeedSizes,
    FeedSpec,
    GraphContext,
    PackedBatch,
    TaskHead,
    Value,
)
from ernie_mt.tasks.metrics import compute_softmax

if TYPE_CHECKING:
    from ernie_mt.tasks.base import Example, TokenTask

TOKEN_ROWS = ("mask_pos", "token_pos")


class TokenHead(TaskHead):
    """Cross-entropy of a `TokenTask`'s labels, at the masked positions and the sampled ones."""

    task: "TokenTask"
    prediction_level, layer_prefix = "word", "token_heads."
    has_probabilities = True

    @property
    def row_weight_feed(self) -> str:
        return f"token_weight_{self.task_id}"

    def declare_feeds(self, sizes: FeedSizes) -> dict[str, FeedSpec]:
        return {
            "token_pos": FeedSpec((sizes.sampled,), "int64", is_position=True),
            self.label_feed: FeedSpec((sizes.token_rows,), "int64", TOKEN_ROWS),
            self.row_weight_feed: FeedSpec((sizes.token_rows,), "float32", TOKEN_ROWS),
        }

    def collate_feeds(self, batch: PackedBatch) -> tuple[Feeds, float]:
        rows, labels = batch.token_rows, np.full(len(batch.token_rows), NO_LABEL)
        if self.task_id in batch.active_ids:
            labels = np.where(rows < 0, NO_LABEL, batch.token_labels[self.task_id][rows])
        has_label = labels != NO_LABEL
        count = int(has_label.sum())
        weights = has_label / max(count, 1)
        return {self.label_feed: labels * has_label, self.row_weight_feed: weights}, count

    def uses_pooler(self, config: ModelConfig) -> bool:
        """ModernBERT's tagger has that layer too."""
        return self.task.every_token and config.pooler == "norm"

    def build_graph(self, graph: GraphContext) -> tuple[Value, dict[str, Value]]:
        states = graph.build_once(
            TOKEN_ROWS, lambda: graph.paddle.concat([graph.states[name] for name in TOKEN_ROWS])
        )
        logits = self.build_inference_outputs(graph, states)
        row_metrics = graph.losses.compute_cross_entropy(logits, graph.feeds[self.label_feed])
        return logits, graph.losses.sum_rows(row_metrics, graph.feeds[self.row_weight_feed])

    def build_inference_outputs(self, graph: GraphContext, states: Value) -> Value:
        inputs = graph.pooler(states) if self.uses_pooler(graph.config) else states
        return graph.apply_linear(self.layer_name, inputs, self.task.num_labels)

    def select_output_rows(self, examples: Sequence["Example"], feeds: Feeds) -> np.ndarray:
        return np.flatnonzero(feeds[self.row_weight_feed])

    def reduce_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(axis=1)

    def decode_predictions(self, outputs: np.ndarray, item: Any) -> list[str | int]:
        return list(map(self.task.get_label_name, outputs.argmax(axis=1).tolist()))

    def decode_probabilities(self, outputs: np.ndarray, item: Any) -> list[dict[str | int, float]]:
        return list(map(self.name_probabilities, compute_softmax(outputs)))

    def count_classes(
        self, examples: Sequence["Example"], feeds: Feeds
    ) -> Counter[tuple[int, int]]:
        labels = feeds[self.label_feed][self.select_output_rows(examples, feeds)]
        return Counter((0, label) for label in labels.tolist())

    def get_token_labels(self, feeds: Feeds) -> np.ndarray:
        rows = self.select_output_rows((), feeds)
        positions = np.concatenate([feeds[name] for name in TOKEN_ROWS])
        labels = np.full(len(feeds["src_ids"]), NO_LABEL)
        labels[positions[rows]] = feeds[self.label_feed][rows]
        return labels

    def format_label(self, label: Any) -> str:
        return self.task.format_class(label)
