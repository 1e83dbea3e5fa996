"""Decides when to validate."""

from ernie_mt.run_config.configs import EvaluationConfig
from ernie_mt.training.callback import Callback
from ernie_mt.training.trainer import Trainer


class Validator(Callback):
    """Validates at the configured interval, at the end of each stage, and perhaps at step 0."""

    def __init__(self, config: EvaluationConfig) -> None:
        self._config = config

    def on_train_begin(self, trainer: Trainer) -> None:
        if self._config.at_start and trainer.state.step == 0:
            trainer.evaluate()

    def on_step_end(self, trainer: Trainer) -> None:
        is_stage_end = trainer.state.step in trainer.config.data.stage_ends
        if is_stage_end or trainer.is_due(self._config.interval):
            trainer.evaluate()
