"""The `ernie-mt` entry point: parses the arguments, runs the command and prints its result."""

import gc
import io
import json
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Any

from ernie_mt.cli.commands import build_parser
from ernie_mt.utils.console import escape_control_characters, flush_stream
from ernie_mt.utils.errors import InputError, JobError, Stopped, format_error
from ernie_mt.utils.processes import remove_environment_dumps

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default `sys.argv`), and return the exit status."""
    gc.set_threshold(100_000)  # Importing Paddle and building graphs create long-lived objects.
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode all characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    remove_environment_dumps()
    try:
        try:
            return _run_command(vars(build_parser().parse_args(argv)))
        finally:
            flush_stream(sys.stdout)
    except BrokenPipeError:  # As under `| head`.
        return 128 + signal.SIGPIPE
    except (InputError, OSError, JobError) as error:
        logger.error(f"error: {format_error(error)}")
        return 1 if isinstance(error, JobError) else 2
    except Stopped as stop:
        logger.warning(str(stop))
        return 128 + stop.signal
    except KeyboardInterrupt:
        logger.warning("Interrupted")
        return 130


def _run_command(arguments: dict[str, Any]) -> int:
    as_json, run, format_result = (arguments.pop(key) for key in ("json", "run", "format_result"))
    if not (as_json or format_result):
        arguments["write"] = lambda line: print(escape_control_characters(line))
    result = run(**arguments)
    view = format_result and (json.dumps(result) if as_json else format_result(result))
    if isinstance(view, str):
        print(escape_control_characters(view))
    elif view:
        from rich.console import Console  # Here, as --help has no use for it.

        console = Console(soft_wrap=True)
        with console.capture() as capture:
            console.print(view)
        print(capture.get(), end="")
    return 0 if result.get("ok", True) else 1
