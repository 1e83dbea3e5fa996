"""A session that behaves as a GPU's, and passes its lowered programs to an interpreter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ernie_mt.backend  # noqa: F401

# isort: split
import numpy as np
import paddle

from ernie_mt.backend import transfers
from ernie_mt.backend.session import Session, View
from gpu.interpreter import Call, Interpreter
from gpu.lowering import load_kernels, lower_program


class ReplaySession(Session):
    """Records the calls that the engine makes, and runs them on `interpreter` if there is one.

    Attributes:
        calls: Each is a method of `Interpreter` and its arguments.
        operator_count: The operators in the programs run so far, before lowering.
        transfer_count: The blocking copies of feeds so far.
    """

    def __init__(self, interpreter: Interpreter | None = None) -> None:
        load_kernels()
        super().__init__(threads=1)
        self.on_gpu, self.interpreter = True, interpreter
        self.calls: list[Call] = []
        self.operator_count = self.transfer_count = 0
        self._lowered: dict[int, Any] = {}

    def create_buffer(self, name: str, byte_count: int) -> None:
        self._record_call("create_buffer", name, byte_count)

    def create_view(self, name: str, view: View) -> None:
        self._record_call("create_view", name, *view)

    def move_to_view(self, name: str, view: View) -> None:
        self._record_call("move_to_view", name, *view)

    def set_variable(self, name: str, array: np.ndarray) -> None:
        self._record_call("set_variable", name, np.array(array, np.float32))

    def read_variables(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {name: self.interpreter.read_variable(name) for name in names}

    def _upload_feeds(self, runs: Sequence[Any]) -> list[Mapping[str, Any]]:
        self.transfer_count += any(
            feeds.keys() - transfers.list_host_feeds(program) for program, feeds in runs if feeds
        )
        return [feeds for _, feeds in runs]

    def _execute_program(
        self, program: paddle.static.Program, feeds: Mapping[str, Any], fetches: Sequence[Any]
    ) -> list[np.ndarray]:
        assert not fetches
        if id(program) not in self._lowered:
            self._lowered[id(program)] = lower_program(program)
        self.operator_count += len(program.global_block().ops)
        self._record_call("run_program", self._lowered[id(program)], dict(feeds))
        return []

    def _record_call(self, *call: Any) -> None:
        self.calls.append(call)
        if self.interpreter:
            self.interpreter.run_calls([call])
