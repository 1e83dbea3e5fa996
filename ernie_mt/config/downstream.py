"""The settings of the commands that fine-tune, evaluate and apply a model."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, NonNegativeInt

from ernie_mt.config.fields import (
    AbsolutePath,
    ModuleOrPath,
    Paths,
    PathText,
    Settings,
    declare_setting,
    wrap_in_list,
)
from ernie_mt.config.schema import (
    MAX_SEQ_LEN,
    MIN_SEQ_LEN,
    CorpusSettings,
    Encoding,
    OutputSettings,
    ScoringSettings,
)
from ernie_mt.utils.files import DEFAULT_ENCODING

TaskName = Literal[
    "classification",
    "multi_label",
    "regression",
    "tagging",
    "question_answering",
    "retrieval",
    "reranking",
]
Role = Literal["query", "passage", "none"]


def _split_label_names(value: Any) -> Any:
    """Split a single string at its commas; the names in a longer list may contain commas."""
    match wrap_in_list(value):
        case [str(names)]:
            return [name.strip() for name in names.split(",")]
    return value


class TableSettings(Settings):
    """How a CSV or TSV file is parsed."""

    header: bool | None = declare_setting(
        None, "whether the first row of a CSV or TSV file names its columns; default: detected"
    )
    quoting: Literal["csv", "none"] | None = declare_setting(
        None, "whether quotation marks enclose cells, or are literal text; default: detected"
    )


class ColumnSettings(TableSettings):
    """Which columns of a table hold text."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    text_column: Annotated[list[str], BeforeValidator(wrap_in_list)] | None = declare_setting(
        None,
        "a text column's name or number (from 1), or twice for a pair; default: inferred from "
        "the header",
        repeated=True,
    )


class AnswerSettings(Settings):
    """How a question-answering head decodes its answers."""

    unanswerable: bool | None = declare_setting(
        None, "whether an answer may be empty; default: if a training question has no answer"
    )
    max_answer_tokens: int | None = declare_setting(
        None, "maximum tokens in an answer; default: 30, or more for long training answers", ge=1
    )


class RetrievalSettings(Settings):
    """How retrieval reads its texts, and scores them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    negative_column: Annotated[list[str], BeforeValidator(wrap_in_list)] | None = declare_setting(
        None,
        "a column with a hard negative, or a list of them; default: those named like `negative`",
        repeated=True,
    )
    negative_count: int | None = declare_setting(
        None, "maximum hard negatives used for a query; default: 7", ge=0
    )
    query_prefix: str | None = declare_setting(
        None, "text that starts each query, such as 'query: '; default: the model's"
    )
    passage_prefix: str | None = declare_setting(
        None, "text that starts each passage and negative; default: the model's"
    )
    temperature: float | None = declare_setting(
        None, "divides the cosines in retrieval's loss; default: 0.05", gt=0
    )
    passages: PathText | None = declare_setting(
        None, "a file of further passages that the validation queries search"
    )


class LabelledTableSettings(ColumnSettings, AnswerSettings, RetrievalSettings):
    """How a table with labels is parsed and scored."""

    label_column: str | None = declare_setting(
        None, "the label column's name or number; default: inferred from the header"
    )
    label_names: Annotated[list[str], BeforeValidator(_split_label_names)] | None = declare_setting(
        None, "the classes or tags, such as O,B-PER,I-PER; an integer label is an index into them"
    )
    skip_unlabelled: bool | None = declare_setting(
        None,
        "whether a label such as -, -1 or n/a marks an unlabelled row, or is a class; default: "
        "inferred from the other labels",
    )
    label_separator: str | None = declare_setting(
        None, "the text between a multi-label row's labels; default: detected", min_length=1
    )


class EvaluateSettings(CorpusSettings, ScoringSettings, LabelledTableSettings):
    """The settings of `evaluate`."""

    corpus: Paths = declare_setting(..., "a prepared corpus, or text files or directories")
    task: Literal["retrieval"] | None = declare_setting(
        None,
        "score the model's embeddings on queries and their passages; default: if the file or the "
        "flags imply it",
    )


class FinetuneSettings(LabelledTableSettings):
    """The settings that `finetune` has in addition to `TrainSettings`."""

    train: AbsolutePath = declare_setting(
        ..., "a labelled TSV, CSV, JSON, Parquet or CoNLL(-U) file"
    )
    valid: AbsolutePath | None = declare_setting(
        None, "a labelled file for validation; default: 5% of --train"
    )
    out: AbsolutePath = declare_setting(..., "the directory for the run and its best model")
    task: TaskName | None = declare_setting(
        None, "the task type; default: inferred from the columns and labels"
    )


class CompareSettings(Settings):
    """The settings that `compare` has in addition to the flags that it passes to `finetune`."""

    tasks: Paths = declare_setting(
        ..., "directories, each with a train file, and optionally a dev file and a task.json"
    )
    seeds: Annotated[list[NonNegativeInt], BeforeValidator(wrap_in_list)] = declare_setting(
        [0, 1, 2], "each model is fine-tuned on each task once per seed", min_length=1
    )
    out: AbsolutePath = declare_setting(
        "runs/compare", "the directory for the runs", validate_default=True
    )


# The fields of `TrainSettings` that `finetune` has as flags.
FINETUNE_FLAGS = [
    *("epoch", "num_train_steps", "minutes", "learning_rate", "head_rate_factor", "batch_size"),
    *("max_seq_len", "micro_batches", "optimizer", "lr_scheduler", "warmup_steps", "weight_decay"),
    *("clip_norm", "validation_steps", "skip_steps", "seed", "encoding", "threads", "nproc"),
    *("use_cuda", "use_amp", "precision", "use_recompute", "overwrite", "verbose"),
    *("early_stopping", "tensorboard", "dropout", "freeze", "disable_optimizations"),
]
COMPARE_FLAGS = [name for name in FINETUNE_FLAGS if name != "seed"]


class ApplySettings(ColumnSettings):
    """The settings that `predict` and `embed` have in common."""

    plugin: Annotated[list[ModuleOrPath], BeforeValidator(wrap_in_list)] | None = declare_setting(
        None, "a Python file or module that registers the model's custom tasks", repeated=True
    )
    encoding: Encoding = declare_setting(DEFAULT_ENCODING, "encoding of FILE")
    max_seq_len: int | None = declare_setting(
        None, "maximum tokens per text; default: as in training", ge=MIN_SEQ_LEN, le=MAX_SEQ_LEN
    )
    threads: int | None = declare_setting(
        None, "number of compute threads; default: all cores", ge=1
    )


class EmbedSettings(ApplySettings, OutputSettings):
    """The settings of `embed`."""

    pooling: Literal["mean", "cls", "pooler"] | None = declare_setting(
        None, "how hidden states are pooled; default: as in training"
    )
    role: Role | None = declare_setting(
        None, "which of the model's prefixes starts each text; required if it has any"
    )


class PredictSettings(ApplySettings, AnswerSettings):
    """The settings of `predict`."""

    head: str | None = declare_setting(None, "the task, if the model has several")
