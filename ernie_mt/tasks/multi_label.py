"""Multi-label classification: any number of classes for each text or pair of texts."""

import math
import random
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from pydantic import Field

from ernie_mt.corpus.builder.label_lists import ListFormat
from ernie_mt.corpus.builder.labelled import TableFormat
from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks import metrics
from ernie_mt.tasks.base import Example, Passage, register
from ernie_mt.tasks.heads.example import SigmoidHead
from ernie_mt.tasks.labelled import ClassOptions, LabelledTask
from ernie_mt.tasks.records import load_record


class MultiLabelOptions(ClassOptions):
    """The options of multi-label classification."""

    label_separator: str | None = Field(None, min_length=1)
    multi_hot: bool = False


class MultiLabelHead(SigmoidHead):
    """Predicts each label whose probability is above 0.5."""

    metric_names = ("f1", "micro_f1", "roc_auc")
    label_delimiter = "\t"

    @property
    def initial_bias(self) -> float:
        """The log odds of one label in each row."""
        return -math.log(len(self.task.label_names) - 1)

    def compute_metrics(
        self, examples: Sequence[Example], predictions: np.ndarray, documents: Documents | None
    ) -> dict[str, float]:
        targets, is_predicted = np.array([row.label for row in examples], bool), predictions > 0
        true_positives = (targets & is_predicted).sum(axis=0)
        counts = targets.sum(axis=0) + is_predicted.sum(axis=0)
        label_f1 = 2 * true_positives[counts > 0] / counts[counts > 0]
        return {
            "f1": label_f1.sum() / max(len(label_f1), 1),
            "micro_f1": 2 * true_positives.sum() / max(counts.sum(), 1),
            "roc_auc": metrics.compute_roc_auc(targets, predictions),
        }

    def decode_predictions(self, outputs: np.ndarray, item: Any) -> list[str]:
        return list(compress(self.task.label_names, outputs[0] > 0))

    def format_label(self, label: Any) -> str:
        return ", ".join(compress(self.task.label_names, label))


@register("multi_label")
class MultiLabel(LabelledTask):
    """Any number of classes for each text or pair of texts."""

    kind, Options, head_class = "classes", MultiLabelOptions, MultiLabelHead

    @property
    def table_format(self) -> TableFormat:
        list_format = ListFormat(self.options.label_separator, self.options.multi_hot)
        return super().table_format._replace(list_format=list_format)

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example:
        label = np.zeros(len(self.label_names))
        label[documents.field(passage.document, "labels")] = 1
        return load_record(passage.document, documents)._replace(label=label)
