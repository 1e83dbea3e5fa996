"""Self-attention over a packed sequence, in the tiles that `batching.tiles` plans.

`take_rows` on a [tokens × heads, head size] view pads, tiles and transposes in one copy.
"""

from collections.abc import Mapping
from typing import NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import nn

from ernie_mt.backend import ops
from ernie_mt.backend.ops import Value, take_rows
from ernie_mt.batching.tiles import TilePlan
from ernie_mt.nn.layers import FUSED_ROPE, GraphBuilder, Linear, convert_type
from ernie_mt.nn.relative_positions import RelativePositionBias

MASK_PENALTY = 1e9  # Subtracted from a logit, it makes the probability 0.


class TileGroup(NamedTuple):
    """Tiles that are padded to one shape. The indices address the view's rows."""

    query_indices: Value  # [heads, tiles, queries]
    key_indices: Value  # [heads, tiles, keys]
    mask_bias: Value  # [tiles, queries, keys]: 0, or -MASK_PENALTY for a masked key.
    position_bias: Value | None  # [heads, tiles, queries, keys]


class TiledAttention:
    """Batched matrix products over `plan`'s tiles. All layers with that plan share an instance.

    `rows` are the queries of a strided plan.
    """

    def __init__(
        self,
        plan: TilePlan,
        feeds: Mapping[str, Value],
        head_count: int,
        rows: Value,
        position_bias: RelativePositionBias | None,
    ) -> None:
        head_ids = paddle.arange(head_count, dtype="int64")
        self.plan, self.groups = plan, []
        slot_count = 0
        for index in range(plan.group_count):
            queries, keys, start, stop = (
                feeds[f"{plan.name}_{part}_{index}"] for part in ("queries", "keys", "from", "to")
            )
            key_count = paddle.shape(keys)[1]
            # Row i marks the first i keys, so a range of keys is the difference of two rows.
            prefix_lengths = paddle.arange(key_count + 1, dtype="int64")
            prefix_masks = F.sequence_mask(prefix_lengths, key_count, "float32")
            mask = take_rows(prefix_masks, stop) - take_rows(prefix_masks, start)
            mask_bias = paddle.scale(mask, MASK_PENALTY, -1.0, bias_after_scale=False)
            mask_bias.stop_gradient = True
            offsets = head_ids.reshape([head_count, 1, 1])
            indices = queries * head_count + offsets, keys * head_count + offsets
            bias = None
            if position_bias:
                query_rows = queries
                if plan.strided:
                    query_rows = rows.gather(queries.reshape([-1])).reshape(paddle.shape(queries))
                bias = position_bias.compute_bias(query_rows, keys)
            self.groups.append(TileGroup(*indices, mask_bias, bias))
            slot_count += paddle.numel(queries)
        # [queries, heads] indices into the groups' concatenated outputs.
        self.output_indices = feeds[f"{plan.name}_slots"].unsqueeze(1) + head_ids * slot_count

    def compute_attention(
        self, queries: Value, keys: Value, values: Value, builder: GraphBuilder
    ) -> Value:
        """Return [queries, hidden] for inputs of [rows, hidden], reshaped in any way."""
        config = builder.config
        head_count, head_size = config.num_attention_heads, config.head_size
        queries, keys, values = (_reshape(x, [-1, head_size]) for x in (queries, keys, values))
        queries = queries * head_size**-0.5
        weights = []  # Each is [heads, tiles, queries, keys].
        for group in self.groups:
            tile_queries = take_rows(queries, group.query_indices)
            tile_keys = take_rows(keys, group.key_indices)
            scores = builder.matmul(tile_queries, tile_keys, transpose_y=True)
            scores = convert_type(scores, "float32")
            if group.position_bias is not None:
                scores = scores + group.position_bias
            weights.append(F.softmax(scores + group.mask_bias))
        rate = config.attention_probs_dropout_prob
        weights = builder.dropout.apply_to_attention(weights, rate, self.plan, head_count)
        outputs = []
        for tile_weights, group in zip(weights, self.groups, strict=True):
            output = builder.matmul(tile_weights, take_rows(values, group.key_indices))
            outputs.append(output.reshape([head_count, -1, head_size]))
        concatenated = paddle.concat(outputs, axis=1) if len(outputs) > 1 else outputs[0]
        output = take_rows(concatenated.reshape([-1, head_size]), self.output_indices)
        return output.reshape([-1, config.hidden_size])


class FlashAttention:
    """The same attention in one GPU kernel. All tokens are queries; `rows` selects the outputs."""

    def __init__(self, plan: TilePlan, feeds: Mapping[str, Value], rows: Value | None) -> None:
        # For each key, the stop and then the start of the queries that attend to it.
        self.query_ranges = feeds[f"{plan.name}_seen_by"].cast("int32").reshape([1, 1, -1, 2])
        self.rows = rows

    def compute_attention(
        self, queries: Value, keys: Value, values: Value, builder: GraphBuilder
    ) -> Value:
        """Return [rows, hidden] for inputs of [tokens, hidden], reshaped in any way."""
        queries, keys, values = (_split_heads(x, builder) for x in (queries, keys, values))
        dropout = builder.dropout.create_flash_site(builder.config.attention_probs_dropout_prob)
        output = ops.apply_flashmask_attention(queries, keys, values, self.query_ranges, *dropout)
        output = output.reshape([-1, builder.config.hidden_size])
        return output if self.rows is None else take_rows(output, self.rows)


class RotaryEmbedding:
    """RoPE with base `theta` at [rows] `positions`.

    As in ModernBERT, dimension i is paired with dimension i + head size / 2.
    """

    def __init__(self, positions: Value, theta: float, builder: GraphBuilder) -> None:
        self.builder = builder
        self.is_fused = FUSED_ROPE in builder.compute_config.optimizations
        head_count, head_size = builder.config.num_attention_heads, builder.config.head_size
        pair_count = head_size // 2
        inverse_frequencies = paddle.assign(
            [[theta ** (-index / pair_count) for index in range(pair_count)]]
        ).cast("float32")
        positions = positions.cast("float32").unsqueeze(1)
        # [rows, pairs]. If both read one tensor of angles, Paddle Inference's cosine overwrites it.
        cos = paddle.cos(positions * -inverse_frequencies)
        sin = paddle.sin(positions * inverse_frequencies)
        cos, sin = builder.cast_activations(cos), builder.cast_activations(sin)
        cos.stop_gradient = sin.stop_gradient = True
        if self.is_fused:
            self.cos, self.sin = (paddle.concat([x, x], axis=1) for x in (cos, sin))
            return
        self.cos = paddle.concat([cos, cos] * head_count, axis=1).reshape([-1, head_size])
        self.sin = paddle.concat([-sin, sin] * head_count, axis=1).reshape([-1, head_size])
        swap_halves = paddle.roll(paddle.eye(head_size, dtype="float32"), pair_count, axis=1)
        self.swap_halves = builder.cast_activations(swap_halves)
        for constant in (self.cos, self.sin, self.swap_halves):
            constant.stop_gradient = True

    def apply_rope(self, x: Value) -> Value:
        """Return [rows, hidden] `x` rotated by its rows' positions, with the heads split."""
        if self.is_fused:
            return ops.apply_fused_rope(_split_heads(x, self.builder), self.sin, self.cos)
        x = x.reshape([-1, self.builder.config.head_size])
        return x * self.cos + (x @ self.swap_halves) * self.sin


class AttentionContext(NamedTuple):
    """A layer's attention mask and positions. The RoPEs are None for learned positions."""

    kernel: TiledAttention | FlashAttention
    query_rope: RotaryEmbedding | None
    key_rope: RotaryEmbedding | None


class Attention(nn.Layer):
    """Multi-head self-attention, whose parameters' names start with `name`."""

    def __init__(self, builder: GraphBuilder, name: str) -> None:
        super().__init__()
        self.builder = builder
        hidden_size = builder.config.hidden_size
        self.query, self.key, self.value, self.output = (
            Linear(builder, f"{name}.{projection}", hidden_size, hidden_size)
            for projection in ("query", "key", "value", "output")
        )

    def forward(
        self, query_states: Value, hidden_states: Value, context: AttentionContext
    ) -> Value:
        """Return [queries, hidden].

        Args:
            query_states: [queries, hidden], some or all rows of `hidden_states`.
            hidden_states: [tokens, hidden], the source of the keys and values.
        """
        queries = self.query(query_states)
        keys, values = self.key(hidden_states), self.value(hidden_states)
        if context.query_rope and context.key_rope:
            queries = context.query_rope.apply_rope(queries)
            keys = context.key_rope.apply_rope(keys)
        return self.output(context.kernel.compute_attention(queries, keys, values, self.builder))


def _reshape(x: Value, shape: list[int]) -> Value:
    return x if x.shape == shape else x.reshape(shape)


def _split_heads(x: Value, builder: GraphBuilder) -> Value:
    """Return `x` as [1, rows, heads, head size], which the GPU's kernels take."""
    return _reshape(x, [1, -1, builder.config.num_attention_heads, builder.config.head_size])
