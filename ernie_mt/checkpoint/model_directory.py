"""Model directories, and checkpoints, which are model directories with a training state."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, model_validator
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from ernie_mt.batching.loader import ShardState
from ernie_mt.checkpoint.checksums import compute_checksums, find_checksum_error, write_checksums
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.outputs import OutputKind, stage_directory
from ernie_mt.outputs.ownership import (
    CHECKSUMS_FILE,
    CONFIG_FILE,
    STATE_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    list_checkpoints,
    list_owned_files,
)
from ernie_mt.outputs.staging import sync_path
from ernie_mt.tasks.base import TASK_REGISTRY, Task
from ernie_mt.tasks.group import build_task
from ernie_mt.tasks.labelled import LabelledTask
from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import CorruptFileError, ModelError, TokenizerError, parse_config
from ernie_mt.utils.files import PathLike, read_versioned_json, write_versioned_json

FORMAT_VERSION = 2

Tensors = Mapping[str, np.ndarray]
Pooling = Literal["mean", "cls", "pooler"]


class ModelInfo(BaseModel):
    """The contents of `config.json`."""

    network: ModelConfig
    task_group: list[dict[str, Any]]
    task_id: int  # For inference on plain text.
    max_seq_len: int  # As trained.
    vocabulary_digest: str
    pooling: Pooling | None = "mean"  # For `embed`; None if an imported model's is unsupported.
    unit_vectors: bool = False
    prefixes: dict[str, str] = {}  # For `embed`: the text that starts a "query" or a "passage".
    new_tokens: list[int] = []  # The ids that `vocab add` added.
    held_out: dict[str, bool] = {}  # By corpus digest, whether every run held out part of it.
    plugin_heads: list[str] = []  # The tasks whose head class a plugin defines.

    def get_entry(self, task_name: str) -> dict[str, Any] | None:
        """Return the task group's entry for `task_name`, if there is one."""
        return next((entry for entry in self.task_group if entry["task_name"] == task_name), None)

    @property
    def vector_task_id(self) -> int:
        """The task id under which the model's embeddings were trained, or else `task_id`."""
        entries = list(enumerate(self.task_group))
        retrieval = [i for i, entry in entries if _get_registered_name(entry) == "retrieval"]
        contrastive = [i for i, entry in entries if entry.get("contrastive")]
        return [*retrieval, *contrastive, self.task_id][0]

    @property
    def labelled_tasks(self) -> dict[str, LabelledTask]:
        """The tasks that were trained on labelled files, by name."""
        tasks = self.build_tasks(lambda task_class: issubclass(task_class, LabelledTask))
        return {name: task for name, task in tasks.items() if isinstance(task, LabelledTask)}

    @property
    def task_names(self) -> list[str]:
        return [entry["task_name"] for entry in self.task_group]

    @property
    def unregistered_tasks(self) -> list[str]:
        """The names of the tasks whose plugin is not loaded."""
        entries = (entry for entry in self.task_group if "train_filelist" not in entry)
        return [
            entry["task_name"]
            for entry in entries
            if _get_registered_name(entry) not in TASK_REGISTRY
        ]

    def build_tasks(self, is_selected: Callable[[type[Task]], bool]) -> dict[str, Task]:
        """Return the registered tasks whose class `is_selected`, by name.

        They are built one by one, as the rest of the group may need a plugin that is not loaded.
        """
        return {
            entry["task_name"]: build_task(TaskSpec(**entry), task_id)
            for task_id, entry in enumerate(self.task_group)
            if "train_filelist" not in entry
            and (task_class := TASK_REGISTRY.get(_get_registered_name(entry)))
            and is_selected(task_class)
        }


def _get_registered_name(entry: Mapping[str, Any]) -> str:
    return entry.get("task", entry["task_name"])


class TrainingState(BaseModel):
    """The contents of `training_state.json`. The field names are its keys."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    lanes: list[ShardState] = []  # By data shard.
    data_wait_seconds: float = 0.0
    latest: dict[str, dict[str, Any]] = {}  # The last logged metrics, by split.
    best: dict[str, Any] = {}  # The validation that is best by `keep_best`.
    evaluations_since_best: int = 0
    callbacks: dict[str, dict[str, Any]] = {}  # Each one's `state_dict`, by class name.
    settings: dict[str, Any] = {}
    data: dict[str, list[tuple[str, str]]]  # From `DataSplits.compute_fingerprint`.
    valid_data: list[str] = []  # The digests of the corpora that are validated on.
    idle: dict[str, list[int]]  # By task, the indices of the sources that yield no examples.
    excludes_near_duplicates: bool = False  # Absent in format_version 1.
    init_digest: str | None = None  # `compute_digest` of the model that the run started from.
    history: list[str] = []  # The settings that changed each time the run resumed.

    @model_validator(mode="before")
    @classmethod
    def _migrate_version_1(cls, values: Any) -> Any:
        if isinstance(values, dict) and "log_sizes" in values:
            return values | {"callbacks": {"MetricLogger": {"log_sizes": values["log_sizes"]}}}
        return values


class PretrainedModel(ABC):
    """A stored or imported model. Its tensors are read on request."""

    path: Path
    info: ModelInfo
    tokenizer: Tokenizer

    @property
    def is_checkpoint(self) -> bool:
        return False

    @abstractmethod
    def read_tensors(self, verify: bool = True) -> dict[str, np.ndarray]:
        """Return the parameters by name. With `verify`, compare any stored checksum first."""

    def compute_digest(self) -> str:
        """Return a SHA-256 of the vocabulary and the tensors."""
        digest = hashlib.sha256(self.tokenizer.vocabulary_digest.encode())
        for name, tensor in sorted(self.read_tensors().items()):
            digest.update(f"{name}{tensor.shape}".encode())
            digest.update(np.ascontiguousarray(tensor).data)
        return digest.hexdigest()


class ModelDirectory(PretrainedModel):
    """A model in ernie-mt's format.

    Args:
        source: A model directory, a checkpoint, or a run directory for its newest checkpoint.
    """

    def __init__(self, source: PathLike) -> None:
        self.path = Path(source)
        if not list_owned_files(self.path, OutputKind.MODEL):
            self.path = _find_newest_model(self.path) or self.path
        config = self.path / CONFIG_FILE
        if not config.is_file():
            raise ModelError(
                f"{source} is not a model: it holds neither {CONFIG_FILE} nor a step_N checkpoint; "
                "see `import` for other tools' models"
            )
        self.info = parse_config(
            ModelInfo, read_versioned_json(config, FORMAT_VERSION), str(config)
        )
        if "held_out" not in self.info.model_fields_set:
            self.info.held_out = _read_v1_held_out(self.path)
        self.tokenizer = load_tokenizer(self.path / TOKENIZER_FILE)
        if self.tokenizer.vocabulary_digest != self.info.vocabulary_digest:
            raise TokenizerError(
                f"{self.path / TOKENIZER_FILE} is not the tokenizer that this model was trained "
                "with; restore that file"
            )

    @property
    def is_checkpoint(self) -> bool:
        return (self.path / STATE_FILE).exists()

    def read_tensors(self, verify: bool = True) -> dict[str, np.ndarray]:
        path = self.path / WEIGHTS_FILE
        # A model that was copied without its checksums is valid.
        if (
            verify
            and (self.path / CHECKSUMS_FILE).exists()
            and (reason := find_checksum_error(self.path, path.name))
        ):
            raise CorruptFileError(f"{self.path} is damaged: {reason}; use another checkpoint")
        try:
            return load_file(path)
        except SafetensorError as error:
            raise CorruptFileError(f"{path} is damaged ({error}); use another copy") from None

    def read_optimizer_tensors(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """Return those of `names` that are stored, in the file of any rank."""
        tensors: dict[str, np.ndarray] = {}
        for path in sorted(self.path.glob("optimizer*.safetensors")):
            with safe_open(path, "numpy") as file:
                tensors |= {name: file.get_tensor(name) for name in set(file.keys()) & set(names)}
        return tensors

    @cached_property
    def training_state(self) -> TrainingState:
        path = self.path / STATE_FILE
        return parse_config(TrainingState, read_versioned_json(path, FORMAT_VERSION), str(path))


def get_optimizer_filename(rank: int) -> str:
    """Return the name of the file with `rank`'s optimizer state."""
    return f"optimizer-{rank}.safetensors" if rank else "optimizer.safetensors"


def write_checkpoint_metadata(
    directory: Path, info: ModelInfo, tokenizer: Tokenizer, state: TrainingState
) -> list[Path]:
    """Write a checkpoint's files other than its tensors, and return their paths."""
    tokenizer.save(directory)
    write_versioned_json(directory / STATE_FILE, FORMAT_VERSION, state.model_dump())
    write_versioned_json(directory / CONFIG_FILE, FORMAT_VERSION, info.model_dump())
    return [directory / name for name in (TOKENIZER_FILE, STATE_FILE, CONFIG_FILE)]


def write_model(directory: Path, info: ModelInfo, tokenizer: Tokenizer, tensors: Tensors) -> None:
    """Write a complete model to `directory`, atomically."""
    with stage_directory(directory, OutputKind.MODEL) as staged:
        tokenizer.save(staged)
        write_versioned_json(staged / CONFIG_FILE, FORMAT_VERSION, info.model_dump())
        write_tensors(staged / WEIGHTS_FILE, tensors)
        write_checksums(staged, compute_checksums(sorted(staged.iterdir())))


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> Path:
    """Write `tensors` to the safetensors file `path`, sync it, and return `path`."""
    # The library writes files that only their owner can read, whatever the umask.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(dict(tensors), path, metadata)
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(code and int(code[1]), str(error), str(path)) from None
    path.chmod(mode)
    sync_path(path)
    return path


def list_trained_checkpoints(run_directory: Path) -> list[Path]:
    """Return the checkpoints after step 0, oldest first, corrupt ones included."""
    return [path for step, path in list_checkpoints(run_directory).items() if step]


def _read_v1_held_out(directory: Path) -> dict[str, bool]:
    """In format_version 1, only the training state has it."""
    candidates = (path / STATE_FILE for path in (directory, *list_trained_checkpoints(directory)))
    path = next(filter(Path.is_file, candidates), None)
    return read_versioned_json(path, FORMAT_VERSION).get("held_out", {}) if path else {}


def _find_newest_model(run_directory: Path) -> Path | None:
    checkpoints = reversed(list_trained_checkpoints(run_directory))
    return next((path for path in checkpoints if (path / CONFIG_FILE).exists()), None)
