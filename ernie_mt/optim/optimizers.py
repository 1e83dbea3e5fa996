"""AdamW and Muon, as in-place operators on the parameters."""

from collections.abc import Sequence

import numpy as np
import paddle

from ernie_mt.backend import ops
from ernie_mt.backend.flat_buffer import FlatBuffer
from ernie_mt.backend.ops import Value
from ernie_mt.backend.session import Session, View
from ernie_mt.nn.layers import convert_type
from ernie_mt.optim.layout import ParameterLayout, UpdateRule
from ernie_mt.run_config.configs import OptimizerConfig, RuntimeConfig

ADAM_EPSILON = 1e-6
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def build_optimizer_feeds(
    config: OptimizerConfig, optimizer_step: int, learning_rate: float
) -> dict[str, np.ndarray]:
    """`optimizer_step` counts from 1 when the optimizer's state is zero, skipped steps included."""
    return {
        "learning_rate": np.array([learning_rate], np.float32),
        "betas_and_step": np.array([*config.betas, optimizer_step], np.float64),
    }


class OptimizerState:
    """The zeroed moments of the parameters `names`, which are consecutive in `parameter_layout`.

    Attributes:
        views: By the names of the tensors in a checkpoint.
    """

    def __init__(
        self, session: Session, parameter_layout: ParameterLayout, names: Sequence[str]
    ) -> None:
        self.buffers: dict[str, FlatBuffer] = {}
        self.views: dict[str, View] = {}
        for slot in ("moment1", "moment2", "momentum"):
            shapes = {
                name: parameter_layout.shapes[name]
                for name in names
                if bool(parameter_layout.rules[name].muon_shape) == (slot == "momentum")
            }
            if shapes:
                self.buffers[slot] = FlatBuffer(session, slot, shapes)
                self.views |= self.buffers[slot].create_variables(f".{slot}")


class Optimizer:
    """Declares its feeds in the current program, and adds the operators that apply gradients.

    Args:
        skipped_steps: [1], the steps so far that applied no update.
        skip_update: [1], 0 or 1. With 1, and gradients of zero, the update changes nothing. None if
            the caller branches instead, which would make the host wait for a GPU.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        runtime: RuntimeConfig,
        state: OptimizerState,
        skipped_steps: Value,
        skip_update: Value | None,
    ) -> None:
        self.config, self._runtime, self._state = config, runtime, state
        self._skip_update = skip_update
        self.learning_rate = paddle.static.data("learning_rate", [1], "float32")
        # Bias correction counts applied updates, and only the device knows how many were skipped.
        betas, step = paddle.static.data("betas_and_step", [3], "float64").split([2, 1])
        update_count = paddle.clip(step - skipped_steps.cast("float64"), min=1.0)
        self.beta_powers = paddle.pow(betas, update_count).cast("float32").split(2)
        self._muon_momentum = config.muon_momentum
        if skip_update is not None:
            self.learning_rate = self.learning_rate * (1 - skip_update)
            self._muon_momentum = skip_update * (1 - config.muon_momentum) + config.muon_momentum

    def declare_slots(self, rule: UpdateRule, names: Sequence[str]) -> list[Value]:
        """Declare the state of the consecutive `names`, outside any branch."""
        slots = ["momentum"] if rule.muon_shape else ["moment1", "moment2"]
        shape = get_group_shape(rule, names)
        return [self._state.buffers[slot].declare_range(names, shape) for slot in slots]

    def apply_gradient(
        self, rule: UpdateRule, weights: Value, gradient: Value, slots: Sequence[Value]
    ) -> None:
        """Update `weights` and their `slots` in place. All have the shape of `gradient`."""
        weight_decay = self.config.weight_decay * rule.has_decay
        if rule.muon_shape:
            self._apply_muon(weights, gradient, slots[0], weight_decay)
            return
        for moment, beta in zip(slots, self.config.betas, strict=True):
            if self._skip_update is not None and beta:  # It cancels the operator's decay.
                self.scale_in_place(moment, self._skip_update * (1 / beta - 1) + 1)
        ops.apply_adamw_in_place(
            weights,
            gradient,
            (slots[0], slots[1]),
            (self.beta_powers[0], self.beta_powers[1]),
            self.learning_rate * rule.lr_multiplier,
            betas=self.config.betas,
            epsilon=ADAM_EPSILON,
            weight_decay=weight_decay,
            on_gpu=self._runtime.on_gpu,
        )

    def scale_in_place(self, target: Value, factor: Value | float) -> None:
        """`target *= factor`, for a [1] `factor`, or on a CPU also a number."""
        (ops.multiply_in_place if self._runtime.on_gpu else ops.scale_in_place)(target, factor)

    def _apply_muon(
        self, weights: Value, gradient: Value, momentum: Value, weight_decay: float
    ) -> None:
        """All are [matrices, rows, columns]."""
        self.scale_in_place(momentum, self._muon_momentum)
        ops.add_in_place(momentum, gradient)
        nesterov = gradient + momentum * self.config.muon_momentum
        norms = paddle.sqrt(paddle.square(nesterov).sum(axis=[1, 2], keepdim=True))
        # float16 lacks the range for the products of the normalized matrices.
        is_half = self._runtime.on_gpu and self._runtime.precision == "bfloat16"
        direction = convert_type(nesterov / (norms + 1e-7), "bfloat16" if is_half else "float32")
        update = convert_type(_orthogonalize(direction), "float32")
        # This magnitude matches AdamW's typical update, so one learning rate serves both.
        self.scale_in_place(update, self.learning_rate * (-0.2 * max(weights.shape[1:]) ** 0.5))
        self.scale_in_place(weights, 1 - self.learning_rate * weight_decay)
        ops.add_in_place(weights, update)


def get_group_shape(rule: UpdateRule, names: Sequence[str]) -> list[int] | None:
    """Return the shape in which `names` are updated together; None is a flat vector."""
    return [len(names), *rule.muon_shape] if rule.muon_shape else None


def _orthogonalize(x: Value) -> Value:
    """Drive the singular values of [matrices, rows, columns], none above 1, towards 1."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = x.shape[1] > x.shape[2]
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = paddle.matmul(x, x, transpose_x=is_tall, transpose_y=not is_tall)  # The smaller one.
        # Not `beta`: the executor overwrites the first operand, even if it is also a factor.
        polynomial = paddle.baddbmm(gram * b, gram, gram, alpha=c)
        x = paddle.baddbmm(x * a, *((x, polynomial) if is_tall else (polynomial, x)))
    return x
