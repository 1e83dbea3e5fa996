"""Reranking: a relevance score for each query and passage, judged within the query's passages."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks import metrics
from ernie_mt.tasks.base import Example, Passage, register
from ernie_mt.tasks.heads.example import SigmoidHead
from ernie_mt.tasks.labelled import LabelledTask, LabelOptions
from ernie_mt.tasks.records import load_record
from ernie_mt.tasks.spec import TaskSpec

MIN_RELEVANCE = 0.5


class RerankingOptions(LabelOptions):
    """The options of reranking."""

    output_name: str = "relevant"  # The key of its probability.


class RerankingHead(SigmoidHead):
    """Predicts the log odds that the passage is relevant."""

    metric_names = ("mrr", "roc_auc")

    def compute_metrics(
        self, examples: Sequence[Example], predictions: np.ndarray, documents: Documents | None
    ) -> dict[str, float]:
        assert documents is not None  # A task has one validation table.
        records = documents.documents_at(np.array([row.segments[0][0] for row in examples]))
        is_relevant = np.array([row.label[0] for row in examples]) >= MIN_RELEVANCE
        scores, query_hashes = predictions[:, 0], documents.corpus.hashes[records]
        best_ranks = metrics.compute_group_ranks(is_relevant, scores, query_hashes)
        return {
            "mrr": np.sum(1 / best_ranks) / max(len(best_ranks), 1),
            "roc_auc": metrics.compute_roc_auc(is_relevant, scores),
            "query_count": len(best_ranks),
            "unranked_query_count": len(np.unique(query_hashes)) - len(best_ranks),
        }

    def decode_predictions(self, outputs: np.ndarray, item: Any) -> float:
        return outputs.item()

    def format_label(self, label: Any) -> str:
        return f"{label[0]:.6g}"


@register("reranking")
class Reranking(LabelledTask):
    """A relevance from 0 to 1 for each query and passage."""

    kind, Options, head_class = "relevance", RerankingOptions, RerankingHead
    text_counts, num_labels = (2,), 1

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self.label_names = [self.options.output_name]

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example:
        relevance = documents.corpus.scores.item(passage.document)
        return load_record(passage.document, documents)._replace(label=[relevance])
