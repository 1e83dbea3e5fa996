"""The program that runs a micro-batch forward and backward, and sums its gradients."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import paddle

from ernie_mt.backend import gpu_passes, ops, passes
from ernie_mt.backend.flat_buffer import FlatBuffer
from ernie_mt.backend.session import Session, declare_view
from ernie_mt.backend.session_pool import SessionPool
from ernie_mt.batching.dropout import draw_dropout_masks
from ernie_mt.batching.slices import BatchSlice, slice_batch
from ernie_mt.batching.tiles import Feeds
from ernie_mt.config.freezing import check_frozen_parts
from ernie_mt.distributed.collectives import OVERLAPPED_ALL_REDUCE, add_overlapped_all_reduce
from ernie_mt.graph.backward import compute_gradients
from ernie_mt.graph.label_weighting import gather_loss_factors
from ernie_mt.graph.model import Model, build_model
from ernie_mt.nn.layers import ComputeConfig
from ernie_mt.optim.buffers import GRADIENT_SUFFIX, HALF_SUFFIX, LOSS, ParameterBuffers
from ernie_mt.optim.layout import ParameterLayout, partition_in_order
from ernie_mt.optim.loss_scaling import declare_loss_scale
from ernie_mt.run_config.configs import EngineConfig

MIN_SLICE_TOKENS = 256
_METRIC_TABLE = "metrics.rows"


class GradientAccumulator:
    """Draws the initial weights, runs the model with dropout, and sums a step's gradients.

    Its metrics stay on the device, so that the host need not wait for them. On a CPU, each thread
    takes a slice of the micro-batch, and all but the first keep their own sums until `end_step`.

    Attributes:
        capacity: The micro-batches that may run between two calls of `read_metrics`.
        can_all_reduce: Whether `accumulate_batch` can all-reduce during its backward pass.
    """

    def __init__(self, session: Session, config: EngineConfig, world_size: int = 1) -> None:
        self._session, schema, runtime = session, config.feed_schema, config.runtime
        self.capacity = max(256, config.micro_batches)
        self.can_all_reduce = world_size > 1 and OVERLAPPED_ALL_REDUCE in runtime.optimizations
        self._slice_counts: list[int] = []  # Of each micro-batch whose metrics are unread.
        self._is_step_start = True
        # A thread makes a pass over all gradients, which only a large enough slice amortizes.
        slice_tokens = max(MIN_SLICE_TOKENS, 2 * config.model.hidden_size)
        self.session_pool = SessionPool(session, max(schema.batch_size // slice_tokens, 1))
        compute = ComputeConfig(
            runtime.on_gpu, runtime.precision, runtime.recompute, runtime.optimizations
        )
        self._build_model = partial(
            build_model,
            *(config.model, schema, True, config.seed, compute),
            fed_masks=not runtime.on_gpu,
            host_seed=runtime.on_gpu,
        )
        with session.build_program() as (self.program, startup):
            row = paddle.static.data("metrics_row", [1], "int64")
            self.model = model = self._build_model(
                loss_factors=gather_loss_factors(schema.task_group, self.capacity, row),
                frozen_parts=config.frozen_parts,
            )
            check_frozen_parts(
                config.frozen_parts, model.parameters, config.optimizer.new_token_ids
            )
            trainable = model.builder.trainable_parameters
            shapes = {name: parameter.shape for name, parameter in trainable.items()}
            parameter_layout = ParameterLayout(
                config.optimizer, shapes, world_size, self.can_all_reduce
            )
            half_dtype = None if compute.activation_dtype == "float32" else runtime.precision
            frozen = {name: x.shape for name, x in model.parameters.items() if name not in shapes}
            self.buffers = ParameterBuffers(session, parameter_layout, frozen, half_dtype)
            self._add_backward_pass(config)
            table_shape = [self.capacity, len(model.metrics)]
            table = ops.declare_variable(_METRIC_TABLE, table_shape)
            ops.set_rows(table, row, paddle.stack(list(model.metrics.values())).reshape([1, -1]))
            self._optimize_program(runtime.on_gpu)
        session.run_program(startup)
        for name, view in self.buffers.weights.views.items():
            session.move_to_view(name, view)

        self._thread_sums: list[FlatBuffer] = []
        for index, worker in enumerate(self.session_pool.workers[1:], 1):
            self._thread_sums.append(FlatBuffer(session, f"sums.{index}", self.buffers.sum_shapes))
            self._thread_sums[-1].create_variables(GRADIENT_SUFFIX, worker)
            tables = FlatBuffer(session, f"metrics.{index}", {_METRIC_TABLE: table_shape})
            tables.create_variables("", worker)
        self._reduce_pool = SessionPool(session)

    def _add_backward_pass(self, config: EngineConfig) -> None:
        views, scaling = self.buffers.sums.views, config.runtime.loss_scaling
        sums = {name: declare_view(name + GRADIENT_SUFFIX, view) for name, view in views.items()}
        loss = self.model.metrics["loss"].reshape([1])
        scaled_loss = loss * declare_loss_scale(scaling) if scaling else loss
        for name, gradient in compute_gradients(scaled_loss, self.model.builder):
            ops.add_in_place(sums[name], gradient)
        ops.add_in_place(sums[LOSS], loss)

    def _optimize_program(self, on_gpu: bool) -> None:
        if half_weights := self.buffers.half_weights:
            declarations = {
                name: partial(declare_view, name + HALF_SUFFIX, view)
                for name, view in half_weights.views.items()
            }
            gpu_passes.optimize_program(self.program, declarations)
        passes.optimize_program(self.program, on_gpu)

    @property
    def next_row(self) -> int:
        """The next micro-batch's row in the tables of metrics and loss factors."""
        return len(self._slice_counts)

    def accumulate_batch(self, feeds: Feeds, all_reduce: bool = False) -> None:
        """Add the gradients of the micro-batch with these `feeds`.

        Args:
            all_reduce: Whether to sum them over the ranks too, if `can_all_reduce`.
        """
        assert self.next_row < self.capacity
        if self._is_step_start and self.buffers.half_weights:
            self._session.run_program(self._cast_program)
        self._is_step_start = False
        program = self._all_reducing_program if all_reduce else self.program
        feeds = feeds | {"metrics_row": np.array([self.next_row])}
        self._slice_counts.append(len(self._run_slices(program, feeds)))

    def compute_outputs(self, feeds: Feeds, task_name: str) -> np.ndarray:
        """Return the head's outputs in a forward pass with the dropout of `accumulate_batch`."""
        model = self._forward_model
        results = self._run_slices(model.program, feeds, [model.outputs[task_name]])
        return np.concatenate([outputs for [outputs] in results])

    def _run_slices(
        self, program: paddle.static.Program, feeds: Feeds, fetches: Sequence[ops.Value] = ()
    ) -> list[list[np.ndarray]]:
        schema, sites = self.model.layout, self.model.builder.dropout.sites
        extra_feeds = {name: feeds[name] for name in feeds.keys() - schema.feeds.keys()}

        def run_slice(worker: Session, batch_slice: BatchSlice) -> list[np.ndarray]:
            slice_feeds = batch_slice.build_feeds(schema)
            masks = draw_dropout_masks(sites, slice_feeds, batch_slice, schema)
            return worker.run_program(program, slice_feeds | masks | extra_feeds, fetches)

        return self.session_pool.map(run_slice, slice_batch(feeds, schema, len(self.session_pool)))

    def end_step(self) -> None:
        """Move the other threads' sums into the first thread's. The weights may then change."""
        self._is_step_start = True
        if self._thread_sums:
            self._reduce_pool.map(Session.run_program, self._reduce_programs)

    def read_metrics(self) -> list[dict[str, float]]:
        """Return the metrics of each micro-batch since the last call. This waits for the device.

        `loss` and `weighted_lm_loss` include its loss factors; the rest are means over its labels.
        """
        workers = self.session_pool.workers
        tables = np.stack(
            [worker.read_variables([_METRIC_TABLE])[_METRIC_TABLE] for worker in workers]
        )
        rows = [tables[:count, row].sum(axis=0) for row, count in enumerate(self._slice_counts)]
        self._slice_counts = []
        return [dict(zip(self.model.metrics, row.tolist(), strict=True)) for row in rows]

    def read_gradients(self) -> dict[str, np.ndarray]:
        """Return the sums since the last update by parameter, scaled as the loss is."""
        self.end_step()
        names = self.buffers.layout.shapes
        sums = self._session.read_variables(name + GRADIENT_SUFFIX for name in names)
        return dict(zip(names, sums.values(), strict=True))

    @cached_property
    def _forward_model(self) -> Model:
        with self._session.build_program():
            return self._build_model()

    @cached_property
    def _cast_program(self) -> paddle.static.Program:
        buffers = self.buffers
        assert buffers.half_weights
        with self._session.build_program() as (program, _):
            weights = buffers.declare_all(buffers.weights).cast(buffers.half_weights.dtype)
            paddle.assign(weights, buffers.declare_all(buffers.half_weights))
        return program

    @cached_property
    def _all_reducing_program(self) -> paddle.static.Program:
        assert self.can_all_reduce and not self._thread_sums
        program, buffers = self.program.clone(), self.buffers
        with paddle.static.program_guard(program):
            add_overlapped_all_reduce(program, buffers.sums, buffers.sum_segments, GRADIENT_SUFFIX)
        return program

    @cached_property
    def _reduce_programs(self) -> list[paddle.static.Program]:
        programs = []
        sizes = {key: math.prod(shape) for key, shape in self.buffers.sum_shapes.items()}
        for keys in partition_in_order(sizes, len(self._reduce_pool)):
            with self._session.build_program() as (program, _):
                total = self.buffers.sums.declare_range(keys)
                for buffer in self._thread_sums:
                    thread_sum = buffer.declare_range(keys)
                    ops.add_in_place(total, thread_sum)
                    ops.fill_in_place(thread_sum, 0.0)
            programs.append(program)
        return programs
