"""All-reduce and broadcast of ranges of a flat buffer, in place.

All ranks build the same collectives, so all run them in one order.
"""

from collections.abc import Sequence

import ernie_mt.backend  # noqa: F401

# isort: split
import paddle
import paddle.distributed as dist

from ernie_mt.backend import ops
from ernie_mt.backend.flat_buffer import FlatBuffer
from ernie_mt.backend.session import Session
from ernie_mt.distributed.process_group import translate_rank_errors

type Segments = Sequence[Sequence[str]]  # Each has consecutive keys of a buffer.

OVERLAPPED_ALL_REDUCE = "overlapped_all_reduce"


class CollectiveProgram:
    """Broadcasts or all-reduces the `segments` of `buffer`, when it is called on all ranks.

    Args:
        sources: The rank that broadcasts each segment. None sums them over all ranks instead.
    """

    def __init__(
        self,
        session: Session,
        buffer: FlatBuffer,
        segments: Segments,
        sources: Sequence[int] | None = None,
    ) -> None:
        self.session = session
        with session.build_program() as (self.program, _):
            for index, keys in enumerate(segments):
                if sources is None:
                    dist.all_reduce(buffer.declare_range(keys))
                else:
                    dist.broadcast(buffer.declare_range(keys), sources[index])

    def __call__(self) -> None:
        with translate_rank_errors():
            self.session.run_program(self.program)


def add_overlapped_all_reduce(
    program: paddle.static.Program, buffer: FlatBuffer, segments: Segments, suffix: str
) -> None:
    """All-reduce each segment on a second stream, as soon as `program` has last written to it.

    `program` must be the current one, and write to the variables `<key><suffix>`.
    """
    block = program.global_block()
    operators = block.ops
    indices = {op.id(): index for index, op in enumerate(operators)}
    last_uses = {
        op.attrs()["name"]: max(indices[user.id()] for user in (op, *op.result(0).all_used_ops()))
        for op in operators
        if op.name() == "pd_op.data"
    }
    targets = [buffer.declare_range(keys) for keys in segments]
    for keys, target in zip(segments, targets, strict=True):
        last_use = max(last_uses[key + suffix] for key in keys)
        paddle.pir.set_insertion_point_after(operators[last_use])
        ops.start_all_reduce(target, OVERLAPPED_ALL_REDUCE)
    paddle.pir.reset_insertion_point_to_end()
    for target in targets:
        ops.wait_for_value(target)
    # The executor does not know that a segment aliases its variables, so the order is explicit.
    for priority, op in enumerate(block.ops):
        op.set_scheduling_priority(priority)
