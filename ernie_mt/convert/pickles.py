"""Reads PyTorch's and Paddle's pickled weights. Nothing that a file names is imported or run."""

import codecs
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ernie_mt.convert.weight_map import Tensors

_STORAGE_DTYPES = {"Float": "<f4", "Half": "<f2", "BFloat16": "<u2", "Double": "<f8"}
_STORAGE_DTYPES |= {"Long": "<i8", "Int": "<i4", "Bool": "?", "Byte": "u1"}


class _Storage(NamedTuple):
    key: str
    dtype: str


class _TensorView(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def build_array(self, data: bytes) -> np.ndarray:
        if self.storage.dtype not in _STORAGE_DTYPES.values():
            raise pickle.UnpicklingError("it holds a storage that is not numeric")
        item_size = np.dtype(self.storage.dtype).itemsize
        strides = [stride * item_size for stride in self.strides]
        # NumPy rejects a view that extends beyond `data`.
        return np.ndarray(self.shape, self.storage.dtype, data, self.offset * item_size, strides)


class _DType:
    """Replaces `np.dtype`, whose pickled state could reinterpret numbers as object pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # The byte order.


class _Array:
    """Replaces `np.ndarray`, and only records the pickled state."""

    def __init__(self, *_: Any) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def build_array(self) -> np.ndarray:
        _, shape, dtype, is_fortran, data = self.state
        data = data.encode("latin-1") if isinstance(data, str) else data
        return np.frombuffer(data, dtype.code).reshape(shape, order="F" if is_fortran else "C")


_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("builtins", "tuple"): tuple,
    ("__builtin__", "tuple"): tuple,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin-1"),
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _DType,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy._core.multiarray", "_reconstruct"): _Array,
    ("torch._utils", "_rebuild_tensor_v2"): lambda *arguments: _TensorView(*arguments[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda view, *_: view,
    **{("torch", f"{name}Storage"): dtype for name, dtype in _STORAGE_DTYPES.items()},
}


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return _ALLOWED_GLOBALS[module, name]

    def persistent_load(self, persistent_id: Any) -> _Storage:
        return _Storage(key=persistent_id[2], dtype=persistent_id[1])


def read_paddle_pickle(path: Path) -> Tensors:
    """Return the arrays of a state dict that `paddle.save` wrote to `path`."""
    with path.open("rb") as file:
        state = _RestrictedUnpickler(file).load()
    # A value is an array, or a tuple of a variable's name and an array.
    arrays = {key: value[1] if isinstance(value, tuple) else value for key, value in state.items()}
    return {key: array.build_array() for key, array in arrays.items() if isinstance(array, _Array)}


def read_torch_pickle(path: Path) -> Tensors:
    """Return the tensors of a state dict that `torch.save` wrote to `path`."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            views = _RestrictedUnpickler(archive.open(f"{root}/data.pkl")).load()
            keys = {view.storage.key for view in views.values()}
            data = {key: archive.read(f"{root}/data/{key}") for key in keys}
    else:  # Before PyTorch 1.6: three headers, the tensors, the storage keys, the storages.
        with path.open("rb") as file:
            *_, views, keys = [_RestrictedUnpickler(file).load() for _ in range(5)]
            dtypes, data = dict(view.storage for view in views.values()), {}
            for key in keys:
                element_count = int.from_bytes(file.read(8), "little")
                data[key] = file.read(element_count * np.dtype(dtypes[key]).itemsize)
    return {name: view.build_array(data[view.storage.key]) for name, view in views.items()}
