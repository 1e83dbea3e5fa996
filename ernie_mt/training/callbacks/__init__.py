"""The callbacks that every run has."""

from ernie_mt.run_config.configs import RunConfig
from ernie_mt.training.callback import Callback
from ernie_mt.training.callbacks.checkpoints import BestModelSelector, Checkpointer
from ernie_mt.training.callbacks.console import ConsoleLogger
from ernie_mt.training.callbacks.metric_logger import MetricLogger
from ernie_mt.training.callbacks.step_timer import StepTimerPause
from ernie_mt.training.callbacks.validation import Validator


def build_default_callbacks(config: RunConfig) -> list[Callback]:
    """Return them in the order in which their hooks must run."""
    callbacks = [MetricLogger(config.logging), ConsoleLogger(), StepTimerPause()]
    callbacks.append(Validator(config.evaluation))
    if metric := config.evaluation.best_metric:
        callbacks.append(BestModelSelector(metric, config.evaluation.early_stopping))
    return [*callbacks, Checkpointer(config.checkpointing)]
