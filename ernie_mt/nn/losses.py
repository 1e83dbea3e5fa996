"""The loss functions that heads use."""

from collections.abc import Mapping

import paddle
import paddle.nn.functional as F

from ernie_mt.backend.ops import Value
from ernie_mt.nn.layers import convert_type
from ernie_mt.tasks.heads.contrastive import DEFAULT_TEMPERATURE
from ernie_mt.utils.errors import PluginError

_MASK_PENALTY = 1e4


def compute_cross_entropy(logits: Value, labels: Value) -> dict[str, Value]:
    """Return each row's `loss` and `acc`, from [rows, classes] `logits` and [rows] `labels`."""
    losses = F.cross_entropy(logits, labels.unsqueeze(1), reduction="none")
    return {
        "loss": convert_type(losses, "float32").reshape([-1]),
        "acc": paddle.equal(logits.argmax(axis=1), labels).cast("float32"),
    }


def sum_rows(row_metrics: Mapping[str, Value], weights: Value) -> dict[str, Value]:
    """Return the weighted sum of each [rows] metric. Only `loss` has a gradient.

    The [rows] `weights` sum to 1 over a micro-batch, or are all 0 if it has no labels.
    """
    sums = {}
    for name, values in row_metrics.items():
        # Any other shape would broadcast against the weights.
        if list(values.shape) not in (list(weights.shape), [-1]):
            raise PluginError(f"a head's {name} has the shape {values.shape}; expected [rows]")
        sums[name] = (values * weights).sum()
        if name != "loss":
            sums[name].stop_gradient = True
    return sums


def compute_contrastive_loss(
    vectors: Value,
    candidates: Value,
    positives: Value,
    temperature: float = DEFAULT_TEMPERATURE,
    rows: Value | None = None,
) -> Value:
    """Return the mean cross-entropy of each view's positive, with logits of cosine / temperature.

    Args:
        vectors: [views, hidden]
        candidates: [rows, views] 1 for each view's positive and negatives, else 0.
        positives: [rows, views] 1 for each view's positive. A row of zeros has no loss.
        rows: [rows] the views that the masks describe; by default, all.
    """
    normalized = vectors * paddle.rsqrt(paddle.square(vectors).sum(axis=1, keepdim=True) + 1e-12)
    anchors = normalized if rows is None else normalized.gather(rows)
    cosines = paddle.matmul(anchors, normalized, transpose_y=True)
    logits = cosines / temperature + (candidates - 1) * _MASK_PENALTY
    losses = compute_cross_entropy(logits, positives.argmax(axis=1))["loss"]
    has_loss = positives.sum(axis=1)
    return (losses * has_loss).sum() / paddle.clip(has_loss.sum(), min=1.0)
