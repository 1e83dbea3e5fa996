"""Writes texts and records that are passed in memory as JSON Lines, which every reader takes."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ernie_mt.utils.errors import DataError

logger = logging.getLogger(__name__)

_PATH_LIKE = re.compile(r"[!-~]{1,1000}|.{1,1000}\.[a-z]\w{0,7}")
_SAMPLED_ITEMS = 100
_MIN_TEXT_CHARACTERS = 100  # In all. Fewer, without a sentence end, are mistyped paths.
_SENTENCE_ENDS = tuple(".!?。！？")
_TUPLE_COLUMNS = {2: ("text", "label"), 3: ("text_a", "text_b", "label")}


@contextmanager
def write_in_memory_data(arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield replacements for those `arguments` that are data, or an iterator of paths.

    Data is an iterable of texts, of mappings or of (text, label) tuples, or a DataFrame. It is
    replaced by the `Path` of a temporary file, named after the argument and its content's digest.
    An iterator of paths, which cannot be read twice, is replaced by a list.
    """
    with TemporaryDirectory() as directory:
        replacements: dict[str, Any] = {}
        for name, value in arguments.items():
            if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
                continue
            items = _iterate_items(value)
            sample = list(islice(items, _SAMPLED_ITEMS))
            if not _are_paths(sample):
                replacements[name] = _write_records(chain(sample, items), name, Path(directory))
            elif items is value:
                replacements[name] = [*sample, *items]
        yield replacements


def write_in_memory_corpora(settings: Mapping[str, Any]) -> AbstractContextManager[dict[str, Any]]:
    """Apply `write_in_memory_data` to `corpus` and `valid_corpus` in `settings`."""
    return write_in_memory_data({name: settings.get(name) for name in ("corpus", "valid_corpus")})


def _iterate_items(data: Any) -> Iterator[Any]:
    # Iterating over a DataFrame yields its column names.
    return iter(data.to_dict("records") if hasattr(data, "columns") else data)


def _are_paths(items: list[Any]) -> bool:
    if not all(isinstance(item, str) for item in items):
        return any(isinstance(item, os.PathLike) for item in items)
    path_count = sum(map(_is_path_like, items))
    is_prose = sum(map(len, items)) >= _MIN_TEXT_CHARACTERS or any(
        item.endswith(_SENTENCE_ENDS) for item in items
    )
    return 2 * path_count >= len(items) or not is_prose


def _is_path_like(text: str) -> bool:
    """Also true of a pattern or a mistyped path whose first component exists."""
    first_component = os.path.expanduser(text.partition("/")[0] or text[:1])  # noqa: PTH111
    # Path.exists raises an error for a long text.
    return bool(_PATH_LIKE.fullmatch(text)) or os.path.exists(first_component)  # noqa: PTH110


def _write_records(items: Iterable[Any], name: str, directory: Path) -> Path:
    path, digest = directory / name, hashlib.sha256()
    with path.open("wb") as file:
        for count, item in enumerate(items, 1):
            record = _convert_item(item, f"{name}, item {count}")
            line = f"{json.dumps(record, default=_convert_value)}\n".encode()
            digest.update(line)
            file.write(line)
    logger.info(f"Reading {count:,} record(s) of {name} from memory")
    return path.rename(directory / f"{name}.{digest.hexdigest()[:16]}.jsonl")


def _convert_item(item: Any, location: str) -> dict[str, Any]:
    item = item._asdict() if hasattr(item, "_asdict") else item
    if hasattr(item, "items"):  # A mapping, or a row of a DataFrame.
        return {str(key): value for key, value in item.items()}
    if isinstance(item, tuple | list) and len(item) in _TUPLE_COLUMNS:
        return dict(zip(_TUPLE_COLUMNS[len(item)], item, strict=True))
    if isinstance(item, str | float | None):  # Pandas marks a missing text with NaN.
        return {"text": item}
    raise DataError(f"{location} has the type {type(item).__name__}; expected a text or a dict")


def _convert_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if str(value) in ("<NA>", "NaT") else str(value)  # Pandas' missing values.
