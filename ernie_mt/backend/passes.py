"""Optimization passes, which make a finished program faster without changing its results."""

from functools import reduce
from typing import Any

import paddle

from ernie_mt.backend import ops
from ernie_mt.backend.ops import Value

type Operation = paddle.pir.Operation


def optimize_program(program: paddle.static.Program, on_gpu: bool) -> None:
    """Apply every pass that suits the device to `program`, which accumulates gradients."""
    accumulate_eagerly(program)
    simplify_gradients(program, on_gpu)
    share_constants(program)


def share_constants(program: paddle.static.Program) -> None:
    """Merge the equal constants of `program`.

    Each reshape or scale creates one, and lowering time is quadratic in the operator count.
    Paddle's own pass would also merge recomputed values, and values that are fetched later.
    """
    block = program.global_block()
    constants: dict[tuple[Any, ...], Value] = {}
    for op in block.ops:
        if op.name() in ("pd_op.full", "pd_op.full_int_array") and not op.result(0).use_empty():
            result, attributes = op.result(0), op.attrs()
            if _can_be_overwritten(result):
                continue
            value, device = str(attributes["value"]), str(attributes["place"])
            key = op.name(), value, device, result.dtype, *result.shape
            if (shared := constants.setdefault(key, result)) is not result:
                result.replace_all_uses_with(shared)
                block.remove_op(op)


def _can_be_overwritten(value: Value) -> bool:
    """Whether `value`, or a list that holds it, is an operand of an in-place operator.

    For example, `paddle.assign(array)` is a `full` of zeros and an in-place `assign_value_`.
    """
    return any(
        op.name().endswith("_")
        or (op.name() == "builtin.combine" and _can_be_overwritten(op.result(0)))
        for op in value.all_used_ops()
    )


def accumulate_eagerly(program: paddle.static.Program) -> None:
    """Move each in-place addition to where its terms are computed, so they are freed at once."""
    for op in [op for op in program.global_block().ops if _is_movable_addition(op)]:
        total, increment = op.operands_source()
        _remove_operator(op)
        _insert_addition(total, increment)
    paddle.pir.reset_insertion_point_to_end()


def _is_movable_addition(op: Operation) -> bool:
    """Whether `op` is an `add_` whose total the program only adds to, and never reads."""
    if op.name() != "pd_op.add_" or not op.result(0).use_empty():
        return False
    total = op.operand_source(0)
    return all(
        user.name() == "pd_op.add_" and not user.operand_source(1).is_same(total)
        for user in total.all_used_ops()
    )


def _insert_addition(total: Value, increment: Value) -> None:
    """Add `increment` to `total` directly after the operator that computes it."""
    producer = increment.get_defining_op()
    paddle.pir.set_insertion_point_after(producer)
    if increment.use_empty() and producer.name() == "pd_op.add_n":
        terms = _get_terms(producer)
        _remove_operator(producer)
        for term in terms:
            _insert_addition(total, term)
    elif increment.use_empty() and producer.name() == "pd_op.embedding_grad":
        rows, _, values = producer.operands_source()  # Its result is a dense copy.
        ops.add_to_rows_in_place(total, rows, values)
        _remove_operator(producer)
    else:
        ops.add_in_place(total, increment)


def simplify_gradients(program: paddle.static.Program, on_gpu: bool) -> None:
    """Replace the backward operators of `program` that copy or loop needlessly."""
    for op in program.global_block().ops:
        if on_gpu and op.name() == "pd_op.multiply_grad":  # One kernel gives both results.
            continue
        paddle.pir.set_insertion_point(op)
        if replacements := _build_replacements(op):
            for result, replacement in replacements:
                result.replace_all_uses_with(replacement)
            _remove_operator(op)
    paddle.pir.reset_insertion_point_to_end()


def _build_replacements(op: Operation) -> list[tuple[Value, Value]]:
    """Return each used result of `op` with a cheaper equivalent, or [] to keep `op`."""
    if op.name() == "pd_op.add_n":
        return [(op.result(0), reduce(paddle.add, _get_terms(op)))]
    if op.name() not in ("pd_op.add_grad", "pd_op.multiply_grad"):
        return []
    x, y, gradient = op.operands_source()
    pairs = zip(op.results(), (y, x), strict=True)
    used = [(result, other) for result, other in pairs if not result.use_empty()]
    # The gradient of a broadcast is a sum. No layer broadcasts along a dynamic dimension.
    if any(result.shape != gradient.shape for result, _ in used):
        return []
    is_addition = op.name() == "pd_op.add_grad"
    return [(result, gradient if is_addition else gradient * other) for result, other in used]


def _get_terms(add_n: Operation) -> list[Value]:
    return add_n.operand_source(0).get_defining_op().operands_source()


def _remove_operator(op: Operation) -> None:
    """Remove `op`, and the list that is its first operand if nothing else reads it."""
    block, producer = op.get_parent_block(), op.operand_source(0).get_defining_op()
    block.remove_op(op)
    if producer.name() == "builtin.combine" and producer.result(0).use_empty():
        block.remove_op(producer)
