"""Tensors that share one allocation, so that one operator can process many of them."""

import math
from collections.abc import Mapping, Sequence

from ernie_mt.backend.ops import Value
from ernie_mt.backend.session import Session, View, declare_view

Shapes = Mapping[str, Sequence[int]]

ALIGNMENT = 64  # In elements. The padding between tensors is zeros.


class FlatBuffer:
    """Zeros in `session`, with a view for each of `shapes`, in their order.

    Attributes:
        views: By the keys of `shapes`. None is a variable before `Session.create_view`.
    """

    def __init__(self, session: Session, name: str, shapes: Shapes, dtype: str = "float32") -> None:
        self._session, self.name, self.dtype = session, name, dtype
        self._element_bytes = 4 if dtype == "float32" else 2
        self.views: dict[str, View] = {}
        offset = 0
        for key, shape in shapes.items():
            self.views[key] = View(name, offset, list(shape), dtype)
            offset += count_padded_elements(shape) * self._element_bytes
        session.create_buffer(name, offset)

    def create_variables(self, suffix: str, session: Session | None = None) -> dict[str, View]:
        """Make each view the variable `<key><suffix>`, in a worker if `session` is one."""
        views = {key + suffix: view for key, view in self.views.items()}
        for name, view in views.items():
            (session or self._session).create_view(name, view)
        return views

    def declare_range(self, keys: Sequence[str], shape: Sequence[int] | None = None) -> Value:
        """Declare the consecutive tensors `keys` as one variable of the current program.

        Args:
            shape: By default, that of a vector which includes the padding.
        """
        first, last = self.views[keys[0]], self.views[keys[-1]]
        count = sum(count_padded_elements(self.views[key].shape) for key in keys)
        last_offset = (count - count_padded_elements(last.shape)) * self._element_bytes
        assert last.offset == first.offset + last_offset, "the tensors are not consecutive"
        view = first._replace(shape=list(shape or [count]))
        name = f"{self.name}@{view.offset}:{'x'.join(map(str, view.shape))}"
        self._session.create_view(name, view)
        return declare_view(name, view)


def count_padded_elements(shape: Sequence[int]) -> int:
    """Return the elements that a tensor of `shape` occupies in a buffer."""
    return math.ceil(math.prod(shape) / ALIGNMENT) * ALIGNMENT
