"""The arrays of a prepared corpus, and `corpus.json`, which describes them."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from ernie_mt.corpus.store.integrity import create_corruption_error
from ernie_mt.utils.errors import DataError, parse_config
from ernie_mt.utils.files import read_json, read_versioned_json, write_versioned_json

FORMAT_VERSION = 2
TITLE = "title"
NO_LABEL = -1
# With "tokens" before them, these make up the corpus's digest, in this order.
CONTENT_DTYPES = {
    **{"flags": "u1", "sentences": "<i8", "documents": "<i8", "hashes": "<u8"},
    **{"candidates": "<i8", "counts": "<i8"},
    **{"field_ends": "<i8", "values": "u1", "value_ends": "<i8"},
    **{"labels": "<i4", "segment_ids": "u1", "whole_word_probs": "<f4"},
    **{"scores": "<f4", "tags": "<i4"},
}
# Outside the digest, which is therefore the same in every format_version.
DERIVED_DTYPES = {"sketches": "<u4", "validation": "<i8", "held_out": "<i8", "checksums": "<u4"}
# The arrays of offsets, and what they point into.
OFFSET_TARGETS = {
    "sentences": "tokens",
    "documents": "sentences",
    "field_ends": "field_tokens",
    "value_ends": "values",
}
_REQUIRED_ARRAYS = {"tokens", "flags", "sentences", "documents", "hashes", "counts"}


class RecordKind(NamedTuple):
    """A record's label and its number of segments."""

    label: int
    segment_count: int


class StoredArray(BaseModel):
    """The dtype and element count of a .bin file."""

    dtype: Literal["u1", "<u2", "<u4", "<u8", "<i4", "<i8", "<f4"]
    length: int


class CorpusInfo(BaseModel):
    """What `corpus.json` holds."""

    digest: str
    text_digest: str  # Of hashes.bin alone, so independent of titles and kept fields.
    vocabulary_digest: str
    tokenizer_digest: str | None = None  # Of the file. Absent in format_version 1.
    source: str | None  # `Source.compute_digest`, in a run's cache.
    arrays: dict[str, StoredArray]  # Empty ones are omitted.
    text_fields: list[str] = [TITLE]
    field_names: list[str] = []
    max_segments: int = 0
    record_kinds: list[tuple[RecordKind, str]] = []


def combine_digests(digests: Iterable[Any]) -> str:
    """Return the SHA-256 of the concatenated `digests`, which are hashlib objects."""
    return hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()


def write_info(path: Path, values: dict[str, Any]) -> None:
    """Write `values`, the fields of `CorpusInfo`, as `corpus.json`, with their checksum."""
    write_versioned_json(path, FORMAT_VERSION, values | {"checksum": _compute_checksum(values)})


def read_info(path: Path) -> tuple[int, CorpusInfo]:
    """Return the format_version and the verified contents of `corpus.json`."""
    values = read_json(path)
    is_version_1 = isinstance(values, dict) and values.get("format_version") == 1
    version = 1 if is_version_1 else FORMAT_VERSION
    values = read_versioned_json(path, version, DataError)
    checksum = values.pop("checksum", None)
    if checksum != (None if is_version_1 else _compute_checksum(values)):
        raise create_corruption_error(path, "its contents do not match its checksum")
    info = parse_config(CorpusInfo, values, str(path))
    dtypes = {name: [dtype] for name, dtype in (CONTENT_DTYPES | DERIVED_DTYPES).items()}
    dtypes["tokens"] = ["<u2", "<u4"]
    if (
        values.keys() - CorpusInfo.model_fields.keys()
        or _REQUIRED_ARRAYS - info.arrays.keys()
        or any(array.dtype not in dtypes.get(name, []) for name, array in info.arrays.items())
    ):
        raise create_corruption_error(path, "it has an unknown key or dtype, or lacks an array")
    return version, info


def _compute_checksum(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
