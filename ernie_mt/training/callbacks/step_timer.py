"""Has the watchdog time the steps, but not validation, checkpoints or the user's callbacks."""

import math
import time

from ernie_mt.distributed.watchdog import Watchdog
from ernie_mt.training.callback import Callback
from ernie_mt.training.trainer import Trainer


class StepTimerPause(Callback):
    """Runs after the loggers, which wait for the step, and before all other callbacks."""

    def on_step_end(self, trainer: Trainer) -> None:
        if watchdog := trainer.process_group.watchdog:
            watchdog.pause_step_timer()


class StepTimerStart(Callback):
    """Runs last. A step is timed if the one before it took less than half the timeout."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._last_step_time = watchdog, -math.inf

    def on_step_end(self, trainer: Trainer) -> None:
        now = time.monotonic()
        if now - self._last_step_time < self._watchdog.timeout / 2:
            self._watchdog.restart_step_timer()
        self._last_step_time = now
