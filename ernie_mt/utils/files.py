"""Reads text and JSON files, and writes JSON files."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from ernie_mt.utils.errors import ConfigError, DataError, InputError, ModelError

PathLike = str | os.PathLike[str]
Lines = Iterable[tuple[int, str]]

DEFAULT_ENCODING = "utf-8-sig"
MAX_DOCUMENT_CHARACTERS = 100_000_000
MAX_NESTING = 64  # In a JSON or YAML file.
# With "surrogateescape", a byte that does not decode arrives as a lone surrogate.
INVALID_CHARACTERS = re.compile("[\x00\ud800-\udfff]")
_COMPRESSION_SUFFIXES = {".gz", ".bz2", ".xz", ".zst"}


def read_lines(
    path: Path,
    encoding: str = DEFAULT_ENCODING,
    on_position: Callable[[int], None] | None = None,
    newline: str | None = None,
) -> Iterator[tuple[int, str]]:
    """Yield the number (from 1) and text of each line of `path`, which may be compressed.

    `on_position` is called periodically with the bytes read so far. `newline` is as in `open`.
    """
    line_number = 0
    with path.open("rb") as raw:
        try:
            with xopen(
                raw, "rt", encoding=encoding, errors="surrogateescape", newline=newline, threads=0
            ) as text:
                while line := text.readline(MAX_DOCUMENT_CHARACTERS + 1):
                    line_number += 1
                    if INVALID_CHARACTERS.search(line):
                        raise UnicodeError
                    if len(line) > MAX_DOCUMENT_CHARACTERS:
                        raise ValueError(f"longer than {MAX_DOCUMENT_CHARACTERS:,} characters")
                    if on_position and line_number % 64 == 0:
                        on_position(raw.tell())
                    yield line_number, line.removesuffix("\n")
        except UnicodeError:
            raise DataError(
                f"{path}, line {max(line_number, 1)}: not {encoding.removesuffix('-sig')} text (an "
                "invalid or NUL byte); save it as UTF-8, or name a corpus's encoding with "
                "--encoding (gbk, utf-16, ...)"
            ) from None
        except Exception as error:  # Each compression library has its own exception type.
            raise DataError(f"{path}: cannot be read past line {line_number}: {error}") from None


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring a compression suffix."""
    path = Path(path.name.lower())
    return path.with_suffix("").suffix if path.suffix in _COMPRESSION_SUFFIXES else path.suffix


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`, without a final newline."""
    return "\n".join(line for _, line in read_lines(path))


def read_json(path: Path) -> Any:
    """Return the JSON value in `path`, or raise a ConfigError that names the line."""
    try:
        return check_nesting(json.loads(read_text(path)), path)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise make_nesting_error(path) from None


def check_nesting(values: Any, path: Path, max_count: float = math.inf) -> Any:
    """Return the `values` read from `path`, if within `MAX_NESTING` levels and `max_count` values.

    YAML aliases can expand a few lines into any number of values.
    """
    level, count = [values], 0
    for _ in range(MAX_NESTING + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return values
        if (count := count + sum(map(len, containers))) > max_count:
            raise ConfigError(f"{path} holds over {max_count:,} values; is it the right file?")
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise make_nesting_error(path)


def make_nesting_error(path: Path) -> ConfigError:
    """Return the error for a file that exceeds `MAX_NESTING`."""
    return ConfigError(f"{path} nests over {MAX_NESTING} levels deep; is it the right file?")


def write_json(path: Path, values: Any) -> None:
    """Write `values` in the exact formatting by which `outputs.ownership` detects an export."""
    path.write_text(json.dumps(values, indent=1) + "\n")


def write_versioned_json(path: Path, version: int, values: dict[str, Any]) -> None:
    """Write `values` as a JSON object whose first key is `format_version`."""
    text = json.dumps({"format_version": version, **values}, indent=1, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def read_versioned_json(
    path: Path, version: int, error_type: type[InputError] = ModelError
) -> dict[str, Any]:
    """Return the other keys of a file of format_version 1 to `version`, or raise `error_type`."""
    values = read_json(path)
    actual = values.pop("format_version", None) if isinstance(values, dict) else None
    if actual is None:
        raise error_type(
            f"{path} has no format_version, so ernie-mt did not write it; see `import`"
        )
    if actual not in range(1, version + 1):
        raise error_type(f"{path} has format_version {actual}, not {version}; upgrade ernie-mt")
    return values


def hash_file(path: Path, digest: Any) -> Any:
    """Update the `hashlib` object `digest` with the bytes of `path`, and return it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest)
