"""Writes checkpoints from all ranks in the background, and loads them on any number of ranks."""

import shutil
from collections import ChainMap
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.checkpoint.checksums import compute_checksums, write_checksums
from ernie_mt.checkpoint.model_directory import (
    ModelDirectory,
    ModelInfo,
    TrainingState,
    get_optimizer_filename,
    write_checkpoint_metadata,
    write_tensors,
)
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.outputs import OutputKind
from ernie_mt.outputs.ownership import WEIGHTS_FILE
from ernie_mt.outputs.staging import commit_directory, create_staging_directory
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.training.engine import TrainEngine

# Ranks that wait for a write synchronize this often, so that no collective times out.
_WAIT_SECONDS = 1.0


class Checkpoint(NamedTuple):
    """A checkpoint's final directory, and the state in it."""

    path: Path
    state: TrainingState


class CheckpointWriter:
    """Writes one checkpoint at a time, on a thread that takes no part in collectives.

    With a sharded optimizer, the ranks exchange their files' checksums in `poll_save`, after which
    the main rank's thread commits the directory. Otherwise that thread does so at once.
    """

    def __init__(
        self, engine: TrainEngine, process_group: ProcessGroup, tokenizer: Tokenizer
    ) -> None:
        self._engine, self._process_group, self._tokenizer = engine, process_group, tokenizer
        self._is_main = engine.rank_info.is_main_process
        self._executor = ThreadPoolExecutor(1, "checkpoint")
        self._future: Future[Any] | None = None
        self._staged: Path | None = None
        self._is_commit_due = False

    def start_save(self, checkpoint: Checkpoint, info: ModelInfo) -> bool:
        """Copy the tensors to the host, and start writing them. A collective.

        Returns:
            False, with nothing written, if a weight is not finite.
        """
        assert not self._future
        engine, run_on_main_rank = self._engine, self._process_group.run_on_main_rank
        weights = engine.session.read_variables(engine.parameters) if self._is_main else {}
        if not run_on_main_rank(lambda: all(np.isfinite(item).all() for item in weights.values())):
            return False
        files = {WEIGHTS_FILE: weights} if self._is_main else {}
        if self._is_main or engine.is_sharded:
            updater, filename = engine.updater, get_optimizer_filename(engine.rank_info.rank)
            names = [*updater.optimizer_state, *(updater.scaler_state if self._is_main else ())]
            files[filename] = engine.session.read_variables(names)
        self._staged = staged = run_on_main_rank(lambda: create_staging_directory(checkpoint.path))
        self._checkpoint, self._is_commit_due = checkpoint, engine.is_sharded

        def write_files() -> dict[str, str]:
            paths = [write_tensors(staged / name, tensors) for name, tensors in files.items()]
            if self._is_main:
                paths += write_checkpoint_metadata(staged, info, self._tokenizer, checkpoint.state)
            checksums = compute_checksums(paths)
            if not engine.is_sharded:
                self._commit_files([checksums])
            return checksums

        self._future = self._executor.submit(write_files)
        return True

    def poll_save(self, should_wait: bool) -> Checkpoint | None:
        """Return the started checkpoint, once, when it is complete. A collective.

        An InputError or OSError of any rank's thread is raised on every rank.
        """
        while future := self._future:
            wait([future], _WAIT_SECONDS if should_wait else 0)
            if not all(self._process_group.all_gather(future.done())):
                if should_wait:
                    continue
                break
            self._future = None
            checksums = self._process_group.run_on_all_ranks(future.result)
            if not self._is_commit_due:
                return self._checkpoint
            self._is_commit_due = False
            self._future = self._executor.submit(self._commit_files, checksums)
        return None

    def close(self) -> None:
        """Wait for the thread, and remove a checkpoint that it has not committed."""
        self._executor.shutdown()
        if self._is_main and self._staged:
            shutil.rmtree(self._staged, ignore_errors=True)

    def _commit_files(self, checksums: list[dict[str, str]]) -> None:
        if self._is_main and self._staged:
            write_checksums(self._staged, dict(ChainMap(*checksums)))
            commit_directory(self._staged, self._checkpoint.path, OutputKind.CHECKPOINT)


def load_checkpoint_tensors(checkpoint: ModelDirectory, engine: TrainEngine) -> None:
    """Load this rank's optimizer state and, on the main rank, the verified weights."""
    session, updater = engine.session, engine.updater
    if engine.rank_info.is_main_process:
        session.write_variables(
            engine.parameters, checkpoint.read_tensors(verify=False), checkpoint.path
        )
    stored = checkpoint.read_optimizer_tensors([*updater.optimizer_state, *updater.scaler_state])
    # A run may enable loss scaling when it resumes.
    scaler_state = {name: value for name, value in updater.scaler_state.items() if name in stored}
    session.write_variables(updater.optimizer_state | scaler_state, stored, checkpoint.path)
