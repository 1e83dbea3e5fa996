"""An advisory lock on an output, which the system releases however the process ends."""

import fcntl
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ernie_mt.utils.errors import OutputError

logger = logging.getLogger(__name__)

LOCK_FILE = ".lock"
_HOLDER = re.compile(r"process \d+ on \S*")
_HOLDER_BYTES = 300


@contextmanager
def lock_output(output: Path, lock_path: Path, shared: bool = False) -> Iterator[None]:
    """Hold `lock_path`, or raise an OutputError that names its holder.

    The lock file and its parent directories are created, and on exit removed where this leaves
    them empty. A `lock_path` with other content is locked but not modified.
    """
    new_directories = [parent for parent in lock_path.parents if not parent.exists()]
    try:
        descriptor, is_owned = _acquire_lock(output, lock_path, shared)
        try:
            yield
        finally:
            if is_owned and _try_lock(descriptor, fcntl.LOCK_EX) is not False:
                lock_path.unlink(missing_ok=True)
            os.close(descriptor)
    finally:
        with suppress(OSError):
            for directory in new_directories:
                directory.rmdir()


def _acquire_lock(output: Path, lock_path: Path, shared: bool) -> tuple[int, bool]:
    """Return the locked descriptor, and whether the file is ernie-mt's."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not lock_path.exists()
    descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
    acquired = _try_lock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    holder = _HOLDER.fullmatch(os.read(descriptor, _HOLDER_BYTES).decode(errors="replace"))
    if acquired is False:
        os.close(descriptor)
        name = holder[0] if holder else "another process"
        raise OutputError(f"{output} is in use by {name}; choose another --out")
    if not os.fstat(descriptor).st_nlink:  # The previous holder removed it meanwhile.
        os.close(descriptor)
        return _acquire_lock(output, lock_path, shared)
    if acquired is None:
        logger.warning(
            f"The file system of {output} has no locks; run no other command that writes there"
        )
    if is_owned := is_new or bool(holder):
        text = f"process {os.getpid()} on {socket.gethostname()}".encode()
        with suppress(OSError):  # A full disk is reported by the write that matters.
            os.ftruncate(descriptor, os.pwrite(descriptor, text, 0))
    return descriptor, is_owned


def _try_lock(descriptor: int, operation: int) -> bool | None:
    """Return None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
