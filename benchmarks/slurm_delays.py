"""The plugin with which slurm.py slows a run, through files in the working directory."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ernie_mt import Trainer


def add_delay(function: Callable[..., Any], path: Path, is_repeated: bool) -> Callable[..., Any]:
    """Return a `function` that first sleeps for the seconds in `path`, if that exists."""

    def call_function(*arguments: Any) -> Any:
        with suppress(FileNotFoundError):
            seconds = float(path.read_text())
            if not is_repeated:
                path.unlink()
            time.sleep(seconds)
        return function(*arguments)

    return call_function


Trainer.train_step = add_delay(Trainer.train_step, Path("step_delay"), is_repeated=True)
os.fsync = add_delay(os.fsync, Path("disk_delay"), is_repeated=False)
