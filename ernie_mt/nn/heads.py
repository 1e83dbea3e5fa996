"""The layers that heads apply to the final states, and the context that provides them."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

import paddle
from paddle import nn

from ernie_mt.backend.ops import Value
from ernie_mt.checkpoint.parameters import DECODER_WEIGHT, LM_BIAS, WORD_EMBEDDING
from ernie_mt.nn import losses
from ernie_mt.nn.attention import MASK_PENALTY
from ernie_mt.nn.layers import ACTIVATIONS, GraphBuilder, LayerNorm, Linear, convert_type

VOCABULARY_MULTIPLE = 64


class Transform(nn.Layer):
    """A dense layer, the activation and a norm: [rows, hidden] to [rows, width]."""

    def __init__(self, builder: GraphBuilder, name: str, width: int) -> None:
        super().__init__()
        self.dense = Linear(builder, f"{name}.dense", builder.config.hidden_size, width)
        self.activation = ACTIVATIONS[builder.config.hidden_act]
        self.norm = LayerNorm(builder, f"{name}.norm", width)

    def forward(self, x: Value) -> Value:
        return self.norm(self.activation(self.dense(x)))


class LMHead(nn.Layer):
    """Maps [rows, hidden] states to [rows, vocabulary] logits.

    On a GPU the vocabulary is padded to a size that suits the matrix kernels. The padding is
    constants in the graph, and is never predicted, trained or stored.
    """

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        config = builder.config
        self.builder = builder
        self.transform = Transform(builder, "lm_head", config.embedding_width)
        if config.weight_sharing:
            self.decoder_weight = builder.get_parameter(WORD_EMBEDDING)
        else:
            self.decoder_weight = builder.create_embedding(DECODER_WEIGHT, config.vocab_size)
        self.bias = builder.create_constant(LM_BIAS, [config.vocab_size], 0.0)

    def forward(self, x: Value) -> Value:
        weight, bias = self.decoder_weight, self.bias
        vocab_size, hidden = weight.shape
        padding = -vocab_size % VOCABULARY_MULTIPLE
        if padding and self.builder.compute_config.native_operators:
            weight = self.builder.cast_activations(weight)
            weight = paddle.concat([weight, paddle.zeros([padding, hidden], weight.dtype)])
            bias = paddle.concat([bias, paddle.full([padding], -MASK_PENALTY, "float32")])
        return self.builder.apply_affine(self.transform(x), weight, bias, transpose_weight=True)


class Pooler(nn.Layer):
    """Maps [rows, hidden] states to vectors: a dense layer and an activation, or a `Transform`."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        hidden, kind = builder.config.hidden_size, builder.config.pooler
        self.pool: Callable[[Value], Value]
        if kind == "norm":
            self.pool = Transform(builder, "pooler", hidden)
        else:
            dense = Linear(builder, "pooler.dense", hidden, hidden)
            self.pool = lambda x: ACTIVATIONS[kind](dense(x))

    def forward(self, x: Value) -> Value:
        return convert_type(self.pool(x), "float32")


class HeadContext:
    """What a `tasks.Head` builds its graph with, so that its module need not import Paddle.

    Attributes:
        paddle: The module.
        losses: The module `nn.losses`.
        feeds: By name. Empty in inference.
        states: By position feed, the [rows, hidden] final states there. Empty in inference.
    """

    paddle, losses = paddle, losses

    def __init__(
        self,
        builder: GraphBuilder,
        feeds: Mapping[str, Value] | None = None,
        states: Mapping[str, Value] | None = None,
    ) -> None:
        self.builder, self.config = builder, builder.config
        self.feeds, self.states = feeds or {}, states or {}
        self._cache: dict[Hashable, Any] = {}

    @cached_property
    def zero(self) -> Value:
        return paddle.zeros([], "float32")

    @cached_property
    def pooler(self) -> Pooler:
        """The one layer that all heads share."""
        return Pooler(self.builder)

    @cached_property
    def pooled_states(self) -> Value:
        """[rows, hidden] at `cls_pos`."""
        return self.pooler(self.states["cls_pos"])

    def apply_linear(self, name: str, inputs: Value, width: int) -> Value:
        """Create the output layer `name`, and return [rows, width] for [rows, size] `inputs`."""
        return Linear(self.builder, name, inputs.shape[-1], width, True)(inputs)

    def apply_lm_head(self, states: Value) -> Value:
        """Return [rows, padded vocabulary] logits, in half precision if the blocks use it."""
        return self.build_once(LMHead, lambda: LMHead(self.builder))(states)

    def build_once[Result](self, key: Hashable, build: Callable[[], Result]) -> Result:
        """Return the result of `build`, which runs once for all heads that pass the same `key`."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]
