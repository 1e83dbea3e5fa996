"""`GraphBuilder` and the basic layers. A layer's `name` prefixes its parameters' stored names.

On a CPU, Paddle's gradient of a broadcast is a slow reduction, so broadcasts are written as matrix
products with a vector of ones, whose gradients are products too. A GPU uses the native operators.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import paddle
import paddle.nn.functional as F
from paddle import nn

from ernie_mt.backend import ops
from ernie_mt.backend.ops import Value
from ernie_mt.config.freezing import is_frozen
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.nn.dropout import Dropout

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate=True),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": F.tanh,
}
FUSED_ROPE, FUSED_LINEAR = "fused_rope", "fused_linear"


class ComputeConfig(NamedTuple):
    """Which operators the layers are built from. It does not select the device."""

    native_operators: bool = False  # Paddle's own, as on a GPU, rather than those tuned for a CPU.
    precision: str = "float32"  # Of the large matrix products.
    recompute: bool = False  # Recompute each block's activations in the backward pass.
    optimizations: frozenset[str] = frozenset()  # Such as FUSED_ROPE; they need a GPU.

    @property
    def activation_dtype(self) -> str:
        """The type of the states in and between blocks. A CPU has few half-precision kernels."""
        return self.precision if self.native_operators else "float32"


def convert_type(x: Value, dtype: str) -> Value:
    """Return `x` as `dtype`. Unlike `cast`, it adds no operator if `x` has that type."""
    return x if x.dtype == getattr(paddle, dtype) else x.cast(dtype)


class RecomputeBlock(NamedTuple):
    """A block whose activations are freed after the forward pass."""

    forward: Callable[[Value], Value]
    input: Value
    dropout_site_offset: int  # The number of dropout sites before the block.
    output: Value  # Detached: gradients reach it, but do not flow into the block.


@dataclass
class GraphBuilder:
    """Creates the parameters of one program, and holds the state that its layers share.

    Attributes:
        seed: For the initial weights.
        parameters: Those of all scopes, by their full names.
        prefix: Of the names of the parameters that this builder creates.
        trainable: False if those parameters are frozen.
        frozen_parts: The values of `--freeze`.
    """

    config: ModelConfig
    seed: int = 0
    dropout: Dropout = field(default_factory=Dropout)
    compute_config: ComputeConfig = field(default_factory=ComputeConfig)
    parameters: dict[str, Value] = field(default_factory=dict)
    recompute_blocks: list[RecomputeBlock] = field(default_factory=list)
    requested_gradients: list[Value] = field(default_factory=list)
    prefix: str = ""
    trainable: bool = True
    frozen_parts: Sequence[str] = ()

    @property
    def trainable_parameters(self) -> dict[str, Value]:
        """`parameters` without the frozen ones."""
        return {name: value for name, value in self.parameters.items() if not value.stop_gradient}

    def create_scope(self, name: str, config: ModelConfig, trainable: bool = True) -> Self:
        """Return a builder for another model in the same program, such as a teacher.

        Args:
            name: The scope's parameters are added to `parameters` as `<name>.<parameter name>`.
            config: Of the scope's layers.
            trainable: False freezes the scope and those nested in it, and disables their dropout.
        """
        trainable = trainable and self.trainable
        dropout = self.dropout if trainable else Dropout()
        prefix = f"{self.prefix}{name}."
        return replace(self, config=config, dropout=dropout, prefix=prefix, trainable=trainable)

    def get_parameter(self, name: str) -> Value:
        """Return this scope's parameter `name`, to tie weights."""
        return self.parameters[self.prefix + name]

    def create_constant(self, name: str, shape: list[int], value: float) -> Value:
        """Create a parameter whose elements are initialized to `value`."""
        return self._create_parameter(name, shape, nn.initializer.Constant(value))

    def create_matrix(self, name: str, shape: list[int], fan_in_std: float) -> Value:
        """Create a parameter with normal initial values.

        Their standard deviation is `fan_in_std`, or the config's for the initializer `normal`.
        """
        config = self.config
        std = config.initializer_range if config.initializer == "normal" else fan_in_std
        # Seeded by name, so that other parameters do not affect it. Seed 0 would mean unseeded.
        seed = zlib.crc32(f"{self.seed}/{self.prefix}{name}".encode()) % (2**31 - 1) + 1
        return self._create_parameter(name, shape, ops.create_seeded_normal(std, seed))

    def create_embedding(self, name: str, row_count: int) -> Value:
        """Create a [row_count, embedding width] embedding."""
        width = self.config.embedding_width
        return self.create_matrix(name, [row_count, width], 0.5 * width**-0.5)

    def request_gradient(self, constant: Value) -> Value:
        """Return `constant`, whose gradient the backward pass then computes and discards."""
        constant.stop_gradient = False
        self.requested_gradients.append(constant)
        return constant

    def cast_activations(self, x: Value) -> Value:
        """Return `x` in the type of the blocks' states."""
        return convert_type(x, self.compute_config.activation_dtype)

    def matmul(self, x: Value, y: Value, transpose_y: bool = False) -> Value:
        """Return the product, computed in the configured precision, as activations."""
        x, y = (convert_type(operand, self.compute_config.precision) for operand in (x, y))
        return self.cast_activations(paddle.matmul(x, y, transpose_y=transpose_y))

    def apply_affine(
        self, x: Value, weight: Value, bias: Value | None, transpose_weight: bool = False
    ) -> Value:
        """Return `matmul` of [rows, n] `x` and `weight`, with `bias` added to each row."""
        if bias is not None and FUSED_LINEAR in self.compute_config.optimizations:
            x, weight, bias = map(self.cast_activations, (x, weight, bias))
            return ops.apply_fused_linear(x, weight, bias, transpose_weight)
        y = self.matmul(x, weight, transpose_weight)
        return y if bias is None else self.add_to_rows(y, self.cast_activations(bias))

    def add_to_rows(self, x: Value, vector: Value) -> Value:
        """Return [rows, n] `x` with [n] `vector` added to each row."""
        if self.compute_config.native_operators:
            return x + vector
        return x + paddle.ones_like(x[:, :1]) @ vector.reshape([1, -1])

    def apply_block(self, forward: Callable[[Value], Value], x: Value) -> Value:
        """Return `forward(x)`. With recompute, detach it and add it to `recompute_blocks`."""
        dropout_site_offset = self.dropout.site_count
        output = forward(x)
        if output.stop_gradient or not (self.compute_config.recompute and self.trainable):
            return output
        output.stop_gradient = True
        detached = paddle.assign(output)
        detached.stop_gradient = False
        self.recompute_blocks.append(RecomputeBlock(forward, x, dropout_site_offset, detached))
        return detached

    def recompute_block(self, block: RecomputeBlock, dependency: Value) -> Value:
        """Return `block`'s output, recomputed after `dependency` with the same dropout masks."""
        self.dropout.site_count = block.dropout_site_offset
        zero = dependency[:0].sum()  # Reading it stops the executor from running the block early.
        zero.stop_gradient = True
        return block.forward(block.input + zero)

    def _create_parameter(
        self, name: str, shape: list[int], initializer: nn.initializer.Initializer
    ) -> Value:
        name = self.prefix + name
        trainable = self.trainable and not is_frozen(name, self.frozen_parts)
        attributes = paddle.ParamAttr(name, initializer, trainable=trainable)
        self.parameters[name] = paddle.create_parameter(shape, "float32", attr=attributes)
        return self.parameters[name]


class Linear(nn.Layer):
    """Maps [rows, in_features] to [rows, out_features].

    With `is_classifier`, it always has a bias and computes in float32, and its weight starts at
    zero unless the initializer is `normal`.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        name: str,
        in_features: int,
        out_features: int,
        is_classifier: bool = False,
    ) -> None:
        super().__init__()
        self.builder, self.is_classifier = builder, is_classifier
        std = 0.0 if is_classifier else in_features**-0.5
        self.weight = builder.create_matrix(f"{name}.weight", [in_features, out_features], std)
        has_bias = builder.config.bias or is_classifier
        self.bias = (
            builder.create_constant(f"{name}.bias", [out_features], 0.0) if has_bias else None
        )

    def forward(self, x: Value) -> Value:
        if self.is_classifier:
            return self.builder.add_to_rows(convert_type(x, "float32") @ self.weight, self.bias)
        return self.builder.apply_affine(x, self.weight, self.bias)


class LayerNorm(nn.Layer):
    """Normalizes [rows, hidden]. On a CPU, matrix products train 2.5 times faster than Paddle's."""

    def __init__(self, builder: GraphBuilder, name: str, size: int | None = None) -> None:
        super().__init__()
        config = builder.config
        self.builder = builder
        self.size, self.epsilon = size or config.hidden_size, config.layer_norm_eps
        self.weight = builder.create_constant(f"{name}.weight", [self.size], 1.0)
        self.bias = (
            builder.create_constant(f"{name}.bias", [self.size], 0.0) if config.bias else None
        )

    def forward(self, x: Value) -> Value:
        if self.builder.compute_config.native_operators:
            return self._apply_operator(x)
        mean_weights = paddle.full([self.size, 1], 1 / self.size, "float32")
        mean = x @ mean_weights  # [rows, 1]
        centered = x + mean @ paddle.full([1, self.size], -1.0, "float32")
        inverse_std = paddle.rsqrt(paddle.square(centered) @ mean_weights + self.epsilon)
        y = centered * (inverse_std @ self.weight.reshape([1, self.size]))
        return y if self.bias is None else self.builder.add_to_rows(y, self.bias)

    def _apply_operator(self, x: Value) -> Value:
        """Call Paddle's operator with both parameters, and with both their gradients requested.

        Without a bias, Paddle Inference's oneDNN kernel gives a wrong result. Without the bias's
        gradient, a GPU takes a slow kernel; without the weight's, a CPU gets that of `x` wrong.
        """
        has_gradient = not (x.stop_gradient and self.weight.stop_gradient)
        weight, bias = self.weight, self.bias
        if has_gradient and weight.stop_gradient:
            weight = self.builder.request_gradient(paddle.assign(weight))
        if bias is None:
            bias = paddle.zeros([self.size], "float32")
            bias = self.builder.request_gradient(bias) if has_gradient else bias
        return F.layer_norm(x, self.size, weight, bias, self.epsilon)


class FeedForward(nn.Layer):
    """The plain or gated MLP of a block, from [rows, hidden] to [rows, hidden]."""

    def __init__(self, builder: GraphBuilder, name: str) -> None:
        super().__init__()
        config = builder.config
        hidden_size, inner_size = config.hidden_size, config.intermediate_size
        self.activation = ACTIVATIONS[config.hidden_act]
        self.up = Linear(builder, f"{name}.up", hidden_size, inner_size)
        is_gated = config.feed_forward == "gated"
        self.gate = Linear(builder, f"{name}.gate", hidden_size, inner_size) if is_gated else None
        self.down = Linear(builder, f"{name}.down", inner_size, hidden_size)

    def forward(self, x: Value) -> Value:
        activations = self.activation(self.up(x))
        return self.down(activations if self.gate is None else activations * self.gate(x))
