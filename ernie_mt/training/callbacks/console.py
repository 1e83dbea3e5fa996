"""Shows a run's progress and results on the console."""

import logging
import math
from contextlib import ExitStack
from typing import Any

from ernie_mt.training.callback import Callback
from ernie_mt.training.trainer import Trainer
from ernie_mt.utils.console import show_progress

logger = logging.getLogger(__name__)

_HEADLINE_METRICS = ("/acc", "/f1", "/spearman", "/recall_at_10", "/mrr")


class ConsoleLogger(Callback):
    """A progress bar, a line for each validation, and finally the counts of lost data."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def on_train_begin(self, trainer: Trainer) -> None:
        bar = show_progress("Training", trainer.config.scheduler.total_steps, trainer.state.step)
        self._update_progress = self._stack.enter_context(bar)

    def on_step_end(self, trainer: Trainer) -> None:
        if stats := trainer.stats:
            step, speed = trainer.state.step, stats.throughput["tokens_per_second"]
            loss = stats.metrics.get("loss", math.nan)  # A skipped step has none.
            detail = f"step {step:,}, loss {loss:.3f}, {speed:,.0f} tokens/s"
            if mfu := stats.throughput.get("mfu"):
                detail += f", {mfu:.1%} MFU"
            self._update_progress(step, detail)

    def on_evaluate(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        parts = [f"lm_loss {metrics['lm_loss']:.3f}"] if "lm_loss" in metrics else []
        parts += [
            f"{name} {metrics[name]:.1%}" for name in metrics if name.endswith(_HEADLINE_METRICS)
        ]
        best_metric = trainer.config.evaluation.best_metric
        if best_metric in metrics and not any(part.startswith(best_metric) for part in parts):
            parts.append(f"{best_metric} {metrics[best_metric]:.3f}")
        parts = parts or [f"loss {metrics['loss']:.3f}"]
        logger.info(f"Step {trainer.state.step:,}: {', '.join(parts)}")

    def on_train_end(self, trainer: Trainer) -> None:
        self.close()
        shards = trainer.state.lanes
        for task in shards[0]:
            samplers = [sampler for shard in shards for sampler in shard[task]]
            skipped, truncated, sampled = (
                sum(sampler[key] for sampler in samplers) for key in ("skipped", "trimmed", "drawn")
            )
            if truncated:
                logger.info(f"{task} truncated {truncated:,} example(s) to fit max_seq_len")
            if skipped:
                logger.info(
                    f"{task} skipped {skipped:,} of the {sampled:,} passages that it sampled"
                )

    def close(self) -> None:
        self._stack.close()
