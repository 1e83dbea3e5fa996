"""The interface through which code observes and steers a `Trainer`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ernie_mt.training.trainer import Trainer


class Callback:
    """Override any of the hooks. Each is called on every rank, with equal arguments."""

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Called before the first step, also of a resumed run."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """Called after each update. The step is `trainer.state.step`."""

    def on_log(self, trainer: "Trainer", record: dict[str, Any]) -> None:
        """Called with each line of `metrics.jsonl`, of training or validation."""

    def on_evaluate(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        """Called with the record of each validation, after `on_log`."""

    def on_save(self, trainer: "Trainer", checkpoint: Path) -> None:
        """Called when the directory `checkpoint` is complete, perhaps some steps after its own."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called after the last step or a `request_stop`, but not after a signal or an error."""

    def close(self) -> None:
        """Called last, however the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """Return JSON values to store in each checkpoint. The main rank's are stored."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a stored `state_dict`, before `on_train_begin` of a resumed run."""
