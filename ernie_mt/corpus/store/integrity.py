"""Verifies a corpus's arrays: small ones when they are opened, large ones as they are read."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ernie_mt.utils.errors import CorruptFileError

BLOCK_BYTES = 1 << 14  # Part of the stored format.
MAX_EAGER_BYTES = 1 << 26

# Whether an array's elements from `start` up to `stop`, which lie on block boundaries, are valid.
Validator = Callable[[int, int], bool]


def create_corruption_error(path: Path, cause: str) -> CorruptFileError:
    """Return the error for the damaged file or directory `path` of a corpus."""
    return CorruptFileError(
        f"{path} is damaged: {cause}; restore the corpus, or delete it and prepare it again"
    )


def iterate_checksums(path: Path, start_byte: int = 0) -> Iterator[int]:
    """Yield the CRC-32 of each block of `path`, from `start_byte` on."""
    with path.open("rb") as file:
        file.seek(start_byte)
        yield from map(zlib.crc32, iter(partial(file.read, BLOCK_BYTES), b""))


def guard_with_checksums(path: Path, array: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """Return `array`, or a proxy for it, such that no read returns a damaged element."""
    cause = "{} do not match their checksum in checksums.bin"
    block_length = BLOCK_BYTES // array.itemsize
    if array.nbytes <= MAX_EAGER_BYTES:
        # Reading the file, unlike reading the map, leaves no pages resident.
        mismatches = np.flatnonzero(np.fromiter(iterate_checksums(path), np.uint32) != checksums)
        if len(mismatches):
            raise _create_block_error(path, array, mismatches.item(0), cause)
        return array

    def is_valid(start: int, stop: int) -> bool:
        return zlib.crc32(array[start:stop].data) == checksums.item(start // block_length)

    return cast(np.ndarray, VerifiedArray(path, array, is_valid, cause))


def guard_with_validator(path: Path, array: np.ndarray, is_valid: Validator) -> np.ndarray:
    """As `guard_with_checksums`, for an array that has only constraints on its values."""
    return cast(np.ndarray, VerifiedArray(path, array, is_valid, "{} hold impossible values"))


def _create_block_error(path: Path, array: np.ndarray, block: int, cause: str) -> CorruptFileError:
    last_byte = min((block + 1) * BLOCK_BYTES, array.nbytes) - 1
    return create_corruption_error(
        path, cause.format(f"bytes {block * BLOCK_BYTES:,} to {last_byte:,}")
    )


class VerifiedArray(NDArrayOperatorsMixin):
    """A read-only, one-dimensional array that verifies each block on its first read.

    Indexing, `item`, `take` and `searchsorted` verify what they read; any other use verifies all.
    """

    def __init__(self, path: Path, array: np.ndarray, is_valid: Validator, cause: str) -> None:
        self._path, self._array, self._is_valid, self._cause = path, array, is_valid, cause
        self._length, self._block_length = len(array), BLOCK_BYTES // array.itemsize
        self._verified = np.zeros(-(-self._length // self._block_length), bool)
        self._verified_view = self._verified.data  # Faster than NumPy for one element.
        self.dtype, self.shape, self.size = array.dtype, array.shape, array.size

    def __len__(self) -> int:
        return self._length

    def item(self, index: int) -> Any:
        value = self._array.item(index)
        if not self._verified_view[block := index % self._length // self._block_length]:
            self._verify_block(block)
        return value

    def __getitem__(self, key: Any) -> Any:
        values = self._array[key]
        if isinstance(key, slice):
            start, stop, step = key.indices(self._length)
            if step < 0:
                start, stop = stop + 1, start + 1
            for block in range(start // self._block_length, -(-stop // self._block_length)):
                if not self._verified_view[block]:
                    self._verify_block(block)
        elif isinstance(key, int | np.integer):
            self.item(int(key))
        elif (indices := np.asarray(key)).dtype.kind in "iu":
            self._verify_indices(indices.astype(np.int64, copy=False), "wrap")
        else:
            self[:]
        return values

    def take(self, indices: Any, mode: Literal["raise", "wrap", "clip"] = "raise") -> Any:
        values = self._array.take(indices, mode=mode)
        self._verify_indices(np.asarray(indices, np.int64), mode)
        return values

    def searchsorted(self, values: Any, side: Literal["left", "right"] = "left") -> Any:
        # If the result's two neighbours are intact, it is correct whatever else the search read.
        indices = self._array.searchsorted(values, side)
        if indices.ndim:
            self._verify_indices(np.append(indices - 1, indices), "clip")
        else:
            self.item(max(int(indices) - 1, 0))
            self.item(min(int(indices), self._length - 1))
        return indices

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (value[:] if isinstance(value, VerifiedArray) else value for value in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[:], name)

    def _verify_indices(self, indices: np.ndarray, mode: str) -> None:
        indices = indices.ravel()
        if len(indices) and not 0 <= indices.min() <= indices.max() < self._length:
            is_clipped = mode == "clip"
            indices = indices.clip(0, self._length - 1) if is_clipped else indices % self._length
        blocks = indices // self._block_length
        if not (is_verified := self._verified[blocks]).all():
            for block in np.unique(blocks[~is_verified]).tolist():
                self._verify_block(block)

    def _verify_block(self, block: int) -> None:
        start = block * self._block_length
        if not self._is_valid(start, min(start + self._block_length, self._length)):
            raise _create_block_error(self._path, self._array, block, self._cause)
        self._verified_view[block] = True
