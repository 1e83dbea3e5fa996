"""Retrieval with Sentence Transformers, on rows of a query, its passage and a hard negative."""

from pathlib import Path
from typing import Any

import torch
from labelling import read_rows
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss


class SearchPeer:
    def __init__(self, settings: dict[str, Any], entry: dict[str, Any]) -> None:
        self.model = SentenceTransformer(settings["init_checkpoint"], device="cpu")
        self.model.max_seq_length = settings["max_seq_len"]
        self.loss = MultipleNegativesRankingLoss(
            self.model, directions=("query_to_doc", "doc_to_query"), partition_mode="per_direction"
        )
        text_count = 2 + entry["options"].get("negative_count", 0)
        self.train_rows = [row[:text_count] for row in read_rows(Path(entry["table"]))]
        rows = read_rows(Path(entry["valid_table"]))
        self.evaluator = InformationRetrievalEvaluator(
            queries={query: query for query, *_ in rows},
            corpus={row[1]: row[1] for row in rows},
            relevant_docs={
                query: {row[1] for row in rows if row[0] == query} for query, *_ in rows
            },
            write_csv=False,
        )

    def compute_loss(self, rows: list[list[str]]) -> torch.Tensor:
        return self.loss(
            [self.model.preprocess(list(texts)) for texts in zip(*rows, strict=True)], None
        )

    def compute_metric(self) -> float:
        return self.evaluator(self.model)["cosine_ndcg@10"]
