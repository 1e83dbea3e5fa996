"""Heads that predict one label for each example from its pooled [CLS] state."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from math import isfinite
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
from ernie_mt.tasks.metrics import compute_sigmoid, compute_softmax

if TYPE_CHECKING:
    from ernie_mt.tasks.base import Example


class ExampleHead(TaskHead):
    """A linear layer with `num_labels` outputs. A subclass defines `compute_row_metrics`.

    Attributes:
        label_dtype: Of the label feed: "float32" or "int64".
    """

    prediction_level = "example"
    label_dtype = "float32"

    @property
    def label_shape(self) -> tuple[int, ...]:
        """The shape of one `Example.label`."""
        return ()

    @abstractmethod
    def compute_row_metrics(
        self, graph: GraphContext, outputs: Value, labels: Value
    ) -> dict[str, Value]:
        """Return each example's `loss`, and any other metric to average, as [rows] floats.

        Args:
            outputs: [rows, width]
            labels: [rows, *label_shape]. The metrics must be finite for the zeros of padding.
        """

    def build_outputs(self, graph: GraphContext, pooled: Value) -> Value:
        """Return [rows, width] outputs from [rows, hidden] pooled states."""
        return graph.apply_linear(self.layer_name, pooled, self.task.num_labels)

    def parse_label(self, label: Any) -> Any:
        array = np.asarray(label, float)
        is_valid = array.shape == self.label_shape and np.isfinite(array).all()
        if not is_valid or (self.label_dtype == "int64" and (array % 1).any()):
            raise ValueError(f"expected finite {self.label_dtype} of shape {self.label_shape}")
        return array.astype(self.label_dtype).tolist()

    def declare_feeds(self, sizes: FeedSizes) -> dict[str, FeedSpec]:
        shape = (sizes.examples, *self.label_shape)
        return {self.label_feed: FeedSpec(shape, self.label_dtype, ("cls_pos",))}

    def collate_feeds(self, batch: PackedBatch) -> tuple[Feeds, float]:
        count = len(batch.examples)
        if batch.examples[0].label is None:
            return {}, 0
        if self.task_id not in batch.active_ids:  # It reads the same rows, with zero weight.
            return {self.label_feed: np.zeros((count, *self.label_shape))}, 0
        return {self.label_feed: np.array([example.label for example in batch.examples])}, count

    def uses_pooler(self, config: ModelConfig) -> bool:
        return True

    def build_graph(self, graph: GraphContext) -> tuple[Value, dict[str, Value]]:
        feeds = graph.feeds
        outputs = self.build_outputs(graph, graph.pooled_states.gather(feeds["gather_idx"]))
        weights = feeds["label_weight"] * (feeds[self.weight_feed] > 0).cast("float32")
        row_metrics = self.compute_row_metrics(graph, outputs, feeds[self.label_feed])
        return outputs, graph.losses.sum_rows(row_metrics, weights)

    def build_inference_outputs(self, graph: GraphContext, states: Value) -> Value:
        return self.build_outputs(graph, graph.pooler(states))

    def decode_predictions(self, outputs: np.ndarray, item: Any) -> Any:
        return outputs[0].tolist()


class ClassificationHead(ExampleHead):
    """Cross-entropy over `num_labels` classes."""

    label_dtype, has_probabilities = "int64", True

    def compute_row_metrics(
        self, graph: GraphContext, outputs: Value, labels: Value
    ) -> dict[str, Value]:
        return graph.losses.compute_cross_entropy(outputs, labels)

    def parse_label(self, label: Any) -> int:
        if label not in range(self.task.num_labels or 0):
            raise ValueError(f"num_labels is {self.task.num_labels}")
        return int(label)

    def reduce_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(axis=1)

    def decode_predictions(self, outputs: np.ndarray, item: Any) -> str | int:
        return self.task.get_label_name(int(outputs.argmax()))

    def decode_probabilities(self, outputs: np.ndarray, item: Any) -> dict[str | int, float]:
        return self.name_probabilities(compute_softmax(outputs[0]))

    def count_classes(
        self, examples: Sequence["Example"], feeds: Feeds
    ) -> Counter[tuple[int, int]]:
        """The strata are the segment counts, which narrow sentence reordering's classes."""
        if not feeds[self.weight_feed].any():
            return Counter()
        return Counter((len(example.segments), example.label) for example in examples)

    def format_label(self, label: Any) -> str:
        return self.task.format_class(label)


class SigmoidHead(ExampleHead):
    """The mean binary cross-entropy of `num_labels` independent probabilities."""

    has_probabilities = True

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (self.task.num_labels or 1,)

    def compute_row_metrics(
        self, graph: GraphContext, outputs: Value, labels: Value
    ) -> dict[str, Value]:
        functional = graph.paddle.nn.functional
        losses = functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        return {"loss": losses.mean(axis=1)}

    def decode_probabilities(self, outputs: np.ndarray, item: Any) -> dict[str | int, float]:
        return self.name_probabilities(compute_sigmoid(outputs[0]))


class RegressionHead(ExampleHead):
    """Squared error of one score."""

    def compute_row_metrics(
        self, graph: GraphContext, outputs: Value, labels: Value
    ) -> dict[str, Value]:
        return {"loss": graph.paddle.square(outputs.reshape([-1]) - labels)}

    def parse_label(self, label: Any) -> float:
        if not isfinite(label):
            raise ValueError("expected a finite score")
        return float(label)

    def reduce_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0].astype(np.float64)

    def decode_predictions(self, outputs: np.ndarray, item: Any) -> float:
        return outputs.item()

    def format_label(self, label: Any) -> str:
        return f"{label:.6g}"
