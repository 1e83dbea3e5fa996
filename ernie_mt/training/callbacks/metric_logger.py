"""Logs the metrics to `metrics.jsonl`, VisualDL and TensorBoard."""

import io
import json
import math
import os
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from visualdl import LogWriter

from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.outputs.ownership import TENSORBOARD_FILES, TENSORBOARD_SUFFIX
from ernie_mt.outputs.staging import remove_files, sync_path
from ernie_mt.run_config.configs import LoggingConfig
from ernie_mt.training.callback import Callback
from ernie_mt.training.trainer import Trainer


class MetricLogger(Callback):
    """Logs training metrics at the configured interval. The main rank writes all records.

    A resumed run truncates the files to their sizes at its checkpoint, so each step appears once.
    """

    def __init__(self, config: LoggingConfig) -> None:
        self._config, self._stack = config, ExitStack()
        self._sizes = [0, 0]  # In bytes, of metrics.jsonl and of VisualDL's file.
        self._paths: list[Path] = []
        self._dashboards: list[Any] = []

    def on_train_begin(self, trainer: Trainer) -> None:
        if not trainer.is_main_process:
            return
        run_directory = trainer.run_directory
        self._paths = metrics_path, dashboard_path = [
            run_directory.metrics,
            run_directory.dashboard,
        ]
        dashboard_path.parent.mkdir(exist_ok=True)
        if not _truncate_file(metrics_path, self._sizes[0]):
            os.truncate(metrics_path, metrics_path.read_bytes().rfind(b"\n") + 1)
        if not (has_history := _truncate_file(dashboard_path, self._sizes[1])):
            os.truncate(dashboard_path, 0)
        self._file = self._stack.enter_context(metrics_path.open("a", encoding="utf-8"))
        with redirect_stdout(io.StringIO()):  # It prints that the file exists.
            writer = LogWriter(str(dashboard_path.parent), file_name=dashboard_path.name)
        self._add_dashboard(writer, [] if has_history else run_directory.read_metrics())
        if self._config.tensorboard:
            self._add_dashboard(_open_tensorboard(run_directory), run_directory.read_metrics())

    def on_step_end(self, trainer: Trainer) -> None:
        if not trainer.is_due(self._config.interval):
            return
        stats = trainer.synchronize()
        status, metrics = (
            stats.update_status,
            stats.metrics | {"learning_rate": trainer.learning_rate},
        )
        if math.isfinite(status.grad_norm):
            metrics["grad_norm"] = status.grad_norm
        if status.loss_scale:
            metrics["loss_scale"] = status.loss_scale
        if status.loss_scale or status.skipped_steps:
            metrics["skipped_steps"] = status.skipped_steps
        metrics |= stats.throughput | {"data_wait_seconds": trainer.state.data_wait_seconds}
        trainer.log_metrics("train", metrics)
        trainer.monitor.reset_metrics()

    def on_log(self, trainer: Trainer, record: dict[str, Any]) -> None:
        if trainer.is_main_process:
            print(json.dumps(record, allow_nan=False), file=self._file, flush=True)
        for dashboard in self._dashboards:
            _add_scalars(dashboard, record)

    def close(self) -> None:
        self._stack.close()

    def state_dict(self) -> dict[str, Any]:
        for dashboard in self._dashboards:
            dashboard.flush()
        for path in self._paths:
            sync_path(path)
        return {"log_sizes": [path.stat().st_size for path in self._paths]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sizes = state["log_sizes"]

    def _add_dashboard(self, writer: Any, history: list[dict[str, Any]]) -> None:
        self._dashboards.append(self._stack.enter_context(writer))
        for record in history:
            _add_scalars(writer, record)


def _truncate_file(path: Path, size: int) -> bool:
    """Create `path` if needed, and return whether it had `size` bytes to keep."""
    path.touch()
    if is_long_enough := path.stat().st_size >= size:
        os.truncate(path, size)
    return is_long_enough


def _open_tensorboard(run_directory: RunDirectory) -> Any:
    """An event file cannot be appended to, so each attempt replaces the previous one's."""
    from tensorboardX import SummaryWriter

    remove_files(run_directory.path.glob(TENSORBOARD_FILES))
    directory = (run_directory.path / TENSORBOARD_FILES).parent
    return SummaryWriter(str(directory), filename_suffix=TENSORBOARD_SUFFIX, flush_secs=10)


def _add_scalars(dashboard: Any, record: dict[str, Any]) -> None:
    for name, value in record.items():
        if name not in ("step", "split"):
            dashboard.add_scalar(f"{record['split']}/{name}", value, record["step"])
