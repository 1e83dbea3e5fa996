"""The program that decides whether a step's gradients are applied, and with which factor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle

from ernie_mt.backend import ops
from ernie_mt.backend.ops import Value
from ernie_mt.backend.session import Session
from ernie_mt.optim.buffers import LOSS, ParameterBuffers
from ernie_mt.optim.loss_scaling import LOSS_SCALE, LossScaler
from ernie_mt.run_config.configs import EngineConfig

SKIPPED_STEPS = "skipped_steps"
UPDATE_FLAGS = ("gradient_factor", "skip_update")
_COUNTERS = (SKIPPED_STEPS, "non_finite_steps", "non_finite_steps.consecutive")
_STATUS_VARIABLES = ("grad_norm", "diverged_at", *_COUNTERS[:2])


class UpdateStatus(NamedTuple):
    """The outcome of the updates so far."""

    grad_norm: float  # Of the last step, before clipping.
    diverged_at: int  # The step, or 0.
    skipped_steps: int
    non_finite_steps: int  # The skipped steps that a lower loss scale would not have saved.
    loss_scale: float | None


class GradientCheck:
    """Writes `UPDATE_FLAGS`: the factor that averages and clips the sums, and whether to skip.

    A step that is not finite is skipped. Unless the loss scale caused it, it counts towards
    `max_non_finite_steps`. Past that limit, or after two in a row, the run has diverged, and no
    update is applied again. All ranks decide from equal sums.

    Attributes:
        state: The variables that a checkpoint stores.
    """

    def __init__(self, session: Session, config: EngineConfig, buffers: ParameterBuffers) -> None:
        self._session = session
        scaling, clip_norm = config.runtime.loss_scaling, config.optimizer.clip_norm
        with session.build_program() as (self._program, startup):
            sums, loss = buffers.declare_all(buffers.sums), buffers.sums.declare_range([LOSS], [1])
            grad_norm, diverged_at = declare_scalars(_STATUS_VARIABLES[:2])
            self.state = dict(zip(_COUNTERS, declare_scalars(_COUNTERS), strict=True))
            skipped_steps, failure_count, consecutive_count = self.state.values()
            factor, skip_update = declare_scalars(UPDATE_FLAGS)
            scaler = LossScaler(scaling) if scaling else None

            mean_factor = paddle.full([1], 1 / config.micro_batches, "float32")
            mean_factor = mean_factor / scaler.scale if scaler else mean_factor
            norm = paddle.sqrt(ops.compute_squared_norm(sums)) * mean_factor
            failed = non_finite = 1 - paddle.isfinite(norm + loss).cast("float32")
            if scaler:
                overflowed = paddle.isfinite(loss).cast("float32") * scaler.can_back_off()
                failed = non_finite * (1 - overflowed)
                scaler.update_scale(non_finite)
                self.state |= scaler.state
            ops.add_in_place(skipped_steps, non_finite)
            ops.add_in_place(failure_count, failed)
            is_over_limit = (failure_count > config.runtime.max_non_finite_steps).cast("float32")
            diverges = failed * paddle.clip(is_over_limit + consecutive_count, max=1.0)
            paddle.assign(failed, consecutive_count)
            step = paddle.static.data("step", [1], "float32")
            ops.add_in_place(diverged_at, diverges * step * (diverged_at <= 0).cast("float32"))

            clip_divisor = paddle.clip(norm / clip_norm, min=1.0) if clip_norm else 1
            paddle.assign(norm, grad_norm)
            paddle.assign(mean_factor / clip_divisor, factor)
            paddle.assign(paddle.clip(non_finite + diverged_at, max=1.0), skip_update)
            ops.fill_in_place(loss, 0.0)
        session.run_program(startup)

    def __call__(self, step: int) -> None:
        self._session.run_program(self._program, {"step": np.array([step], np.float32)})

    def read_status(self) -> UpdateStatus:
        """Return the status. This waits for the device."""
        names = [*_STATUS_VARIABLES, *self.state.keys() & {LOSS_SCALE}]
        values = {name: value.item() for name, value in self._session.read_variables(names).items()}
        grad_norm, *counts = (values[name] for name in _STATUS_VARIABLES)
        diverged_at, skipped_steps, failure_count = map(int, counts)
        scale = values.get(LOSS_SCALE)
        return UpdateStatus(grad_norm, diverged_at, skipped_steps, failure_count, scale)


def declare_scalars(names: Sequence[str]) -> list[Value]:
    """Declare a [1] variable for each of `names` in the current program."""
    return [ops.declare_variable(name, [1]) for name in names]
