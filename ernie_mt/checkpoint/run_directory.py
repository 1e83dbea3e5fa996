"""A run directory: its settings, checkpoints and logs."""

import json
import logging
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from ernie_mt.checkpoint.checksums import find_checksum_error
from ernie_mt.checkpoint.model_directory import list_trained_checkpoints
from ernie_mt.config.schema import TrainSettings
from ernie_mt.outputs import OutputKind, claim_directory
from ernie_mt.outputs.claims import reject_own_inputs
from ernie_mt.outputs.ownership import (
    DASHBOARD_FILE,
    METRICS_FILE,
    SETTINGS_FILE,
    SETTINGS_HEADER,
    TENSORBOARD_FILES,
    list_checkpoints,
    list_foreign_files,
    list_owned_files,
    list_step_directories,
)
from ernie_mt.outputs.staging import (
    reject_foreign_files,
    remove_files,
    remove_output,
    remove_partials,
    write_file_atomically,
    write_text_atomically,
)
from ernie_mt.utils.errors import CorruptFileError, OutputError
from ernie_mt.utils.processes import RankInfo

logger = logging.getLogger(__name__)


class RunDirectory:
    """The paths of a run, and the operations that change them under its lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / SETTINGS_FILE
        self.metrics = path / METRICS_FILE
        self.dashboard = path / DASHBOARD_FILE
        self.visualdl = self.dashboard.parent
        self.prepared = path / "prepared"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the lock. A run may share its directory with the user's files."""
        with claim_directory(self.path, OutputKind.RUN, overwrite=True):
            remove_partials(self.prepared)
            yield

    def list_checkpoints(self) -> list[Path]:
        """Return those that a run can resume from, oldest first."""
        return list_trained_checkpoints(self.path)

    def find_checkpoint_to_resume(self, settings: TrainSettings) -> Path | None:
        """Return the newest valid checkpoint, or None if a new run may start here."""
        checkpoint = None if settings.overwrite else self._find_valid_checkpoint()
        self._check_step_directories(is_resumed=checkpoint is not None)
        if settings.keep_best:
            reject_foreign_files(list_foreign_files(self.path, OutputKind.MODEL), OutputKind.RUN)
        if checkpoint:
            return checkpoint
        if not settings.overwrite and list_owned_files(self.path, OutputKind.MODEL):
            raise OutputError(
                f"{self.path} holds a trained model, but no checkpoint to resume from; choose "
                "another --out, or pass --overwrite"
            )
        inputs = [settings.init_checkpoint, settings.tokenizer, settings.ernie_config_path]
        reject_own_inputs([self.settings], [settings.init_checkpoint])
        reject_own_inputs(list_owned_files(self.path, OutputKind.RUN), inputs)
        return None

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the directory of the checkpoint of `step`, which need not exist."""
        return self.path / f"step_{step}"

    def prune_checkpoints(self, keep_count: int, best_step: int | None = None) -> None:
        """Keep the newest `keep_count` (0: all) and the best. Step 0's stays only while best."""
        kept = self.list_checkpoints()[-keep_count:]
        for step, path in list_checkpoints(self.path).items():
            if step != best_step and path not in kept:
                remove_output(path, OutputKind.CHECKPOINT)

    def remove_model(self) -> None:
        """The best model of a finished run would be opened in place of later checkpoints."""
        remove_files(list_owned_files(self.path, OutputKind.MODEL))

    def remove_results(self) -> None:
        """Remove an earlier run's results. Its settings file stays, to mark the directory."""
        self.remove_model()
        for path in reversed(list_checkpoints(self.path).values()):
            remove_output(path, OutputKind.CHECKPOINT)
        for path in (self.metrics, self.dashboard, *self.path.glob(TENSORBOARD_FILES)):
            path.unlink(missing_ok=True)

    def write_settings(self, settings: dict[str, Any], history: Sequence[str]) -> None:
        """`history` lists what changed when the run resumed; it is written as comments."""
        comments = "".join(f"# {' '.join(change.split())}\n" for change in history)
        text = yaml.safe_dump(settings, allow_unicode=True)
        write_text_atomically(self.settings, f"{SETTINGS_HEADER}\n{comments}{text}")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the records of `metrics.jsonl`."""
        return [json.loads(line) for line in self.metrics.read_text(encoding="utf-8").splitlines()]

    def store_inputs(self, replacements: Mapping[str, Any]) -> dict[str, Any]:
        """Copy the temporary files of `write_in_memory_data` here, so that the run can resume.

        Returns `replacements` with the copies' paths. Only the main rank copies and reads them.
        """
        files = {key: value for key, value in replacements.items() if isinstance(value, Path)}
        copies = {key: self.prepared / ".inputs" / file.name for key, file in files.items()}
        if files and RankInfo.from_environment().is_main_process:
            with self.lock():
                for key, file in files.items():
                    with file.open("rb") as source, write_file_atomically(copies[key]) as target:
                        shutil.copyfileobj(source, target)
        return {**replacements, **copies}

    def _check_step_directories(self, is_resumed: bool) -> None:
        """A new run avoids foreign `step_N` entries; a resumed one must only be able to save."""
        checkpoints = list_checkpoints(self.path)
        for step, path in list_step_directories(self.path).items():
            if step in checkpoints or (is_resumed and step < max(checkpoints)):
                continue
            can_share = is_resumed and path.is_dir()
            foreign = list_foreign_files(path, OutputKind.CHECKPOINT) if can_share else [path]
            reject_foreign_files(foreign, OutputKind.RUN)

    def _find_valid_checkpoint(self) -> Path | None:
        errors: dict[Path, str] = {}
        for checkpoint in reversed(self.list_checkpoints()):
            if error := find_checksum_error(checkpoint):
                errors[checkpoint] = error
                continue
            for path, error in errors.items():
                renamed = path.rename(f"{path}.damaged-{uuid.uuid4().hex[:4]}")
                logger.warning(f"{path} is damaged: {error}; moved it to {renamed.name}")
            return checkpoint
        for path, error in errors.items():
            raise CorruptFileError(
                f"no checkpoint in {self.path} can be resumed ({path.name}: {error}); choose "
                "another --out, or pass --overwrite"
            )
        return None
