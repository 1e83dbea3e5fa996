"""The Transformer encoder. Every supported architecture is a configuration of it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

from paddle import nn

from ernie_mt.backend.ops import Value, take_rows
from ernie_mt.batching.tiles import TilePlan
from ernie_mt.nn.attention import (
    Attention,
    AttentionContext,
    FlashAttention,
    RotaryEmbedding,
    TiledAttention,
)
from ernie_mt.nn.layers import FeedForward, GraphBuilder, LayerNorm, Linear, convert_type
from ernie_mt.nn.relative_positions import RelativePositionBias


class Embeddings(nn.Layer):
    """The word embedding, plus the position, segment and task embeddings that the config has."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self.builder = builder
        config = builder.config
        position_count = config.max_position_embeddings if config.positions == "learned" else 0
        self.weights_by_feed = {
            feed: builder.create_embedding(f"embeddings.{name}.weight", row_count)
            for feed, name, row_count in (
                ("src_ids", "word", config.vocab_size),
                ("pos_ids", "position", position_count),
                ("sent_ids", "segment", config.type_vocab_size),
                ("task_ids", "task", config.task_type_vocab_size),
            )
            if row_count
        }
        self.norm = LayerNorm(builder, "embeddings.norm", config.embedding_width)
        self.projection = None
        if size := config.embedding_size:
            self.projection = Linear(builder, "embedding_projection", size, config.hidden_size)

    def forward(self, feeds: Mapping[str, Value]) -> Value:
        """Return the [tokens, hidden] sum, after layer norm, dropout and any projection."""
        terms = [take_rows(weight, feeds[name]) for name, weight in self.weights_by_feed.items()]
        x = self.norm(self.builder.cast_activations(sum(terms[1:], start=terms[0])))
        x = self.builder.dropout.apply_to_states(x, self.builder.config.hidden_dropout_prob)
        return x if self.projection is None else self.projection(x)


class Residual(nn.Layer):
    """The post-norm, pre-norm or ReZero residual connection around the sublayer `name`."""

    def __init__(self, builder: GraphBuilder, name: str, is_input_normalized: bool = False) -> None:
        super().__init__()
        self.builder = builder
        block = builder.config.block
        has_pre_norm = block == "pre_norm" and not is_input_normalized
        self.pre_norm = LayerNorm(builder, f"{name}_norm") if has_pre_norm else None
        self.post_norm = LayerNorm(builder, f"{name}_norm") if block == "post_norm" else None
        self.gain = builder.create_constant(f"{name}_gain", [1], 0.0) if block == "rezero" else None

    def prepare_input(self, x: Value) -> Value:
        """Return the sublayer's input for [rows, hidden] `x`."""
        return x if self.pre_norm is None else self.pre_norm(x)

    def add_output(self, x: Value, output: Value, rows: Value | None) -> Value:
        """Return `x` plus the sublayer's `output`: [tokens, hidden], or only the tokens `rows`."""
        rate = self.builder.config.hidden_dropout_prob
        output = self.builder.dropout.apply_to_states(output, rate, rows)
        if self.gain is not None:
            output = output * self.builder.cast_activations(self.gain)
        x = x + output
        return x if self.post_norm is None else self.post_norm(x)


class Block(nn.Layer):
    """Encoder layer `index`. `attention` and `feed_forward` construct its sublayers."""

    def __init__(
        self,
        builder: GraphBuilder,
        index: int,
        attention: Callable[[GraphBuilder, str], nn.Layer] = Attention,
        feed_forward: Callable[[GraphBuilder, str], nn.Layer] = FeedForward,
    ) -> None:
        super().__init__()
        name = f"layers.{index}"
        self.attention = attention(builder, f"{name}.attention")
        self.attention_residual = Residual(
            builder, f"{name}.attention", is_input_normalized=index == 0
        )
        self.feed_forward = feed_forward(builder, f"{name}.feed_forward")
        self.feed_forward_residual = Residual(builder, f"{name}.feed_forward")

    def forward(self, x: Value, context: AttentionContext, rows: Value | None) -> Value:
        """Return the output for [tokens, hidden] `x`, or only for the tokens `rows` if given.

        Every token provides a key and a value in either case.
        """
        hidden_states = query_states = self.attention_residual.prepare_input(x)
        if rows is not None:
            x = take_rows(x, rows)
            if isinstance(context.kernel, TiledAttention):  # Flash attention selects its outputs.
                query_states = take_rows(hidden_states, rows)
        output = self.attention(query_states, hidden_states, context)
        x = self.attention_residual.add_output(x, output, rows)
        output = self.feed_forward(self.feed_forward_residual.prepare_input(x))
        return self.feed_forward_residual.add_output(x, output, rows)


class Encoder(nn.Layer):
    """The embeddings and blocks of `builder.config`. `block` constructs a block from its index."""

    def __init__(
        self, builder: GraphBuilder, block: Callable[[GraphBuilder, int], nn.Layer] = Block
    ) -> None:
        super().__init__()
        self.builder = builder
        self.config = config = builder.config
        self.embeddings = Embeddings(builder)
        has_bias = config.relative_position_buckets
        self.position_bias = RelativePositionBias(builder) if has_bias else None
        self.blocks = nn.LayerList(
            [block(builder, index) for index in range(config.num_hidden_layers)]
        )
        self.final_norm = LayerNorm(builder, "final_norm") if config.block == "pre_norm" else None

    def forward(
        self, feeds: Mapping[str, Value], plans: Sequence[TilePlan], rows: Value
    ) -> tuple[Value, list[Value]]:
        """Return the [rows, hidden] final states in float32, and each block's output.

        Args:
            feeds: The [tokens] ids, and the feeds of `plans`.
            plans: One for each block. A strided block computes only `rows`.
            rows: [rows] indices of the tokens whose final states are needed.
        """
        config = self.config

        @cache
        def get_kernel(plan: TilePlan) -> TiledAttention | FlashAttention:
            if plan.flash:
                assert not self.position_bias
                return FlashAttention(plan, feeds, rows if plan.strided else None)
            return TiledAttention(plan, feeds, config.num_attention_heads, rows, self.position_bias)

        @cache
        def get_rope(theta: float, is_strided: bool) -> RotaryEmbedding | None:
            if config.positions != "rotary":
                return None
            positions = feeds["pos_ids"].gather(rows) if is_strided else feeds["pos_ids"]
            return RotaryEmbedding(positions, theta, self.builder)

        x = self.embeddings(feeds)
        block_outputs = []
        for block, plan, window in zip(self.blocks, plans, config.windows, strict=True):
            theta = config.rope_theta if window is None else config.local_rope_theta
            ropes = get_rope(theta, plan.has_strided_queries), get_rope(theta, False)
            context = AttentionContext(get_kernel(plan), *ropes)
            forward = partial(block, context=context, rows=rows if plan.strided else None)
            x = self.builder.apply_block(forward, x)
            block_outputs.append(x)
        if not plans[-1].strided:
            x = take_rows(x, rows)
        x = x if self.final_norm is None else self.final_norm(x)
        return convert_type(x, "float32"), block_outputs
