"""The tasks that read labelled files, each with the head that computes its metrics."""

import random
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field

from ernie_mt.config.fields import wrap_in_list
from ernie_mt.corpus.builder.labelled import LabelKind, ReadOptions, TableFormat
from ernie_mt.corpus.documents import Documents
from ernie_mt.corpus.store.schema import NO_LABEL
from ernie_mt.corpus.tables.delimited import Quoting
from ernie_mt.tasks import metrics
from ernie_mt.tasks.base import Example, Passage, Task, TaskOptions, TokenTask, register
from ernie_mt.tasks.heads.base import GraphContext, TaskHead, Value
from ernie_mt.tasks.heads.example import ClassificationHead, RegressionHead
from ernie_mt.tasks.heads.token import TokenHead
from ernie_mt.tasks.packed import PackedTokens
from ernie_mt.tasks.records import WHOLE_RECORD, load_record
from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.utils.errors import ConfigError

Columns = Annotated[list[str], BeforeValidator(wrap_in_list), Field(min_length=1, max_length=2)]


def declare_optional() -> Any:
    """Return the field of an option that is stored only if it is set."""
    return Field(None, exclude_if=lambda value: value is None)


class TableOptions(TaskOptions):
    """Training infers from the files each option that the entry omits."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
    text_column: Columns
    header: bool | None = declare_optional()
    quoting: Quoting | None = declare_optional()


class LabelOptions(TableOptions):
    """The options of a task with a label column."""

    label_column: str
    skip_unlabelled: bool | None = declare_optional()


class ClassOptions(LabelOptions):
    """The options of classification. `labels` lists the classes in the head's order."""

    labels: list[str] = Field(min_length=2)
    label_names: list[str] | None = declare_optional()  # An integer label is an index into these.


class TagOptions(ClassOptions):
    """The options of tagging."""

    by_character: bool = False  # Whether `predict` treats each character as a word.


class ScoreOptions(LabelOptions):
    """The options of regression."""

    # The head predicts (score - mean) / deviation, so one learning rate suits any scale.
    mean: float = 0.0
    deviation: float = Field(1.0, gt=0)


class LabelledTask(Task):
    """A task whose examples are the rows of a `table`. That of an imported head has none.

    Attributes:
        kind: How the label column is parsed.
        text_counts: The allowed numbers of text columns.
    """

    needs = "a table"
    head_class: type[TaskHead]
    kind: LabelKind
    text_counts: Sequence[int] = (1, 2)

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self.columns = self.options.text_column
        if len(self.columns) not in self.text_counts:
            raise ConfigError(
                f"{spec.registered_name} reads {self.text_counts[0]} text column(s), not "
                f"{', '.join(self.columns)}"
            )
        self.max_segments = len(self.columns)
        if isinstance(self.options, ClassOptions):
            self.label_names, self.num_labels = self.options.labels, len(self.options.labels)
            if len(set(self.label_names)) < self.num_labels:
                raise ConfigError("options: labels has a duplicate")

    @property
    def table_format(self) -> TableFormat:
        label_column = getattr(self.options, "label_column", None)
        read_options = ReadOptions.from_options(self.options.model_dump())
        return TableFormat(self.columns, label_column, self.kind, self.label_names, read_options)

    def passage_tokens(self, max_seq_len: int) -> int:
        return WHOLE_RECORD

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example | list[Example]:
        return load_record(passage.document, documents)


class TableClassificationHead(ClassificationHead):
    """Adds macro F1, the Matthews correlation and, for two classes, ROC AUC."""

    metric_names: Sequence[str] = ("acc", "f1", "matthews")

    def __init__(self, task: Task, task_id: int) -> None:
        super().__init__(task, task_id)
        if task.num_labels == 2:
            self.metric_names = (*self.metric_names, "roc_auc")

    def reduce_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Keep each row's class, and the log odds of class 1 against class 0."""
        return np.column_stack([outputs.argmax(axis=1), outputs[:, 1] - outputs[:, 0]])

    def compute_metrics(
        self, examples: Sequence[Example], predictions: np.ndarray, documents: Documents | None
    ) -> dict[str, float]:
        targets = np.array([example.label for example in examples])
        classes, log_odds = predictions[:, 0].astype(np.int64), predictions[:, 1]
        results = {
            "acc": float(np.mean(targets == classes)),
            "f1": metrics.compute_macro_f1(targets, classes),
            "matthews": metrics.compute_matthews(targets, classes),
        }
        if "roc_auc" in self.metric_names:
            results["roc_auc"] = metrics.compute_roc_auc(targets == 1, log_odds)
        return results


@register("classification")
class Classification(LabelledTask):
    """One class for each text or pair of texts."""

    kind, Options, head_class = "class", ClassOptions, TableClassificationHead


class TableRegressionHead(RegressionHead):
    """Trains on standardized scores, and reports and predicts on the table's scale."""

    task: "Regression"
    metric_names = ("spearman", "pearson", "rmse")

    def compute_metrics(
        self, examples: Sequence[Example], predictions: np.ndarray, documents: Documents | None
    ) -> dict[str, float]:
        targets = np.array([example.label for example in examples])
        standardized_rmse = np.sqrt(np.mean((targets - predictions) ** 2))
        return {
            "spearman": metrics.compute_spearman(targets, predictions),
            "pearson": metrics.compute_pearson(targets, predictions),
            "rmse": float(standardized_rmse * self.task.options.deviation),
        }

    def build_inference_outputs(self, graph: GraphContext, states: Value) -> Value:
        return self.task.rescale_scores(super().build_inference_outputs(graph, states))

    def format_label(self, label: Any) -> str:
        return super().format_label(self.task.rescale_scores(label))


@register("regression")
class Regression(LabelledTask):
    """One score for each text or pair of texts."""

    kind, Options, head_class = "score", ScoreOptions, TableRegressionHead
    num_labels = 1

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example:
        score = documents.corpus.scores.item(passage.document)
        standardized = (score - self.options.mean) / self.options.deviation
        return load_record(passage.document, documents)._replace(label=standardized)

    def rescale_scores(self, standardized: Any) -> Any:
        """Return `standardized` scores, an array or a graph value, on the table's scale."""
        return standardized * self.options.deviation + self.options.mean


class TaggingHead(TokenHead):
    """Adds the F1 of entities or tags."""

    metric_names = ("f1", "acc")

    def compute_metrics(
        self, examples: Sequence[Example], predictions: np.ndarray, documents: Documents | None
    ) -> dict[str, float]:
        assert documents is not None  # A task has one validation table.
        tags, names = documents.corpus.tags, self.task.label_names
        indices = np.concatenate([np.arange(*example.segments[0]) for example in examples])
        indices = indices[tags[indices] != NO_LABEL]
        order = indices.argsort()
        targets, sentences = tags[indices[order]], documents.documents_at(indices[order])
        return {"f1": metrics.compute_tag_f1(targets, predictions[order], sentences, names)}

    def split_words(self, text: str) -> list[str]:
        return list("".join(text.split())) if self.task.options.by_character else text.split()


@register("tagging")
class Tagging(LabelledTask, TokenTask):
    """One tag for each word. A sentence that is too long is split between words."""

    kind, Options = "tags", TagOptions
    head_class: type[TokenHead] = TaggingHead
    text_counts = (1,)
    needs = "a table with two tags or more"
    every_token = True

    def passage_tokens(self, max_seq_len: int) -> int:
        return self.room(max_seq_len)

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example:
        return Example([passage.span])

    def labels(
        self, tokens: PackedTokens, masked_input_ids: np.ndarray, documents: Documents
    ) -> np.ndarray:
        return documents.corpus.tags[tokens.source]
