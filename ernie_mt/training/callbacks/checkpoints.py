"""Decides when to save, which checkpoints to keep, and which one is the run's model."""

import logging
import time
from pathlib import Path
from typing import Any

from ernie_mt.checkpoint.model_directory import ModelDirectory, write_model
from ernie_mt.run_config.configs import CheckpointConfig
from ernie_mt.training.callback import Callback
from ernie_mt.training.trainer import Trainer

logger = logging.getLogger(__name__)

_LOWER_IS_BETTER = ("loss", "rmse")


class Checkpointer(Callback):
    """Requests checkpoints at the configured intervals, and prunes old ones."""

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.is_due(self._config.interval):
            trainer.synchronize()
            trainer.request_save()
        elif time.monotonic() - trainer.last_save_time >= self._config.interval_seconds:
            trainer.request_save()

    def on_save(self, trainer: Trainer, checkpoint: Path) -> None:
        # A later best step may have no checkpoint yet, and a crash would resume from this one.
        keep_count, best_step = self._config.keep_count, trainer.saved_state.best.get("step")
        trainer.process_group.run_on_main_rank(
            lambda: trainer.run_directory.prune_checkpoints(keep_count, best_step)
        )


class BestModelSelector(Callback):
    """Saves the validation that is best by `metric`, and finally makes it the run's model.

    Of two that tie, the later one is best. `early_stopping` consecutive validations without a
    strict improvement end the run.
    """

    def __init__(self, metric: str, early_stopping: int | None) -> None:
        self._metric, self._early_stopping = metric, early_stopping
        self._sign = -1 if metric.endswith(_LOWER_IS_BETTER) else 1

    def on_evaluate(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        state, metric = trainer.state, self._metric
        if metric not in metrics:
            return
        best_info = trainer.get_model_info(state.best.get("step", state.step))
        if best_info.max_seq_len != trainer.get_model_info(state.step).max_seq_len:
            state.best = {}  # Metrics at different lengths do not compare.
        gain = self._sign * (metrics[metric] - state.best[metric]) if state.best else 1
        state.evaluations_since_best = 0 if gain > 0 else state.evaluations_since_best + 1
        if gain >= 0:
            state.best = dict(metrics)
            trainer.request_save()
        if self._early_stopping and state.evaluations_since_best >= self._early_stopping:
            logger.info(
                f"Stopping early: {metric} has not improved in {self._early_stopping} validation(s)"
            )
            trainer.request_stop()

    def on_train_end(self, trainer: Trainer) -> None:
        if not trainer.state.best:
            return
        step, run_directory = trainer.state.best["step"], trainer.run_directory
        if step == 0:
            logger.warning(
                f"Training never improved {self._metric}, so the best model is that of step 0; try "
                "a lower --learning_rate"
            )

        def publish_model() -> None:
            best = ModelDirectory(run_directory.get_checkpoint_path(step))
            write_model(run_directory.path, best.info, best.tokenizer, best.read_tensors())

        trainer.process_group.run_on_main_rank(publish_model)
