"""The flat buffers of the weights and of their gradient sums."""

from ernie_mt.backend.flat_buffer import FlatBuffer, Shapes
from ernie_mt.backend.ops import Value
from ernie_mt.backend.session import Session
from ernie_mt.optim.layout import ParameterLayout

GRADIENT_SUFFIX, HALF_SUFFIX = ".gradient", ".half"
LOSS = "loss"  # The key of the loss's sum, which follows the gradients.


class ParameterBuffers:
    """Allocates the buffers of `parameter_layout` in `session`.

    Args:
        frozen: The other parameters, which follow those of `parameter_layout` in `weights`.
        half_dtype: If given, `half_weights` is allocated for the weights in that type.
    """

    def __init__(
        self,
        session: Session,
        parameter_layout: ParameterLayout,
        frozen: Shapes,
        half_dtype: str | None,
    ) -> None:
        self.layout, self.sum_shapes = parameter_layout, {**parameter_layout.shapes, LOSS: [1]}
        self.weights = FlatBuffer(session, "weights", {**parameter_layout.shapes, **frozen})
        self.sums = FlatBuffer(session, "sums", self.sum_shapes)
        self.sums.create_variables(GRADIENT_SUFFIX)
        self.half_weights = None
        if half_dtype:
            self.half_weights = FlatBuffer(
                session, "half_weights", parameter_layout.shapes, half_dtype
            )
            self.half_weights.create_variables(HALF_SUFFIX)

    @property
    def sum_segments(self) -> list[list[str]]:
        """The layout's segments, with the loss in the last."""
        *others, last = self.layout.segments
        return [*others, [*last, LOSS]]

    def declare_all(self, buffer: FlatBuffer) -> Value:
        """Declare the part of `buffer` that the trainable parameters occupy, as a vector."""
        return buffer.declare_range(list(self.layout.shapes))
