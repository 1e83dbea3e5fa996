"""Retrieval: each query is embedded close to its passage, and far from the other passages."""

import random
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from ernie_mt.config.fields import PathText, wrap_in_list
from ernie_mt.corpus.builder.labelled import PairFormat, TableFormat
from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks import metrics
from ernie_mt.tasks.base import Example, Passage, register
from ernie_mt.tasks.heads.contrastive import DEFAULT_TEMPERATURE, MIN_TEMPERATURE
from ernie_mt.tasks.heads.pair import PASSAGE, QUERY, PairHead, hash_tokens, list_roles
from ernie_mt.tasks.labelled import LabelledTask, TableOptions, declare_optional
from ernie_mt.tasks.records import load_record
from ernie_mt.tasks.spec import TaskSpec
from ernie_mt.utils.errors import ConfigError

NDCG_CUTOFF = 10
DEFAULT_NEGATIVE_COUNT, MAX_NEGATIVE_COUNT = 7, 1000

# Takes [rows, hidden] queries, their [rows] target scores and the hashes of the passages to skip.
# Returns how many further passages score at least as high in each row, and how many there are.
type CollectionSearch = Callable[[np.ndarray, np.ndarray, Collection[int]], tuple[np.ndarray, int]]


class SearchOptions(TableOptions):
    """The options of retrieval. `finetune` has a flag for each but `pooling`."""

    pooling: Literal["mean", "cls", "pooler"] = "mean"
    negative_column: Annotated[list[str], BeforeValidator(wrap_in_list)] | None = declare_optional()
    negative_count: Annotated[int, Field(ge=0, le=MAX_NEGATIVE_COUNT)] | None = declare_optional()
    query_prefix: str | None = declare_optional()
    passage_prefix: str | None = declare_optional()
    temperature: Annotated[float, Field(ge=MIN_TEMPERATURE)] | None = declare_optional()
    passages: PathText | None = declare_optional()


class RetrievalHead(PairHead):
    """Adds recall, the mean reciprocal rank and nDCG."""

    metric_names = ("recall_at_10", "recall_at_1", "mrr", "ndcg_at_10")

    def compute_metrics(
        self,
        examples: Sequence[Example],
        predictions: np.ndarray,
        documents: Documents | None,
        search_collection: CollectionSearch | None = None,
    ) -> dict[str, float]:
        """Each query searches all passages and negatives that are distinct before truncation."""
        assert documents is not None  # A task has one validation table.
        rows = documents.documents_at(np.array([example.segments[0][0] for example in examples]))
        spans = (span for row in rows.tolist() for span in load_record(row, documents).segments)
        hashes = np.array([hash_tokens(documents.corpus.tokens[slice(*span)]) for span in spans])
        roles = list_roles(examples)
        candidates, first_rows = np.unique(hashes[roles != QUERY], return_index=True)
        queries, passages = predictions[roles == QUERY], predictions[roles != QUERY][first_rows]
        targets = candidates.searchsorted(hashes[roles == PASSAGE])
        target_ranks, candidate_count = (
            metrics.compute_search_ranks(queries, passages, targets),
            len(passages),
        )
        if search_collection:
            scores = (queries * passages[targets]).sum(axis=1)
            better_counts, count = search_collection(queries, scores, candidates.tolist())
            target_ranks, candidate_count = target_ranks + better_counts, candidate_count + count
        return {f"recall_at_{k}": float(np.mean(target_ranks <= k)) for k in (10, 1)} | {
            "mrr": float(np.mean(1 / target_ranks)),
            "ndcg_at_10": metrics.compute_ndcg(
                target_ranks, hashes[roles == QUERY], targets, NDCG_CUTOFF
            ),
            "candidate_count": candidate_count,
        }


@register("retrieval")
class Retrieval(LabelledTask):
    """An example is a query, its passage and its hard negatives."""

    kind, Options, head_class = "pair", SearchOptions, RetrievalHead
    text_counts = (2,)

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        if spec.contrastive:
            raise ConfigError("retrieval is contrastive already; remove contrastive")
        options = self.options
        if options.negative_column and options.negative_count is None:
            options.negative_count = DEFAULT_NEGATIVE_COUNT
        self.pooling, self.max_segments = options.pooling, 1
        self.max_texts = 2 + (options.negative_count or 0)
        self.temperature = options.temperature or DEFAULT_TEMPERATURE
        prefixes = {"query": options.query_prefix, "passage": options.passage_prefix}
        self.prefixes = {role: prefix for role, prefix in prefixes.items() if prefix}

    @property
    def table_format(self) -> TableFormat:
        return super().table_format._replace(
            pair_format=PairFormat.from_options(self.options.model_dump())
        )

    def example(
        self, passage: Passage, documents: Documents, max_seq_len: int, rng: random.Random
    ) -> Example:
        return Example(load_record(passage.document, documents).segments, encode_separately=True)
