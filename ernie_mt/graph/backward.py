"""The backward pass, which recomputes the blocks whose activations were not kept."""

from collections.abc import Iterator
from functools import reduce

import paddle

from ernie_mt.backend.ops import Value
from ernie_mt.nn.layers import GraphBuilder


def compute_gradients(loss: Value, builder: GraphBuilder) -> Iterator[tuple[str, Value]]:
    """Yield the name and gradient of each trainable parameter that `loss` depends on.

    With recompute, they are yielded block by block. A tied parameter can then be yielded several
    times, and its gradient is the sum.
    """
    parameters, blocks = builder.trainable_parameters, builder.recompute_blocks
    # A block's output can feed the loss as well as the next block, so its gradient is a sum.
    block_gradient_terms: list[list[Value]] = [[] for _ in blocks]

    def run_backward(
        output: Value, output_gradient: Value | None, block_count: int
    ) -> Iterator[tuple[str, Value]]:
        inputs = [*parameters.values(), *(block.output for block in blocks[:block_count])]
        gradients = paddle.static.gradients(
            output, inputs + builder.requested_gradients, output_gradient
        )
        for index, gradient in enumerate(gradients[len(parameters) : len(inputs)]):
            if gradient is not None:
                block_gradient_terms[index].append(gradient)
        for name, gradient in zip(parameters, gradients, strict=False):
            if gradient is not None:
                yield name, gradient

    yield from run_backward(loss, None, len(blocks))
    for index in reversed(range(len(blocks))):
        if terms := block_gradient_terms[index]:
            gradient = reduce(paddle.add, terms)
            yield from run_backward(
                builder.recompute_block(blocks[index], gradient), gradient, index
            )
