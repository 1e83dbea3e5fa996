"""The interface of a head, and the total loss over a task group's heads."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from operator import add, mul
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks.packed import PackedTokens

if TYPE_CHECKING:
    from ernie_mt.tasks.base import Example, Task

type Feeds = dict[str, np.ndarray]
# Untyped here, because this tier does not import Paddle.
type Value = Any  # A tensor of the static graph.
type GraphContext = Any  # An `nn.heads.HeadContext`.


class FeedSpec(NamedTuple):
    """The declaration of a feed.

    Attributes:
        shape: -1 varies from one micro-batch to the next.
        rows: The position feeds, concatenated, that the first axis is aligned with. It is sliced
            with them. A variable-size feed without `rows` relates examples to each other, so a
            micro-batch in which it is nonzero is not sliced.
        is_position: Whether it lists token positions, whose final states the encoder computes.
        columns: The position feed that the second axis is aligned with, if any.
    """

    shape: tuple[int, ...]
    dtype: str
    rows: tuple[str, ...] = ()
    is_position: bool = False
    columns: str | None = None


class FeedSizes(NamedTuple):
    """The maximum counts in a micro-batch with `fixed_shapes`; otherwise each is -1."""

    tokens: int = -1
    masked: int = -1
    sampled: int = -1
    token_rows: int = -1  # masked + sampled
    examples: int = -1
    views: int = -1
    pooled_vector: int = 0  # `FeedSchema.pooled_vector_size`, with any shapes.


class PackedBatch(NamedTuple):
    """A micro-batch after packing and masking, from which each head collates its feeds.

    Attributes:
        task: The sampled task.
        active_ids: The ids of the tasks whose heads have labels in this micro-batch.
        tokens: Before masking, and without the contrastive loss's second views.
        masked_positions: [masked]
        mask_weights: [masked] relative weights in the LM loss.
        token_rows: [masked + sampled] the positions that token-level heads read; -1 is padding.
        token_labels: By active token-level task id, [tokens] classes or NO_LABEL.
    """

    task: "Task"
    active_ids: Collection[int]
    examples: Sequence["Example"]
    tokens: PackedTokens
    masked_positions: np.ndarray
    mask_weights: np.ndarray
    token_rows: np.ndarray
    token_labels: Mapping[int, np.ndarray]


class Head(ABC):
    """One term of the total loss, with its feeds and its part of the graph.

    Attributes:
        prefix: Of its metrics' names.
        weight_feed: The [1] feed that multiplies its loss, if any.
        loss_weight: The constant that multiplies its loss, if any.
    """

    prefix: str
    weight_feed: str | None = None
    loss_weight: float | None = None

    @property
    def term(self) -> str:
        """The metric name of its loss."""
        return f"{self.prefix}loss"

    @abstractmethod
    def declare_feeds(self, sizes: FeedSizes) -> dict[str, FeedSpec]:
        """Return its feeds by name. Heads that declare the same name share that feed."""

    @abstractmethod
    def collate_feeds(self, batch: PackedBatch) -> tuple[Feeds, float]:
        """Return its feeds and its label count. An omitted feed is zeros, as is padding."""

    @abstractmethod
    def build_graph(self, graph: GraphContext) -> tuple[Value | None, dict[str, Value]]:
        """Return its [rows, width] outputs, if any, and its scalar `loss` and other metrics.

        Each scalar is a sum under fed weights. The slices of a micro-batch then add up to the
        mean over its labels, and a micro-batch without labels gives exactly 0.
        """

    def uses_pooler(self, config: ModelConfig) -> bool:
        """Whether it reads the states through the model's pooler."""
        return False


class TaskHead(Head):
    """The head of one task, which also checks its labels, validates and predicts.

    Attributes:
        metric_names: The validation metrics that `compute_metrics` adds or that `keep_best` should
            prefer, best first. A task that has any is validated without masking.
        prediction_level: The states that `predict` passes to it: that of [CLS], of each word's
            first token, or of every token. For "span", those of [CLS] and the passage in each
            window of a `WindowedPassage`. None if it does not predict.
        has_probabilities: Whether it defines `decode_probabilities`.
        label_delimiter: Between the elements of a list, in a line of `predict`.
        layer_prefix: Of its parameters' names.
    """

    weight_feed: str
    metric_names: Sequence[str] = ()
    prediction_level: Literal["example", "word", "token", "span"] | None = None
    has_probabilities = False
    label_delimiter = " "
    layer_prefix = "heads."

    def __init__(self, task: "Task", task_id: int) -> None:
        self.task, self.task_id, name = task, task_id, task.spec.task_name
        self.prefix, self.layer_name = f"{name}/", self.layer_prefix + name
        self.label_feed, self.weight_feed = get_task_feed_names(task_id)
        self.loss_weight = task.spec.loss_weight

    @property
    def text_columns(self) -> Sequence[str]:
        """The default columns of `predict`'s input: the task's, or one for each segment.

        Empty for an imported head on [CLS], which takes both texts and pairs.
        """
        if self.task.columns and not self.task.spec.table and self.prediction_level == "example":
            return ()
        names = [f"text_{chr(ord('a') + index)}" for index in range(self.task.max_segments)]
        return self.task.columns or (names if len(names) > 1 else ["text"])

    @property
    def initial_bias(self) -> float:
        """The bias of its output layer, when that is added to a pretrained model."""
        return 0.0

    def parse_label(self, label: Any) -> Any:
        """Return an `Example.label` as JSON values, or raise ValueError with what is expected."""
        if label is not None:
            raise ValueError("expected None")

    def build_inference_outputs(self, graph: GraphContext, states: Value) -> Value:
        """Return [rows, width] outputs from [rows, hidden] final states at `prediction_level`."""
        raise NotImplementedError

    def select_output_rows(self, examples: Sequence["Example"], feeds: Feeds) -> np.ndarray:
        """Return the indices of a micro-batch's output rows that are not padding."""
        return np.arange(len(examples))

    def reduce_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return the [rows, ...] predictions that validation keeps of [rows, width] `outputs`."""
        return outputs

    def compute_metrics(
        self, examples: Sequence["Example"], predictions: np.ndarray, documents: Documents | None
    ) -> dict[str, float]:
        """Return the metrics that need all validation `examples` and their `predictions` at once.

        `documents` is None if the examples come from several corpora.
        """
        return {}

    def decode_predictions(self, outputs: np.ndarray, item: Any) -> Any:
        """Return `predict`'s label, as JSON values, from the [rows, width] outputs for `item`."""
        return outputs.tolist()

    def decode_probabilities(self, outputs: np.ndarray, item: Any) -> Any:
        """Like `decode_predictions`, for `predict`'s probabilities."""
        raise NotImplementedError

    def name_probabilities(self, probabilities: np.ndarray) -> dict[str | int, float]:
        """Return [num_labels] `probabilities` by label name."""
        return {self.task.get_label_name(i): p for i, p in enumerate(probabilities.tolist())}

    def split_words(self, text: str) -> list[str]:
        """Return the words of a text for `predict`, at the `prediction_level` "word"."""
        return text.split()

    def count_classes(
        self, examples: Sequence["Example"], feeds: Feeds
    ) -> Counter[tuple[int, int]]:
        """Count a micro-batch's labels by (stratum, class). Empty if labels are not classes.

        The majority baseline predicts one class for each stratum.
        """
        return Counter()

    def get_token_labels(self, feeds: Feeds) -> np.ndarray | None:
        """Return a micro-batch's [tokens] classes or NO_LABEL; None if it labels no tokens."""
        return None

    def format_label(self, label: Any) -> str:
        """Return a label of the feeds as `inspect` prints it."""
        return str(np.asarray(label).tolist())


def get_task_feed_names(task_id: int) -> tuple[str, str]:
    """Return the names of the label feed and the weight feed, which every task has."""
    return f"task_label_{task_id}", f"task_weight_{task_id}"


def compute_total_loss[Scalar](
    heads: Iterable[Head],
    losses: Mapping[str, Scalar],
    weights: Mapping[str, Scalar],
    factors: Mapping[str, Scalar] | None = None,
) -> tuple[Scalar, dict[str, Scalar]]:
    """Return the total loss and its weighted terms, for numbers or for values of the graph.

    Args:
        losses: By `Head.term`.
        weights: By `Head.weight_feed`.
        factors: By `Head.term`, the label weighting's factors.
    """
    terms: dict[str, Any] = {}
    for head in heads:
        operands = (
            weights[head.weight_feed] if head.weight_feed else None,
            head.loss_weight,
            factors[head.term] if factors else None,
            losses[head.term],
        )
        terms[head.term] = reduce(mul, (value for value in operands if value is not None))
    return reduce(add, terms.values()), terms
