"""Builds and runs static programs, in a variable scope that no other user of Paddle shares."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import paddle

from ernie_mt.backend import gpu, ops, transfers
from ernie_mt.backend.ops import Value
from ernie_mt.utils.errors import ModelError
from ernie_mt.utils.processes import count_compute_cores, use_batch_scheduling

type _Run = tuple[paddle.static.Program, Mapping[str, np.ndarray]]


class View(NamedTuple):
    """The part of a session's `buffer` that starts at byte `offset`."""

    buffer: str
    offset: int
    shape: Sequence[int]
    dtype: str = "float32"


def declare_view(name: str, view: View) -> Value:
    """Declare a variable that `Session.create_view` makes in the current program."""
    value = paddle.static.data(name, list(view.shape), view.dtype)
    value.persistable = True
    return value


@contextmanager
def use_static_mode() -> Iterator[None]:
    """Enter Paddle's static mode, and restore the previous mode and device on exit."""
    if not paddle.in_dynamic_mode():
        yield
        return
    device = paddle.get_device()
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static(device)


@contextmanager
def _skip_call_stacks() -> Iterator[None]:
    """Paddle records the Python stack of each operator, which takes longer than creating it."""
    previous_limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        if previous_limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = previous_limit


class Session:
    """An executor and the variables that its programs share by name. Use it in `use_static_mode`.

    Args:
        threads: The CPU threads to compute on; by default, this rank's share of the cores.
        on_gpu: Whether the variables and operators are on this rank's GPU.
    """

    def __init__(self, threads: int | None = None, on_gpu: bool = False) -> None:
        self.threads = count_compute_cores(threads)
        self.on_gpu = on_gpu
        self._device = gpu.get_place() if on_gpu else paddle.CPUPlace()
        self._scope = paddle.static.Scope()
        self._executor = ops.create_caching_executor(self._device)
        # Reading a value whose program has been garbage-collected crashes the process.
        self._programs: list[paddle.static.Program] = []
        self._feed_names: set[str] = set()
        self._views: dict[str, View] = {}
        self._host_feeds: dict[int, set[str]] = {}  # By the id of a program.
        self._queue: list[_Run] | None = None
        self._fetch_name = "fetch"
        # All session pools share it, as each thread's heap stays at its peak size.
        self.thread_pool = ThreadPoolExecutor(self.threads, "session_worker")

    def create_worker(self, index: int, threads: int) -> Self:
        """Return a session with `threads` threads that shares this one's programs and variables.

        Workers with different values of `index` can run concurrently.
        """
        worker = copy.copy(self)
        worker.threads, worker._feed_names, worker._views = threads, set(), {}
        worker._scope = self._scope.new_scope()
        worker._executor = ops.create_caching_executor(self._device)
        worker._fetch_name = f"worker{index}_fetch"  # Results pass through the shared scope.
        return worker

    def close(self) -> None:
        """Free the variables. Nothing may use the session afterwards."""
        self.thread_pool.shutdown()  # After an error, other workers may still be running.
        ops.release_scope(self._scope)

    def create_buffer(self, name: str, byte_count: int) -> None:
        """Allocate zeros for `create_view`."""
        self._scope.var(name).get_tensor().set(np.zeros(byte_count, np.uint8), self._device)

    def create_view(self, name: str, view: View) -> None:
        """Make the variable `name` a part of a buffer.

        In a worker it shadows the parent's variable. The executor does not know that two views
        overlap, so within one program neither may depend on a write to the other.
        """
        buffer = self._scope.find_var(view.buffer).get_tensor()
        alias = ops.create_view(buffer, view.offset, view.shape, view.dtype, self._device)
        ops.share_memory(self._scope.var(name).get_tensor(), alias)
        self._views[name] = view

    def move_to_view(self, name: str, view: View) -> None:
        """Call `create_view` for a variable that has values, and keep them."""
        values = self.read_variables([name])[name]
        self.create_view(name, view)
        self.set_variable(name, values)

    @contextmanager
    def build_program(self) -> Iterator[tuple[paddle.static.Program, paddle.static.Program]]:
        """Yield a new main program and its startup program, which are the defaults inside."""
        main, startup = paddle.static.Program(), paddle.static.Program()
        self._programs += [main, startup]
        with (
            paddle.static.scope_guard(self._scope),
            paddle.static.program_guard(main, startup),
            paddle.utils.unique_name.guard(),
            _skip_call_stacks(),
        ):
            yield main, startup

    def run_program(
        self,
        program: paddle.static.Program,
        feeds: Mapping[str, np.ndarray] | None = None,
        fetches: Sequence[Value] = (),
    ) -> list[np.ndarray]:
        """Run `program` on `feeds`, and return the values of `fetches`."""
        if self._queue is not None:
            assert not fetches
            self._queue.append((program, feeds or {}))
            return []
        [uploaded] = self._upload_feeds([(program, feeds or {})])
        return self._execute_program(program, uploaded, fetches)

    @contextmanager
    def merge_transfers(self) -> Iterator[None]:
        """On a GPU, defer the runs inside to the exit, and send all their feeds in one transfer."""
        queue: list[_Run] = []
        self._queue = queue if self.on_gpu else None
        try:
            yield
        finally:
            self._queue = None
        for (program, _), feeds in zip(queue, self._upload_feeds(queue), strict=True):
            self._execute_program(program, feeds, ())

    def _upload_feeds(self, runs: Sequence[_Run]) -> list[Mapping[str, Any]]:
        if not self.on_gpu:
            return [feeds for _, feeds in runs]
        for program, _ in runs:
            if id(program) not in self._host_feeds:
                self._host_feeds[id(program)] = transfers.list_host_feeds(program)
        located = [(feeds, self._host_feeds[id(program)]) for program, feeds in runs]
        return [*transfers.upload_feeds(located, self._device)]

    def _execute_program(
        self, program: paddle.static.Program, feeds: Mapping[str, Any], fetches: Sequence[Value]
    ) -> list[np.ndarray]:
        ops.set_threads(self.threads)
        for name in feeds.keys() - self._feed_names:
            self._scope.var(name)  # Otherwise a worker would read its parent's feed of that name.
            self._feed_names.add(name)
        options = {"scope": self._scope, "fetch_var_name": self._fetch_name}
        with use_batch_scheduling():  # Paddle's thread that frees tensors inherits it.
            return self._executor.run(program, dict(feeds), list(fetches), **options)

    def save_for_inference(
        self, prefix: str, program: paddle.static.Program, inputs: list[Value], outputs: list[Value]
    ) -> None:
        """Write `program` and its parameters as `<prefix>.json` and `<prefix>.pdiparams`."""
        with paddle.static.scope_guard(self._scope):
            executor = paddle.static.Executor(self._device)
            paddle.static.save_inference_model(prefix, inputs, outputs, executor, program=program)

    def read_variables(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return a copy of each variable in `names`. This waits for the device."""

        @cache  # A buffer is copied once, for all its views.
        def read_tensor(name: str) -> np.ndarray:
            return np.array(self._scope.find_var(name).get_tensor())

        def read_view(view: View) -> np.ndarray:
            return np.ndarray(view.shape, view.dtype, read_tensor(view.buffer), view.offset)

        views = self._views
        return {
            name: read_view(views[name]) if name in views else read_tensor(name) for name in names
        }

    def write_variables(
        self, variables: Mapping[str, Value], arrays: Mapping[str, np.ndarray], source: object
    ) -> None:
        """Set each of `variables` to the array of the same name.

        Raises:
            ModelError: An array is missing or has another shape. The message names `source`.
        """
        for name, variable in variables.items():
            array = arrays.get(name)
            if array is None:
                raise ModelError(f"{source} lacks the tensor {name}")
            if list(array.shape) != list(variable.shape):
                raise ModelError(
                    f"{source}: {name} has shape {list(array.shape)}, but the model config needs "
                    f"{list(variable.shape)}"
                )
            self.set_variable(name, array)

    def set_variable(self, name: str, array: np.ndarray) -> None:
        """Set the variable `name` to `array` as float32, without checking its shape."""
        assert name not in self._views or list(array.shape) == list(self._views[name].shape)
        tensor = self._scope.var(name).get_tensor()
        tensor.set(np.ascontiguousarray(array, np.float32), self._device)
