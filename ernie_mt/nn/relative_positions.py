"""MPNet's attention bias, which is learned for each head and each bucket of distances."""

import numpy as np
import paddle

from ernie_mt.backend.ops import Value, take_rows
from ernie_mt.checkpoint.parameters import RELATIVE_POSITION_BIAS
from ernie_mt.nn.layers import GraphBuilder

MAX_DISTANCE = 128  # Greater distances share its bucket.


def compute_buckets(bucket_count: int) -> np.ndarray:
    """Return the bucket of each key offset from -MAX_DISTANCE to MAX_DISTANCE.

    Each direction has half of the buckets. Half of those are exact, and the rest logarithmic.
    """
    offsets = np.arange(-MAX_DISTANCE, MAX_DISTANCE + 1)
    distances, side_count, exact_count = np.abs(offsets), bucket_count // 2, bucket_count // 4
    fractions = np.log2(distances.clip(1) / exact_count) / np.log2(MAX_DISTANCE / exact_count)
    logarithmic = exact_count + (fractions * (side_count - exact_count)).astype(np.int64)
    buckets = np.where(distances < exact_count, distances, logarithmic.clip(max=side_count - 1))
    return buckets + side_count * (offsets > 0)


class RelativePositionBias:
    """The table that all layers share."""

    def __init__(self, builder: GraphBuilder) -> None:
        config = builder.config
        shape = [config.relative_position_buckets, config.num_attention_heads]
        weight = builder.create_constant(RELATIVE_POSITION_BIAS, shape, 0.0)
        buckets = paddle.assign(compute_buckets(config.relative_position_buckets))
        self._by_offset = take_rows(weight, buckets)

    def compute_bias(self, query_rows: Value, key_rows: Value) -> Value:
        """Return [heads, tiles, queries, keys], for [tiles, queries] and [tiles, keys] rows."""
        offsets = key_rows.unsqueeze(1) - query_rows.unsqueeze(2)
        indices = paddle.clip(offsets + MAX_DISTANCE, 0, 2 * MAX_DISTANCE)
        return take_rows(self._by_offset, indices).transpose([3, 0, 1, 2])
