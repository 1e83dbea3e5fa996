"""Reads the weight files of Transformers and PaddleNLP, with their external tensor names."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors

from ernie_mt.convert.pickles import read_paddle_pickle, read_torch_pickle
from ernie_mt.convert.weight_map import Tensors
from ernie_mt.outputs.ownership import WEIGHTS_FILE
from ernie_mt.utils.errors import CorruptFileError, ModelError

_SAFETENSORS_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def read_weights(directory: Path) -> Tensors:
    """Return the tensors from all shards of the first weight format that `directory` has."""
    for pattern, reader in _READERS.items():
        if paths := sorted(directory.glob(pattern)):
            shards = (read_weight_file(path, reader) for path in paths)
            return {name: tensor for shard in shards for name, tensor in shard.items()}
    raise ModelError(f"{directory} has no weight file; expected one of {', '.join(_READERS)}")


def read_weight_file(path: Path, reader: Callable[[Path], Tensors]) -> Tensors:
    """Return `reader(path)` with bfloat16 converted to float32, or raise a CorruptFileError."""
    try:
        tensors = reader(path)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A corrupt file can raise any exception.
        raise CorruptFileError(f"{path} cannot be read as weights: {error}") from None
    # NumPy has no bfloat16, so readers return its bits, the upper half of a float32, as uint16.
    for name, tensor in tensors.items():
        if tensor.dtype == np.uint16:
            tensors[name] = (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensors


def _read_safetensors(path: Path) -> Tensors:
    return {
        name: np.frombuffer(view["data"], _SAFETENSORS_DTYPES[view["dtype"]]).reshape(view["shape"])
        for name, view in safetensors.deserialize(path.read_bytes())
        if not name.endswith("_ids")
    }


_READERS = {
    WEIGHTS_FILE: _read_safetensors,
    "model-*-of-*.safetensors": _read_safetensors,
    "model_state*.pdparams": read_paddle_pickle,
    "pytorch_model*.bin": read_torch_pickle,
}
