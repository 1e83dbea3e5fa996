"""Reranking, against a sort of each query's predicted scores, and against Transformers."""

import numpy as np
import pandas as pd
import pytest
from finetune_fixtures import FINETUNE_SETTINGS, export_and_run, train_base_model
from labelled import create_relevance_rows, infer_task, write_tsv

import ernie_mt
from ernie_mt import DataError
from ernie_mt.commands.apply import predict_file
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks.metrics import compute_group_ranks

HEADER = ["query", "passage", "label"]


@pytest.fixture(scope="module")
def run(fast_settings, tmp_path_factory):
    """The path of a fine-tuning run without --valid, and a test file."""
    directory = tmp_path_factory.mktemp("reranking")
    model = train_base_model("classic", directory, fast_settings)
    train = write_tsv(directory / "train.tsv", HEADER, create_relevance_rows(200, 0))
    ernie_mt.finetune(model, train, directory / "tuned", task="reranking", **FINETUNE_SETTINGS)
    return directory / "tuned", write_tsv(directory / "a.tsv", HEADER, create_relevance_rows(40, 1))


def test_mrr_matches_a_sort_of_the_predicted_scores(run):
    frame = pd.read_csv(run[1], sep="\t").assign(score=predict_file(*run)["labels"])
    groups = frame.sort_values("score", ascending=False).groupby("query").label
    expected = [1 / (1 + labels.argmax()) for _, labels in groups if labels.nunique() == 2]
    metrics = ernie_mt.evaluate(*run)
    assert 0.8 < metrics["mrr"] == pytest.approx(np.mean(expected))
    assert metrics["query_count"] == len(expected) == 40 - metrics["unranked_query_count"] < 40


def test_held_out_rows_are_whole_queries(run):
    [directory] = (run[0] / "prepared").glob("train-*")
    corpus = Corpus(directory)
    assert (
        np.unique(corpus.hashes[corpus.split.validation], return_counts=True)[1].tolist()
        == [4] * 10
    )


def test_relevant_row_is_last_among_its_ties():
    is_relevant = np.array([True, False, False, True])
    assert compute_group_ranks(is_relevant, np.zeros(4), np.array([7, 7, 7, 8])).tolist() == [3]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("q", "a", 0), ("q", "b", 3)], "line 3: the relevance '3'"),
        ([("a", "q", "false"), ("b", "q", "true")], "no query in query has both"),
    ],
)
def test_table_that_cannot_be_ranked_is_rejected(rows, message, tmp_path):
    with pytest.raises(DataError, match=message):
        infer_task(write_tsv(tmp_path / "a.tsv", HEADER, rows), task="reranking")


def test_export_gives_the_same_score_in_transformers(run, tmp_path):
    pair = ("at 1", "ka tu")
    outputs, config, _ = export_and_run(
        run[0], tmp_path, "AutoModelForSequenceClassification", *pair
    )
    [(score, probabilities)] = ernie_mt.load(run[0]).predict([pair], probabilities=True)
    assert score == pytest.approx(outputs.logits.item(), abs=1e-4)
    assert probabilities == {
        config.id2label[0]: pytest.approx(outputs.logits.sigmoid().item(), abs=1e-5)
    }
