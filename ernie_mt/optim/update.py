"""The programs that end a step: check and clip the summed gradients, then apply them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import paddle

from ernie_mt.backend import ops, passes
from ernie_mt.backend.session import Session
from ernie_mt.backend.session_pool import SessionPool
from ernie_mt.checkpoint.parameters import VOCABULARY_PARAMETERS
from ernie_mt.optim.buffers import ParameterBuffers
from ernie_mt.optim.check import (
    SKIPPED_STEPS,
    UPDATE_FLAGS,
    GradientCheck,
    UpdateStatus,
    declare_scalars,
)
from ernie_mt.optim.optimizers import (
    Optimizer,
    OptimizerState,
    build_optimizer_feeds,
    get_group_shape,
)
from ernie_mt.run_config.configs import EngineConfig, OptimizerConfig


class Updater:
    """Applies the mean of the summed gradients, clipped, and then clears the sums.

    Args:
        local_names: The parameters that this rank updates, consecutive in the layout.

    Attributes:
        optimizer_state: The moments of `local_names`, by their names in a checkpoint.
        scaler_state: The loss scale and the counts of skipped steps, which all ranks share.
    """

    def __init__(
        self,
        session: Session,
        config: EngineConfig,
        buffers: ParameterBuffers,
        local_names: Sequence[str],
    ) -> None:
        self._session, self._session_pool = session, SessionPool(session)
        self._config, self._buffers, self._local_names = config, buffers, local_names
        self._check = GradientCheck(session, config, buffers)
        self._state = OptimizerState(session, buffers.layout, local_names)
        self.optimizer_state, self.scaler_state = self._state.views, self._check.state
        parts = buffers.layout.partition_by_cost(local_names, len(self._session_pool))
        self.programs = [self._build_apply_program(config.optimizer, part) for part in parts]
        self._is_sharded = len(local_names) < len(buffers.layout.shapes)

    def apply_update(self, step: int, learning_rate: float) -> None:
        """Update the weights. The first steps may update only the rows of new tokens."""
        optimizer, run_program = self._config.optimizer, self._session.run_program
        programs, optimizer_step = self.programs, step - optimizer.embedding_only_steps
        if is_embedding_only := optimizer_step <= 0:
            programs, optimizer_step = self._embedding_programs, step
            run_program(self._mask_program)
        elif optimizer_step == 1 and optimizer.embedding_only_steps:
            # Only the new rows have moments, and all rows share one bias correction.
            self._reset_optimizer()
        self._check(step)
        feeds = build_optimizer_feeds(optimizer, optimizer_step, learning_rate)
        self._session_pool.map(lambda worker, program: worker.run_program(program, feeds), programs)
        if is_embedding_only or self._is_sharded:
            run_program(self._clear_program)

    def read_status(self) -> UpdateStatus:
        """Return the status. This waits for the device."""
        return self._check.read_status()

    def _build_apply_program(
        self, config: OptimizerConfig, names: Sequence[str]
    ) -> paddle.static.Program:
        """It updates the consecutive `names`, and clears their sums."""
        buffers, runtime = self._buffers, self._config.runtime
        with self._session.build_program() as (program, _):
            skipped_steps, factor, skip_update = declare_scalars([SKIPPED_STEPS, *UPDATE_FLAGS])
            skip_flag = skip_update if runtime.on_gpu else None
            optimizer = Optimizer(config, runtime, self._state, skipped_steps, skip_flag)
            groups = []
            for rule, group in buffers.layout.group_by_rule(names):
                weights, sums = (
                    buffer.declare_range(group, get_group_shape(rule, group))
                    for buffer in (buffers.weights, buffers.sums)
                )
                groups.append((rule, weights, sums, optimizer.declare_slots(rule, group)))
            if runtime.on_gpu:
                # In a skipped step every product is 0 or NaN, and fmax ignores a NaN.
                factor, floor = factor * (1 - skip_update), (skip_update - 1) * 3e38

            def apply_gradients() -> None:
                for rule, weights, sums, slots in groups:
                    optimizer.scale_in_place(sums, factor)
                    gradient = paddle.fmax(sums, floor) if runtime.on_gpu else sums
                    optimizer.apply_gradient(rule, weights, gradient, slots)

            if runtime.on_gpu:
                apply_gradients()
            else:
                paddle.static.nn.cond(skip_update == 0, apply_gradients)
            for _, _, sums, _ in groups:
                ops.fill_in_place(sums, 0.0)
            passes.share_constants(program)
        return program

    @cached_property
    def _clear_program(self) -> paddle.static.Program:
        with self._session.build_program() as (program, _):
            ops.fill_in_place(self._buffers.declare_all(self._buffers.sums), 0.0)
        return program

    @cached_property
    def _embedding_programs(self) -> list[paddle.static.Program]:
        config = replace(self._config.optimizer, weight_decay=0.0)
        names = [name for name in self._local_names if name in VOCABULARY_PARAMETERS]
        return [self._build_apply_program(config, [name]) for name in names]

    @cached_property
    def _mask_program(self) -> paddle.static.Program:
        """It zeroes all gradients but those of the new tokens' rows."""
        with self._session.build_program() as (program, _):
            indices = paddle.assign(np.array(self._config.optimizer.new_token_ids, np.int64))
            for name, shape in self._buffers.layout.shapes.items():
                sums = self._buffers.sums.declare_range([name], shape)
                rows = paddle.gather(sums, indices) if name in VOCABULARY_PARAMETERS else None
                ops.fill_in_place(sums, 0.0)
                if rows is not None:
                    ops.set_rows(sums, indices, rows)
        return program

    def _reset_optimizer(self) -> None:
        """Zero the moments and the count of skipped steps, as before a first step."""
        with self._session.build_program() as (program, _):
            buffers = self._state.buffers.values()
            moments = [buffer.declare_range(list(buffer.views)) for buffer in buffers]
            for variable in (*moments, *declare_scalars([SKIPPED_STEPS])):
                ops.fill_in_place(variable, 0.0)
        self._session.run_program(program)
