"""The rows of a Parquet file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ernie_mt.utils.errors import DataError

PARQUET_SUFFIX = ".parquet"
_BATCH_ROWS = 256


def iterate_parquet_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number, from 1, and its values by column name."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise DataError(
            f"{path}: reading Parquet needs pyarrow; run `pip install pyarrow`"
        ) from None
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{path}: cannot be read as Parquet: {error}") from None


def read_label_names(path: Path, column: str) -> list[str]:
    """Return the ClassLabel names that Hugging Face `datasets` stores for `column`, if any."""
    from pyarrow import parquet

    metadata = parquet.read_schema(path).metadata or {}
    try:
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    except (LookupError, ValueError, TypeError, AttributeError):
        return []
