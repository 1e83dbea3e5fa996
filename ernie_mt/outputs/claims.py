"""Locks a command's `--out`, and checks that writing there loses nothing."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ernie_mt.outputs.locking import LOCK_FILE, lock_output
from ernie_mt.outputs.ownership import (
    OutputKind,
    detect_kind,
    get_manifest_path,
    is_owned_file,
    list_foreign_files,
    list_owned_files,
    write_manifest,
)
from ernie_mt.outputs.staging import (
    reject_foreign_files,
    remove_partials,
    stage_directory,
    write_file_atomically,
)
from ernie_mt.utils.errors import OutputError
from ernie_mt.utils.files import PathLike

Inputs = Iterable[PathLike | None]

_NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def claim_directory(
    directory: Path, kind: OutputKind, overwrite: bool, inputs: Inputs = (), shared: bool = False
) -> Iterator[None]:
    """Lock `directory` for writing a `kind`, or raise an OutputError before anything changes.

    Args:
        overwrite: Whether the directory may hold files, an earlier `kind` among them.
        inputs: The command's input paths, none of which may be replaced.
        shared: Whether other jobs of the same command hold the lock too.
    """
    if directory.exists() and not directory.is_dir():
        raise OutputError(f"{directory} is a file; give a directory to --out")
    with lock_output(directory, directory / LOCK_FILE, shared), report_full_disk(directory):
        reject_own_inputs(list_owned_files(directory, kind), inputs)
        if (existing_kind := detect_kind(directory)) not in (None, kind):
            raise OutputError(
                f"{directory} holds another kind of output ({existing_kind}), which is never "
                "replaced, even with --overwrite; choose another --out"
            )
        reject_foreign_files(list_foreign_files(directory, kind), kind)
        entries = (path for path in directory.iterdir() if path.name != LOCK_FILE)
        if not overwrite and any(path.suffix != ".partial" for path in entries):
            raise OutputError(
                f"{directory} is not empty; choose another --out, or pass --overwrite"
            )
        if not shared:
            remove_partials(directory)
            remove_partials(directory.resolve().parent, directory.resolve().name)
        yield


@contextmanager
def stage_output(
    directory: PathLike, kind: OutputKind, overwrite: bool, inputs: Inputs = ()
) -> Iterator[Path]:
    """`claim_directory`, and within it `stage_directory`."""
    with (
        claim_directory(Path(directory), kind, overwrite, inputs),
        stage_directory(Path(directory), kind) as staged,
    ):
        yield staged


@contextmanager
def open_output_file(
    path: Path, kind: OutputKind, overwrite: bool, inputs: Inputs = ()
) -> Iterator[BinaryIO]:
    """Yield a file that becomes `path` on success. The parameters are as for `claim_directory`."""
    if path.exists() and not path.is_file():
        raise OutputError(f"{path} is not a regular file; give a file's path to --out")
    with lock_output(path, path.with_name(f".{path.name}{LOCK_FILE}")), report_full_disk(path):
        if os.path.lexists(path):
            reject_own_inputs([path], (item for item in inputs if item and Path(item).is_file()))
            reject_foreign_files([] if is_owned_file(path, kind) else [path], kind)
            if not overwrite:
                raise OutputError(f"{path} exists; choose another --out, or pass --overwrite")
        remove_partials(path.parent, path.name)
        with write_file_atomically(path) as file:
            yield file
        write_manifest(get_manifest_path(path), kind, {path.name: path})


def reject_own_inputs(replaced_files: Iterable[Path], inputs: Inputs) -> None:
    """Raise an OutputError if an input is one of `replaced_files`, or the directory of one."""
    input_paths = {Path(path).resolve() for path in inputs if path}
    for file in replaced_files:
        for path in input_paths & {file.resolve(), file.parent.resolve()}:
            raise OutputError(
                f"writing to --out would replace {path}, which is an input of this command; "
                "choose another --out"
            )


@contextmanager
def report_full_disk(output: Path) -> Iterator[None]:
    """Convert an `OSError` for lack of space to an `OutputError` that names `output`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRORS:
            raise
        raise OutputError(
            f"cannot write {error.filename or output}: {error.strerror}; free some space and "
            "repeat the command, or choose another --out"
        ) from None
