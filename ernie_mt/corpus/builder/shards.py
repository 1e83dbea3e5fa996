"""Stores tokenized text in shards, so that `prepare` can resume and run as several jobs.

Consecutive files form a batch, and a batch's documents are split into shards. Both depend on the
files alone, so any number of jobs and restarts write the same shards.
"""

import fcntl
import hashlib
import io
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.corpus.store.corpus import Chunk
from ernie_mt.corpus.text.readers import TextFile
from ernie_mt.outputs.ownership import SHARD_DIRECTORY
from ernie_mt.outputs.staging import remove_partials, write_file_atomically, write_text_atomically
from ernie_mt.tokenization.document import Document
from ernie_mt.utils.files import read_json
from ernie_mt.utils.iteration import batch_by_size

BATCH_BYTES = SHARD_CHARACTERS = 128_000_000  # About a minute on one core.


class Job(NamedTuple):
    """One of the processes of `prepare --shard`."""

    rank: int = 0
    world_size: int = 1


class FileBatch(NamedTuple):
    """Consecutive files of about BATCH_BYTES in total."""

    files: list[TextFile]
    key: str  # Changes with the files and with the settings.


class ShardStore:
    """The shards of `files`, in a hidden subdirectory of `output_directory`.

    Args:
        settings_key: Identifies everything but the files that a shard's content depends on.
    """

    def __init__(self, output_directory: Path, files: list[TextFile], settings_key: str) -> None:
        self._directory = output_directory / SHARD_DIRECTORY
        batches = batch_by_size(files, lambda file: file.path.stat().st_size, BATCH_BYTES)
        self._batches = [FileBatch(batch, _compute_key(batch, settings_key)) for batch in batches]

    def list_pending_batches(self, job: Job) -> list[FileBatch]:
        """Return the incomplete batches that `job` must read."""
        is_divided = self._has_batch_per_job(job)
        batches = self._batches[job.rank :: job.world_size] if is_divided else self._batches
        return [batch for batch in batches if not self._is_complete(batch)]

    def write_batch(
        self,
        batch: FileBatch,
        job: Job,
        documents: Iterable[Document],
        encode: Callable[[Iterable[Document]], Iterable[Chunk]],
        get_summary: Callable[[], dict[str, Any]],
    ) -> None:
        """Write `job`'s missing shards of `batch`, whose text is `documents`, then its summary."""
        character_count = shard_count = 0

        def assign_shard(document: Document) -> int:
            nonlocal character_count
            start, character_count = character_count, character_count + len(document.text)
            return start // SHARD_CHARACTERS

        for index, (_, shard_documents) in enumerate(groupby(documents, assign_shard)):
            shard_count = index + 1
            is_assigned = self._has_batch_per_job(job) or index % job.world_size == job.rank
            if is_assigned and not (path := self._get_path(batch, index)).exists():
                _write_shard(path, encode(shard_documents))
        summary = get_summary() | {"shards": shard_count}
        write_text_atomically(self._get_path(batch, "json"), json.dumps(summary))

    def read_summaries(self) -> list[dict[str, Any]]:
        """Return the summary of each batch."""
        return [read_json(self._get_path(batch, "json")) for batch in self._batches]

    def iterate_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks of all shards, in the order of the text."""
        for batch, summary in zip(self._batches, self.read_summaries(), strict=True):
            for index in range(summary["shards"]):
                yield from _read_shard(self._get_path(batch, index))

    @contextmanager
    def finish_job(self, job: Job) -> Iterator[int]:
        """Mark `job` as finished, and yield the number of unfinished jobs, under a lock."""
        self._directory.mkdir(parents=True, exist_ok=True)
        with (self._directory / "lock").open("a") as lock:
            with suppress(OSError):  # The file system may not support locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            (self._directory / f"job-{job.rank}-of-{job.world_size}").touch()
            finished_count = len(list(self._directory.glob(f"job-*-of-{job.world_size}")))
            if finished_count == job.world_size:
                remove_partials(self._directory.parent)
            yield job.world_size - finished_count

    def remove_shards(self) -> None:
        """Delete all shards, and the output directory if that leaves it empty."""
        shutil.rmtree(self._directory, ignore_errors=True)
        self.remove_empty_directories()

    def remove_empty_directories(self) -> None:
        """Delete the shard directory and the output directory, each only if it is empty."""
        for directory in (self._directory, self._directory.parent):
            with suppress(OSError):
                directory.rmdir()

    def _has_batch_per_job(self, job: Job) -> bool:
        """If not, every job reads every batch, and the jobs divide its shards."""
        return len(self._batches) >= job.world_size

    def _is_complete(self, batch: FileBatch) -> bool:
        summary_path = self._get_path(batch, "json")
        if not summary_path.exists():
            return False
        shard_count = read_json(summary_path)["shards"]
        return all(self._get_path(batch, index).exists() for index in range(shard_count))

    def _get_path(self, batch: FileBatch, suffix: int | str) -> Path:
        return self._directory / f"{batch.key}.{suffix}"


def _compute_key(files: list[TextFile], settings_key: str) -> str:
    states = []
    for path, rule, _ in files:
        status = path.stat()
        states.append((str(path.resolve()), rule, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(ascii((settings_key, states)).encode()).hexdigest()[:24]


def _write_shard(path: Path, chunks: Iterable[Chunk]) -> None:
    """Each chunk is stored as its array names, its field names, and then its arrays."""
    with write_file_atomically(path) as file:
        for arrays, field_names, _ in chunks:
            for array in [np.array([*arrays]), np.array([*field_names], str), *arrays.values()]:
                # Writing to a real file, `np.save` reports a full disk without its error number.
                np.save(buffer := io.BytesIO(), array)
                file.write(buffer.getvalue())


def _read_shard(path: Path) -> Iterator[Chunk]:
    with path.open("rb") as file:
        while file.peek(1):
            array_names, field_names = np.load(file).tolist(), np.load(file).tolist()
            yield Chunk({name: np.load(file) for name in array_names}, field_names)
