"""The setup and error reporting of a process that Paddle's launcher has started."""

import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ernie_mt.distributed.process_group import RankLostError
from ernie_mt.utils.errors import InputError, JobError, Stopped, format_error
from ernie_mt.utils.processes import (
    STOP_SIGNALS,
    RankInfo,
    exit_with_parent,
    get_failure_path,
    remove_environment_dumps,
)

# By name, subclasses first. A plugin's own subclass is reported as its base among these.
_INPUT_ERRORS = {
    error_type.__name__: error_type
    for error_type in (*InputError.__subclasses__(), InputError)
    if error_type.__module__ == InputError.__module__
}


@contextmanager
def enter_rank() -> Iterator[RankInfo]:
    """Yield this process's rank. Under the launcher, record an error for `read_rank_failure`.

    The launcher shows only one failed rank's log, so a rank that loses contact with another raises
    the error that the other has recorded.
    """
    rank_info, log_directory = RankInfo.from_environment(), os.environ.get("PADDLE_LOG_DIR")
    if not log_directory:
        yield rank_info
        return
    exit_with_parent()
    remove_environment_dumps()
    try:
        yield rank_info
    except RankLostError as error:
        raise read_rank_failure(Path(log_directory), get_failure_path("*").name) or error from None
    except Stopped:
        # The launcher repeats its signal, which must not interrupt the exit.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise
    except Exception as error:
        type_name, message = _serialize_error(error)
        with suppress(OSError):
            path = get_failure_path(f"{rank_info.rank}.{type_name}")
            path.write_text(f"rank {rank_info.rank}: {message}", encoding="utf-8", errors="replace")
        raise


def read_rank_failure(log_directory: Path, pattern: str = "failure.*") -> Exception | None:
    """Return the error that a rank on this node recorded in the launcher's `log_directory`.

    An InputError keeps its subclass, an OSError becomes an InputError, and any other error becomes
    a JobError with the traceback. The glob `pattern` selects the job's files.
    """
    for path in sorted(log_directory.glob(pattern)):
        error_type = _INPUT_ERRORS.get(path.suffix.removeprefix("."), JobError)
        return error_type(path.read_text(encoding="utf-8"))
    return None


def _serialize_error(error: Exception) -> tuple[str, str]:
    """Return the name of the type that `error` is reported as, and its message."""
    if not isinstance(error, InputError | OSError):
        return JobError.__name__, "".join(traceback.format_exception(error))
    names = (name for name, error_type in _INPUT_ERRORS.items() if isinstance(error, error_type))
    return next(names, InputError.__name__), format_error(error)
