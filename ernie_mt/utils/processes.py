"""This process's rank, memory allocator, scheduling policy and signal handling."""

import ctypes
import json
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_THREAD_HEAP_BYTES = 64 << 20


class RankInfo(NamedTuple):
    """This process's position in a distributed job. The defaults describe a single process."""

    rank: int = 0
    world_size: int = 1  # The world size.
    local_size: int = 1  # The number of ranks on this node.
    node_count: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """Read the environment variables of Paddle's launcher, where they are set."""
        names = ("TRAINER_ID", "TRAINERS_NUM", "LOCAL_SIZE", "NNODES")
        defaults = zip(names, cls(), strict=True)
        return cls(*(int(os.environ.get(f"PADDLE_{name}", default)) for name, default in defaults))

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0


def remove_environment_dumps() -> None:
    """Delete the launcher's copies of this rank's environment, which include any secrets."""
    if not (backup := os.environ.pop("PADDLE_BACKUP_ENV_PATH", None)):
        return
    # Only the backup has the variables that are too long to pass to a new process.
    with suppress(FileNotFoundError):
        for name, value in json.loads(Path(backup).read_bytes()).items():
            os.environ.setdefault(name, value)
    log_directory, pod = Path(backup).parent, os.environ.get("POD_NAME")
    dumps = [Path(backup), *log_directory.glob("envlog.*"), *log_directory.glob(f"*.{pod}.log")]
    for path in dumps:
        path.unlink(missing_ok=True)


def get_failure_path(suffix: str) -> Path:
    """Return a path in the launcher's log directory at which this rank can record an error."""
    # With the launcher's process ID, as earlier jobs may have used the same directory.
    return Path(os.environ.get("PADDLE_LOG_DIR", os.devnull), f"failure.{os.getppid()}.{suffix}")


def retain_freed_memory() -> None:
    """Make glibc reuse freed memory; by default it maps each large tensor, causing page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)  # Or a thread's heap is unmapped when empty.


@contextmanager
def use_batch_scheduling() -> Iterator[None]:
    """Give threads started in this context SCHED_BATCH, so that waking them preempts no other."""
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # Some sandboxes support only one policy.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def exit_with_parent() -> None:
    """Get SIGKILL when the parent exits, as an orphan would hold the run directory's lock."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Yield a list to which SIGTERM and SIGINT are appended, instead of being handled."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in STOP_SIGNALS
        if is_main_thread
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def count_compute_cores(threads: int | None) -> int:
    """Return `threads`, or else the number of physical cores per local rank."""
    import loky  # Here, as --help has no use for it.

    local_size = RankInfo.from_environment().local_size
    return threads or max(loky.cpu_count(only_physical_cores=True) // local_size, 1)
