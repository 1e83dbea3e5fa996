"""Atomic writes and removals. Work in progress has a hidden name that ends in `.partial`."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ernie_mt.outputs.ownership import (
    CONFIG_FILE,
    CORPUS_FILE,
    MANIFEST_FILE,
    OutputKind,
    list_foreign_files,
    list_owned_files,
    write_manifest,
)
from ernie_mt.utils.errors import OutputError

# Readers recognise a directory by these, so they are removed first and written last.
_MARKER_FILES = {CONFIG_FILE, CORPUS_FILE, "inference.json"}


@contextmanager
def write_file_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` on success. The caller must own `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = _make_staging_path(path)
    try:
        with staged.open("wb") as file:
            yield file
        sync_path(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    """Replace `path` with `text` in UTF-8."""
    with write_file_atomically(path) as file:
        file.write(text.encode())


@contextmanager
def stage_directory(directory: Path, kind: OutputKind) -> Iterator[Path]:
    """Yield an empty directory whose files, on success, replace the `kind` in `directory`.

    All files of the earlier output are removed, and all other files are preserved.
    """
    staged = create_staging_directory(directory)
    try:
        yield staged
        commit_directory(staged, directory, kind)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def create_staging_directory(directory: Path) -> Path:
    """Return an empty directory for `commit_directory`. The caller removes it after an error."""
    directory = directory.resolve()
    staged = _make_staging_path(directory / "output" if directory.exists() else directory)
    staged.mkdir(parents=True)
    return staged


def commit_directory(staged: Path, directory: Path, kind: OutputKind) -> None:
    """Replace the `kind` in `directory` with the files of `staged`, which is then removed."""
    directory = directory.resolve()
    if kind == OutputKind.EXPORT:
        write_manifest(staged / MANIFEST_FILE, kind, _list_files(staged))
    for path in [*staged.rglob("*"), staged]:
        sync_path(path)
    if directory.exists():
        _move_files(staged, directory, kind)
    else:
        staged.rename(directory)
    sync_path(staged.parent)
    shutil.rmtree(staged, ignore_errors=True)


def remove_output(directory: Path, kind: OutputKind) -> None:
    """Remove the files of `kind` from `directory`, and the directory if that empties it."""
    if directory.is_symlink():  # Its target belongs to another run.
        directory.unlink()
        return
    owned = list_owned_files(directory, kind)
    if set(owned) == set(directory.iterdir()):  # One rename, so a crash leaves no part of it.
        shutil.rmtree(directory.rename(_make_staging_path(directory)))
    else:
        remove_files(owned)


def remove_files(paths: Iterable[Path]) -> None:
    """Delete `paths`, starting with the files that mark an output as complete."""
    for path in sorted(paths, key=lambda path: path.name not in _MARKER_FILES):
        path.unlink()


def remove_partials(directory: Path, name: str | None = None) -> None:
    """Remove what a killed process had staged in `directory`, or only for its entry `name`."""
    stem = "*" if name is None else glob.escape(name)
    for path in directory.glob(f".{stem}.{'[0-9a-f]' * 8}.partial"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def reject_foreign_files(paths: Iterable[Path], kind: OutputKind) -> None:
    """Raise `OutputError` for the first of `paths`, which are not part of an output of `kind`."""
    for path in paths:
        raise OutputError(
            f"{path} is not part of an earlier {kind} by ernie-mt, or has been modified, so it is "
            "never replaced, even with --overwrite; move it, or choose another --out"
        )


def sync_path(path: Path) -> None:
    """Flush the file or directory `path` to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move_files(staged: Path, directory: Path, kind: OutputKind) -> None:
    """Only renames, so that the directory is incomplete for as short a time as possible."""
    new_files, old_files = _list_files(staged), list_owned_files(directory, kind)
    targets = (directory / name for name in new_files)
    collisions = [path for path in targets if os.path.lexists(path) and path not in old_files]
    reject_foreign_files([*list_foreign_files(directory, kind), *collisions], kind)
    for path in sorted(old_files, key=lambda path: path.name not in _MARKER_FILES):
        path.rename(_make_staging_path(staged / path.name))
    for name in sorted(new_files, key=lambda name: name in _MARKER_FILES):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        new_files[name].rename(directory / name)
    for subdirectory in {path.parent for path in old_files} - {directory}:
        with suppress(OSError):
            subdirectory.rmdir()


def _list_files(directory: Path) -> dict[str, Path]:
    files = filter(Path.is_file, sorted(directory.rglob("*")))
    return {path.relative_to(directory).as_posix(): path for path in files}


def _make_staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
