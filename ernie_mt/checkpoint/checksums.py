"""Writes and verifies a directory's `checksums.json`."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ernie_mt.outputs.ownership import CHECKSUMS_FILE
from ernie_mt.utils.errors import InputError
from ernie_mt.utils.files import hash_file, read_versioned_json, write_versioned_json

FORMAT_VERSION = 1


def compute_checksums(paths: Iterable[Path]) -> dict[str, str]:
    """Return the SHA-256 of each of `paths`, by file name."""
    return {path.name: hash_file(path, hashlib.sha256()).hexdigest() for path in paths}


def write_checksums(directory: Path, checksums: dict[str, str]) -> None:
    """Write a result of `compute_checksums` to `directory`."""
    write_versioned_json(directory / CHECKSUMS_FILE, FORMAT_VERSION, {"sha256": checksums})


def find_checksum_error(directory: Path, file_name: str | None = None) -> str | None:
    """Describe the first missing or corrupt file in `directory`, or check only `file_name`."""
    try:
        expected = read_versioned_json(directory / CHECKSUMS_FILE, FORMAT_VERSION).get("sha256")
    except (InputError, FileNotFoundError):
        expected = None
    if not isinstance(expected, dict) or not expected:
        return f"{CHECKSUMS_FILE} is missing or unreadable"
    for name in [file_name] if file_name else expected:
        path = directory / Path(name).name
        if not path.is_file():
            return f"{name} is missing"
        if compute_checksums([path])[path.name] != expected.get(name):
            return f"{name} does not match its checksum"
    return None
