"""The schema of one entry of a task group."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, model_validator

from ernie_mt.config.fields import AbsolutePath, Paths, Weights

Probability = Annotated[float, Field(ge=0, le=1)]
# These paths may change on resume, because their contents are verified by digest.
PATH_KEYS = {"corpus", "valid_corpus", "table", "valid_table", "train_filelist", "valid_filelist"}
_REQUIRED_KEYS = {
    "corpus_weights": "corpus",
    "valid_table": "table",
    "valid_filelist": "train_filelist",
    "data_func": "train_filelist",
}
_EXCLUSIVE_KEYS = [
    ("prob", "stages", "first_stage"),
    ("corpus", "table", "train_filelist"),
    ("valid_corpus", "table", "train_filelist"),
]


def _validate_task_name(name: str) -> str:
    """The name becomes part of tensor names, metric keys and VisualDL tags."""
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"task_name is {name!r}; use only letters, digits, _ and -")
    return name


class TaskSpec(BaseModel):
    """One validated entry of a task group. docs/tasks.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    task_name: Annotated[str, AfterValidator(_validate_task_name)]
    task: str | None = None  # The registered name, if it differs from `task_name`.
    options: dict[str, Any] = {}  # Validated by the task's `Options`.
    optional: bool = False
    num_labels: int | None = Field(None, ge=1, le=10_000_000)

    prob: float | None = Field(None, ge=0)
    stages: list[Annotated[float, Field(ge=0)]] | None = Field(None, min_length=1)
    first_stage: int | None = Field(None, ge=1, le=10_000)

    loss_weight: float = Field(1.0, ge=0)
    lm_weight: float = Field(1.0, ge=0)
    contrastive: bool = Field(False, validation_alias=AliasChoices("contrastive", "constart"))
    whole_word_prob: Probability | None = None
    whole_span_prob: Probability | None = None
    max_mask_rate: float = Field(1.0, gt=0, le=1)

    corpus: Paths | None = None
    corpus_weights: Weights | None = None
    valid_corpus: Paths | None = None
    table: AbsolutePath | None = None
    valid_table: AbsolutePath | None = None
    train_filelist: AbsolutePath | None = None
    valid_filelist: AbsolutePath | None = None
    data_func: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _unset_empty_strings(cls, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        return {key: None if value == "" else value for key, value in entry.items()}

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        for key, required_key in _REQUIRED_KEYS.items():
            if getattr(self, key) and not getattr(self, required_key):
                raise ValueError(f"{key} needs {required_key}")
        for keys in _EXCLUSIVE_KEYS:
            set_keys = [key for key in keys if getattr(self, key) is not None]
            if len(set_keys) > 1:
                raise ValueError(f"{' and '.join(set_keys)} are mutually exclusive; remove one")
        return self

    @property
    def registered_name(self) -> str:
        """The task's name in the registry."""
        return self.task or self.task_name

    @property
    def is_auxiliary(self) -> bool:
        """Whether the task only labels other tasks' micro-batches. Valid after `build_task`."""
        return self.prob is None and not self.stages

    @property
    def reads_records(self) -> bool:
        """Whether the task reads labelled records instead of text."""
        return bool(self.train_filelist or self.table)
