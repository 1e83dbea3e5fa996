"""Runs lowered Paddle programs in PyTorch, operator by operator. It does not import Paddle."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpu.flash import AttentionPattern
from gpu.kernels import KERNELS
from gpu.lowered_ir import Operator


class RecordedStep(NamedTuple):
    """One rank's calls to its session."""

    setup_calls: list["Call"]  # Up to the end of the first step, which builds some programs.
    step_calls: list["Call"]
    token_count: int
    operator_count: int
    transfer_count: int


type Call = tuple[Any, ...]  # The name of a method of `Interpreter`, and its arguments.
# It receives an operator, its inputs and a function that runs it, and returns that one's result.
type Observer = Callable[[Operator, list[Any], Callable[[], Any]], Any]


class Interpreter:
    """Holds the variables of a session on `device`. Results of host kernels stay on the CPU.

    Args:
        overwrite: Whether every operator that Paddle runs in place also overwrites its input here.
            That costs a copy, and shows an input that is still needed.
    """

    def __init__(self, device: str, overwrite: bool = False) -> None:
        self.device, self._overwrite = device, overwrite
        self.observer: Observer = lambda operator, inputs, run: run()
        self.variables: dict[str, torch.Tensor] = {}

    def run_calls(self, calls: Iterable[Call]) -> None:
        for method, *arguments in calls:
            getattr(self, method)(*arguments)

    def create_buffer(self, name: str, byte_count: int) -> None:
        self.variables[name] = torch.zeros(byte_count, dtype=torch.uint8, device=self.device)

    def create_view(
        self, name: str, buffer: str, offset: int, shape: Sequence[int], dtype: str
    ) -> None:
        elements = self.variables[buffer][offset:].view(getattr(torch, dtype))
        self.variables[name] = elements[: math.prod(shape)].view(shape)

    def move_to_view(self, name: str, *view: Any) -> None:
        values = self.variables[name]
        self.create_view(name, *view)
        self.variables[name].copy_(values)

    def set_variable(self, name: str, array: np.ndarray) -> None:
        self.variables[name].copy_(torch.from_numpy(array))

    def read_variable(self, name: str) -> np.ndarray:
        return self.variables[name].cpu().numpy().copy()

    def run_program(self, operators: Sequence[Operator], feeds: Mapping[str, np.ndarray]) -> None:
        """Run `operators`, and free each value after its last use, as Paddle's executor does."""
        last_uses = {name: op for op in operators for name in (*op.inputs, *op.outputs)}
        values: dict[str | None, Any] = {}
        sources: dict[str | None, str] = {}  # The feed that a value's first inputs lead to.
        patterns: dict[str, AttentionPattern] = {}
        for op in operators:
            inputs = [values.get(name) for name in op.inputs]
            source = sources[op.inputs[0]] if op.inputs else op.attributes.get("name", "")
            sources |= dict.fromkeys(op.outputs, source)
            if op.name.startswith("flashmask"):
                if (feed := sources[op.inputs[3]]) not in patterns:
                    patterns[feed] = AttentionPattern(feeds[feed], self.device)
                inputs[3] = patterns[feed]
            results = self.observer(op, inputs, lambda: self._run_operator(op, inputs, feeds))  # noqa: B023
            results = results if isinstance(results, tuple) else (results,)
            values |= {name: x for name, x in zip(op.outputs, results, strict=False) if name}
            for name in (*op.inputs, *op.outputs):
                if last_uses[name] is op:
                    values.pop(name, None)

    def _run_operator(self, op: Operator, inputs: list[Any], feeds: Mapping[str, Any]) -> Any:
        attributes, device = op.attributes, "cpu" if op.on_host else self.device
        if op.name in ("data", "parameter"):
            name = attributes.get("name") or attributes["parameter_name"]
            return (
                torch.tensor(feeds[name], device=device) if name in feeds else self.variables[name]
            )
        if op.name in ("set_parameter", "shadow_output"):
            name = attributes.get("parameter_name") or attributes["output_name"]
            self.variables[name] = inputs[0].to(self.device, copy=True)
            return ()
        if op.name in KERNELS:
            return KERNELS[op.name](op, device, *inputs)
        results = KERNELS[op.name.removesuffix("_")](op, device, *inputs)
        first = results[0] if isinstance(results, tuple) else results
        # The forward operators overwrite their first input. A cast changes the size of its data.
        target = inputs[0] if self._overwrite and "grad" not in op.name else None
        if torch.is_tensor(target) and (target.shape, target.dtype) == (first.shape, first.dtype):
            target.copy_(first)
        return results
