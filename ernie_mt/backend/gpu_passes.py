"""Passes that keep a GPU's half-precision program from copying, or from waiting for the host."""

from collections.abc import Callable, Iterator, Mapping

import paddle

from ernie_mt.backend import ops
from ernie_mt.backend.ops import Value
from ernie_mt.backend.passes import Operation

_FLASH_SEED_INPUT, _FLASH_GRADIENT_SEED_INPUT = 4, 6


def optimize_program(
    program: paddle.static.Program, declare_half_weights: Mapping[str, Callable[[], Value]]
) -> None:
    """Apply these passes. `declare_half_weights` has each parameter that is cast once a step."""
    read_half_weights(program, declare_half_weights)
    expand_cross_entropy(program)
    rewire_flash_attention(program)
    paddle.pir.reset_insertion_point_to_end()


def _iterate_operators(program: paddle.static.Program, name: str) -> Iterator[Operation]:
    """Yield the operators called `name`, each with the insertion point before it."""
    for op in [op for op in program.global_block().ops if op.name() == name]:
        paddle.pir.set_insertion_point(op)
        yield op


def _replace_operator(op: Operation, *results: Value) -> None:
    for old, new in zip(op.results(), results, strict=True):
        old.replace_all_uses_with(new)
    op.get_parent_block().remove_op(op)


def read_half_weights(
    program: paddle.static.Program, declare_half_weights: Mapping[str, Callable[[], Value]]
) -> None:
    """Replace the casts of each parameter with the variable that holds their result."""
    for parameter in _iterate_operators(program, "builtin.parameter"):
        casts = [op for op in parameter.result(0).all_used_ops() if op.name() == "pd_op.cast"]
        if casts and (declare := declare_half_weights.get(parameter.attrs()["parameter_name"])):
            half_weight = declare()
            for cast in casts:
                assert cast.result(0).dtype == half_weight.dtype
                _replace_operator(cast, half_weight)


def expand_cross_entropy(program: paddle.static.Program) -> None:
    """Compute bfloat16 cross-entropy from a softmax, as its gradient has no bfloat16 kernel."""
    for op in _iterate_operators(program, "pd_op.cross_entropy_with_softmax_grad"):
        labels, probabilities, loss_gradient = op.operands_source()  # [rows, 1] but the second.
        if probabilities.dtype == paddle.bfloat16:
            class_count, factors = probabilities.shape[1], loss_gradient.cast("bfloat16")
            row_ends = paddle.full_like(labels, class_count).cumsum()
            gradient = (probabilities * factors).reshape([-1, 1])
            ops.add_to_rows_in_place(gradient, row_ends - class_count + labels.flatten(), -factors)
            _replace_operator(op, gradient.reshape([-1, class_count]))
    for op in _iterate_operators(program, "pd_op.cross_entropy_with_softmax"):
        logits, labels = op.operands_source()
        if logits.dtype == paddle.bfloat16:
            probabilities = paddle.nn.functional.softmax(logits)
            selected = paddle.index_sample(probabilities, labels).cast("float32")
            # The smallest normal number, so that an underflow does not skip the step.
            loss = -paddle.log(selected + 1.2e-38)
            _replace_operator(op, probabilities, loss)  # Paddle declares it as float32.


def rewire_flash_attention(program: paddle.static.Program) -> None:
    """Remove two copies from each flash attention."""
    for op in _iterate_operators(program, "pd_op.flashmask_attention_grad"):
        # The forward kernel returns its seed as a device tensor, which the host would wait for.
        seed = op.operand(_FLASH_GRADIENT_SEED_INPUT)
        seed.set_source(seed.source().get_defining_op().operand_source(_FLASH_SEED_INPUT))
    for op in _iterate_operators(program, "pd_op.reshape"):
        # A reshape copies a tensor that is read later, as the backward kernel reads this one.
        if op.operand_source(0).get_defining_op().name() == "pd_op.flashmask_attention":
            op.operand(0).set_source(ops.create_alias(op.operand_source(0)))
