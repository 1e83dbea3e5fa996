"""Log messages and progress on stderr: a live bar on a terminal, plain lines anywhere else."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

PROGRESS_INTERVAL_SECONDS = 10
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

logger = logging.getLogger(__name__)


class ConsoleHandler(logging.Handler):
    """Prints to the current stderr, unless a handler of the root logger already does."""

    def emit(self, record: logging.LogRecord) -> None:
        # In the record itself, as the root logger's handlers get it next.
        record.msg, record.args = escape_control_characters(record.getMessage()), None
        streams = (getattr(handler, "stream", None) for handler in logging.getLogger().handlers)
        if not any(stream in (sys.stderr, sys.stdout) for stream in streams):
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            write_stderr(f"{prefix}{record.msg}\n")


def configure_logging() -> None:
    """Make the `ernie_mt` logger print INFO messages, unless the caller has set its level."""
    package_logger = logging.getLogger("ernie_mt")
    package_logger.addHandler(ConsoleHandler())
    package_logger.setLevel(package_logger.level or logging.INFO)


def escape_control_characters(text: str) -> str:
    """Return `text` such that a terminal cannot interpret any of it as an escape code."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def write_stderr(text: str) -> None:
    """Write `text`, ignoring errors: a closed pipe or terminal must not end a training run."""
    with suppress(OSError):
        try:
            sys.stderr.write(text)
        finally:
            flush_stream(sys.stderr)


def flush_stream(stream: TextIO) -> None:
    """On failure, redirect `stream` to the null device, so that the flush at exit succeeds."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def format_duration(seconds: float) -> str:
    """Return `seconds` as H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextmanager
def show_progress(title: str, total: int, start: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `update(completed, detail)`, where `completed` runs from `start` to `total`."""
    from rich.console import Console  # Here, as --help has no use for it.
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    start_time = last_log_time = time.monotonic()
    is_live = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    bar = Progress(
        TextColumn(title, markup=False),
        BarColumn(bar_width=12),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=2,
        disable=not is_live,
    )
    bar_id = bar.add_task("", total=total, completed=start)

    def update_progress(completed: int, detail: str) -> None:
        nonlocal last_log_time
        now = time.monotonic()
        remaining_seconds = (now - start_time) * (total - completed) / max(completed - start, 1)
        detail += f", {format_duration(remaining_seconds)} left"
        if is_live:
            bar.update(bar_id, completed=completed, description=detail)
        elif now - last_log_time >= PROGRESS_INTERVAL_SECONDS or completed >= total:
            last_log_time = now
            logger.info(f"{title} {completed / max(total, 1):4.0%} {detail}")

    bar.start()
    try:
        yield update_progress
    finally:
        if is_live:
            bar.stop()
