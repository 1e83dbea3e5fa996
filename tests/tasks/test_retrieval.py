"""Retrieval's negatives, prefixes and passage collection, through the commands."""

import json
import random

import numpy as np
import pytest
from finetune_fixtures import train_base_model
from helpers import make_documents, read_metrics, write_jsonl
from labelled import create_search_rows, infer_task, read_examples, write_tsv
from sklearn.metrics import ndcg_score

import ernie_mt
from ernie_mt import ConfigError, DataError

PREFIXES = {"query_prefix": "ka ka: ", "passage_prefix": "lo: "}


@pytest.fixture(scope="module")
def base_model(fast_settings, tmp_path_factory):
    return train_base_model("classic", tmp_path_factory.mktemp("base"), fast_settings)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The validation file has no negatives, and some of its queries have two passages."""
    directory, rng = tmp_path_factory.mktemp("search"), random.Random(0)
    pairs, valid = create_search_rows(120, 0), create_search_rows(45, 1)
    rows = [
        {
            "query": query,
            "passage": passage,
            "negatives": [text for _, text in rng.sample(pairs, 5)],
        }
        for query, passage in pairs
    ]
    valid += [(valid[index][0], valid[index + 7][1]) for index in range(6)]
    passages = [*make_documents(150, sentences=(1, 9)), valid[0][1], "", "mi mi", "mi mi"]
    (directory / "passages.txt").write_text("\n".join(passages))
    return {
        "train": write_jsonl(directory / "train.jsonl", rows),
        "valid": write_tsv(directory / "valid.tsv", ["query", "passage"], valid),
        "passages": directory / "passages.txt",
    }


@pytest.fixture(scope="module")
def retriever(base_model, files, tmp_path_factory):
    flags = {"num_train_steps": 12, "learning_rate": 3e-3, "micro_batches": 2, "batch_size": 512}
    out = tmp_path_factory.mktemp("retriever")
    return ernie_mt.finetune(base_model, out=out, temperature=0.1, **files | flags | PREFIXES)


def compute_expected(model_path, files, use_collection, has_roles):
    """The metrics of `embed`'s vectors, with scikit-learn's nDCG."""
    model, rows = ernie_mt.load(model_path, 1), read_examples(files["valid"])
    extra = files["passages"].read_text().splitlines() if use_collection else []
    queries = sorted({query for query, _ in rows})
    passages = sorted({passage for _, passage in rows} | set(filter(None, extra)))
    vectors = [
        model.embed(texts, role=role if has_roles else None)
        for texts, role in ((queries, "query"), (passages, "passage"))
    ]
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in vectors)
    scores, relevance = first @ second.T, [[(q, p) in rows for p in passages] for q in queries]
    score_rows = ((scores[queries.index(q)], passages.index(p)) for q, p in rows)
    target_ranks = np.array([np.sum(row >= row[index]) for row, index in score_rows])
    return {
        "ndcg_at_10": ndcg_score(relevance, scores, k=10),
        "mrr": np.mean(1 / target_ranks),
        "recall_at_10": np.mean(target_ranks <= 10),
        "candidate_count": len(passages),
    }


def test_finetune_reports_the_metrics_of_its_embeddings(retriever, files):
    expected = compute_expected(retriever["out"], files, True, True)
    assert {key: retriever[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    first, *_ = read_metrics(files["train"].parent / retriever["out"], "valid")
    assert retriever["mrr"] > first["retrieval/mrr"]


@pytest.mark.parametrize("use_collection", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
def test_evaluate_matches_the_embeddings(is_trained, use_collection, base_model, retriever, files):
    model = retriever["out"] if is_trained else base_model
    flags = {"passages": files["passages"]} if use_collection else {}
    actual = ernie_mt.evaluate(model, files["valid"], **flags)
    expected = compute_expected(model, files, use_collection, is_trained)
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_evaluate_pools_a_contrastive_model_as_embed_does(trained_run, files):
    actual = ernie_mt.evaluate(trained_run, files["valid"], task="retrieval")
    expected = compute_expected(trained_run, files, False, False)
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_prefixes_are_required_and_survive_an_export(retriever, tmp_path):
    model = ernie_mt.load(retriever["out"], 1)
    with pytest.raises(ConfigError, match="--role query"):
        model.embed(["mi"])
    expected = model.embed(["ka ka: mi", "lo: mi"], role="none")
    ernie_mt.export(retriever["out"], tmp_path / "out", to="transformers")
    prompts = json.loads((tmp_path / "out/config_sentence_transformers.json").read_text())[
        "prompts"
    ]
    assert (prompts["query"], prompts["document"]) == tuple(PREFIXES.values())
    exported = ernie_mt.load(tmp_path / "out", 1)
    actual = [exported.embed(["mi"], role=role)[0] for role in ("query", "passage")]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_negatives_add_no_segment_embeddings(retriever, base_model):
    configs = [ernie_mt.load(path).config for path in (retriever["out"], base_model)]
    assert configs[0].type_vocab_size == configs[1].type_vocab_size


def test_resumed_run_with_negatives_is_accepted(base_model, retriever, files):
    flags = {"out": retriever["out"], "negative_column": "3"}
    assert ernie_mt.finetune(base_model, **files | flags)["mrr"] == retriever["mrr"]


@pytest.mark.parametrize("negative_count", [0, 6])
def test_command_with_a_negative_count_can_be_repeated(negative_count, base_model, files, tmp_path):
    flags = files | {"negative_count": negative_count, "num_train_steps": 1, "out": tmp_path}
    first, second = (ernie_mt.finetune(base_model, **flags) for _ in range(2))
    assert first["mrr"] == second["mrr"]


def test_retrieval_joins_a_pretraining_group(fast_settings, files, tmp_path):
    entry = {"task_name": "retrieval", "table": str(files["train"]), "prob": 1}
    flags = {"task_group_json": [{"task_name": "mlm", "prob": 1}, entry], "micro_batches": 4}
    results = [
        ernie_mt.train(**fast_settings | flags | {"threads": threads}, out=tmp_path / str(threads))
        for threads in (1, 2)
    ]
    assert results[0]["retrieval/loss"] == pytest.approx(results[1]["retrieval/loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("anchor,positive,negative\nq,p,n\nr,s,\n", {}, [("q", "p", "n"), ("r", "s")]),
        ("query,passage,negative_1,negative_2\nq,p,,m\n", {}, [("q", "p", "m")]),
        ("query,pos,neg\nq,p,n\n", {"text_column": ["1", "2"]}, [("q", "p", "n")]),
        (
            "query,passage,neg,other\nq,p,n,m\n",
            {"task": "retrieval", "negative_column": "other"},
            [("q", "p", "m")],
        ),
        ("query,passage,negative\nq,p,n\n", {"negative_count": 0}, [("q", "p")]),
        (
            '{"query": "q", "passage": "p", "negatives": ["n", "m"]}',
            {"negative_count": 1},
            [("q", "p", "n")],
        ),
        ("query,passage,neg\nq,p,n\n", {"passage_prefix": "x "}, [("q", "x p", "x n")]),
    ],
)
def test_negatives_are_read(content, options, expected, tmp_path):
    path = tmp_path / ("a.jsonl" if content.startswith("{") else "a.csv")
    path.write_text(content)
    assert read_examples(path, **options) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("query,passage,negative\nq,p,17\n", "holds numbers"),
        ("query,passage,negatives\nq,p,\"['n', 'm']\"\n", "list written as a string"),
        ("text,negative\nq,1\n", "labels or hard negatives"),
    ],
)
def test_ambiguous_negatives_are_rejected(content, message, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        infer_task(tmp_path / "a.csv")


def test_batch_that_cannot_hold_the_negatives_is_rejected(base_model, files, tmp_path):
    with pytest.raises(ConfigError, match="raise batch_size from 256 to 448"):
        ernie_mt.finetune(base_model, files["train"], tmp_path, batch_size=256)
