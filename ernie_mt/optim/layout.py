"""Orders the parameters in flat buffers, so that updates and collectives work on ranges of them."""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from ernie_mt.backend.flat_buffer import ALIGNMENT, Shapes
from ernie_mt.run_config.configs import OptimizerConfig

# Each segment adds a collective to a step. Ranks beyond this count own no optimizer state.
MAX_SEGMENTS = 16
# The all-reduce of the last segment has no backward pass to overlap.
MIN_OVERLAPPED_SEGMENTS = 8
_MUON_COST = 32  # Of an element, relative to AdamW's on a CPU.


class UpdateRule(NamedTuple):
    """Consecutive parameters with equal rules are updated by the same operators."""

    muon_shape: tuple[int, ...] = ()  # Empty for AdamW.
    lr_multiplier: float = 1.0
    has_decay: bool = True
    unstacked_name: str = ""  # Of a Muon matrix that padding separates from the next.


class ParameterLayout:
    """Cuts the parameters with `shapes`, in the order of the forward pass, into segments.

    A segment is the unit of the all-reduce and of sharding. It is sorted by update rule.

    Attributes:
        shapes: In the order of the buffers.
        segments: The names in each.
    """

    def __init__(
        self, config: OptimizerConfig, shapes: Shapes, world_size: int = 1, overlap: bool = False
    ) -> None:
        self.shapes, self._world_size = shapes, world_size
        self.rules = {name: _select_rule(config, name, shapes[name]) for name in shapes}
        per_rank = math.ceil(MIN_OVERLAPPED_SEGMENTS / world_size) if overlap else 1
        parts = self.partition_by_cost(list(shapes), min(world_size * per_rank, MAX_SEGMENTS))
        self.segments = [sorted(part, key=self.rules.__getitem__) for part in parts]
        self.shapes = {name: list(shapes[name]) for part in self.segments for name in part}

    def get_owner(self, segment_index: int) -> int:
        """Return the rank that updates the segment, if the optimizer is sharded."""
        return segment_index * self._world_size // len(self.segments)

    def partition_by_cost(self, names: Sequence[str], max_count: int) -> list[list[str]]:
        """Cut `names` into up to `max_count` runs whose updates take a similar time."""
        costs = {
            name: math.prod(self.shapes[name]) * (_MUON_COST if self.rules[name].muon_shape else 1)
            for name in names
        }
        return partition_in_order(costs, max_count)

    def group_by_rule(self, names: Sequence[str]) -> list[tuple[UpdateRule, list[str]]]:
        """Cut consecutive `names` wherever the rule changes."""
        return [(rule, list(group)) for rule, group in groupby(names, self.rules.__getitem__)]


def partition_in_order(costs: Mapping[str, float], max_count: int) -> list[list[str]]:
    """Cut the keys of `costs` into up to `max_count` runs of similar total cost."""
    parts: list[list[str]] = []
    remaining = list(costs)
    while remaining:
        ends = list(accumulate(costs[name] for name in remaining))
        midpoints = [end - costs[name] / 2 for name, end in zip(remaining, ends, strict=True)]
        count = max(bisect(midpoints, ends[-1] / (max_count - len(parts))), 1)
        parts.append(remaining[:count])
        remaining = remaining[count:]
    return parts


def _select_rule(config: OptimizerConfig, name: str, shape: Sequence[int]) -> UpdateRule:
    is_matrix, is_hidden_layer = len(shape) == 2, name.startswith(("layers.", "lm_head.dense."))
    if config.name == "muon" and is_hidden_layer and is_matrix:
        return UpdateRule(tuple(shape), unstacked_name=name if math.prod(shape) % ALIGNMENT else "")
    # Biases, norms and gains, which are the vectors, do not decay.
    return UpdateRule((), config.lr_multipliers.get(name.partition(".")[0], 1.0), is_matrix)
