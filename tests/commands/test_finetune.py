"""Fine-tuning, and the commands that use its model. Metrics are checked against scikit-learn."""

import json
import random
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import labelled
import numpy as np
import pytest
from finetune_fixtures import FINETUNE_SETTINGS, MODEL_CONFIGS, export_and_run, train_base_model
from helpers import read_metrics, run_cli, write_jsonl
from labelled import (
    create_class_rows,
    create_score_rows,
    create_search_rows,
    create_tagged_sentences,
    write_conll,
    write_tsv,
)
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef, roc_auc_score
from training_helpers import NEW_TENSORS, list_saved_steps

import ernie_mt
from ernie_mt import ConfigError, InputError, ResumeError
from ernie_mt.commands.apply import embed_file, predict_file

# The row count and the seed of each split.
TRAIN_SPLIT, VALID_SPLIT = (600, 0), (90, 1)
EDGE_CASE_LINES = ["text", "tu ka, sa", "", "lo " * 500, "  ", "[SEP] mi\tvo", ""]


class FinetunedRun(NamedTuple):
    path: Path
    train_file: Path
    valid_file: Path
    result: dict


@pytest.fixture(scope="module", params=MODEL_CONFIGS)
def base_model(request, tmp_path_factory, fast_settings):
    return train_base_model(request.param, tmp_path_factory.mktemp(request.param), fast_settings)


def run_finetune(base_model, filename, write_rows, create_rows, **settings):
    directory = base_model.parent
    train = write_rows(directory / f"train.{filename}", create_rows(*TRAIN_SPLIT))
    valid = write_rows(directory / f"valid.{filename}", create_rows(*VALID_SPLIT))
    run = directory / filename
    result = ernie_mt.finetune(base_model, train, run, valid=valid, **FINETUNE_SETTINGS | settings)
    return FinetunedRun(run, train, valid, result)


def make_tsv_writer(*header):
    return lambda path, rows: write_tsv(path, header, rows)


def collect_predicted_lines(model, path):
    lines = []
    predict_file(model, path, lines.append)
    return lines


def get_first_column(text):
    return [line.split("\t")[0] for line in text.split("\n")]


@pytest.fixture(scope="module")
def classifier(base_model):
    """Its training file is sorted by label."""
    write_rows = make_tsv_writer("Review", "mood")
    return run_finetune(base_model, "class.tsv", write_rows, create_class_rows)


@pytest.fixture(scope="module")
def regressor(base_model):
    write_rows = make_tsv_writer("sentence1", "sentence2", "y")
    return run_finetune(base_model, "score.tsv", write_rows, create_score_rows)


@pytest.fixture(scope="module")
def tagger(base_model):
    """Many of its sentences are longer than `max_seq_len`."""
    return run_finetune(base_model, "conll", write_conll, create_tagged_sentences, max_seq_len=16)


@pytest.fixture(scope="module")
def retriever(base_model):
    write_rows = make_tsv_writer("query", "passage")
    return run_finetune(base_model, "search.tsv", write_rows, create_search_rows)


@pytest.fixture(scope="module")
def class_predictions(classifier):
    texts, targets = zip(*create_class_rows(*VALID_SPLIT), strict=True)
    return targets, ernie_mt.load(classifier.path).predict(texts)


def test_classifier_on_sorted_file_learns_the_task(classifier):
    assert classifier.result["f1"] > 0.9


def test_classifier_predictions_keep_the_label_spelling(class_predictions):
    _, predictions = class_predictions
    assert set(predictions) == {"Négatif", "01", "so so"}


def test_classifier_metrics_match_scikit_learn(classifier, class_predictions):
    assert classifier.result["accuracy"] == pytest.approx(accuracy_score(*class_predictions))
    assert classifier.result["f1"] == pytest.approx(f1_score(*class_predictions, average="macro"))


def test_binary_classifier_metrics_match_scikit_learn(base_model):
    def create_noisy_rows(count, seed):
        rng = random.Random(seed)
        rows = create_class_rows(count, seed)
        return [(text, int((label == "01") != (rng.random() < 0.2))) for text, label in rows]

    write_rows = make_tsv_writer("text", "label")
    keep_best = "classification/roc_auc"
    run = run_finetune(base_model, "noisy.tsv", write_rows, create_noisy_rows, keep_best=keep_best)
    targets = [str(label) for _, label in create_noisy_rows(*VALID_SPLIT)]
    predicted = predict_file(run.path, run.valid_file)
    scores = [row["1"] for row in predicted["probabilities"]]
    assert 0.6 < run.result["roc_auc"] == pytest.approx(roc_auc_score(targets, scores))
    assert run.result["matthews"] == pytest.approx(matthews_corrcoef(targets, predicted["labels"]))


def test_predict_json_is_one_line_with_labels_and_probabilities(classifier):
    [line] = run_cli(
        "predict", classifier.path, classifier.valid_file, "--json"
    ).stdout.splitlines()
    result = json.loads(line)
    assert result == predict_file(classifier.path, classifier.valid_file)
    assert result["labels"] == [max(row, key=row.get) for row in result["probabilities"]]


def test_predict_with_probabilities_for_regressor_raises(regressor):
    with pytest.raises(ConfigError, match="no probabilities"):
        ernie_mt.load(regressor.path).predict([("ka", "lo")], probabilities=True)


def test_evaluate_on_validation_file_reproduces_accuracy(classifier):
    metrics = ernie_mt.evaluate(classifier.path, classifier.valid_file)
    assert metrics["accuracy"] == pytest.approx(classifier.result["accuracy"])


def test_evaluate_skips_unlabelled_rows_and_repeated_headers(classifier, tmp_path):
    path = tmp_path / "test.tsv"
    path.write_text(f"Review\tmood\nka\t-\n{classifier.valid_file.read_text()}")
    metrics = ernie_mt.evaluate(classifier.path, path)
    assert metrics["count"] == 90
    assert metrics["accuracy"] == pytest.approx(classifier.result["accuracy"])


def test_regressor_on_numeric_labels_learns_the_task(regressor):
    assert regressor.result["task"] == "regression"
    assert regressor.result["rmse"] < 300


def test_regressor_metrics_match_predictions_on_the_label_scale(regressor):
    rows = create_score_rows(*VALID_SPLIT)
    predictions = ernie_mt.load(regressor.path).predict([row[:2] for row in rows])
    targets = [row[2] for row in rows]
    expected_spearman = spearmanr(targets, predictions)[0]
    expected_rmse = np.sqrt(np.mean(np.subtract(targets, predictions) ** 2))
    assert regressor.result["spearman"] == pytest.approx(expected_spearman, abs=1e-3)
    assert regressor.result["rmse"] == pytest.approx(expected_rmse, rel=1e-3)


def test_tagger_learns_the_task(tagger):
    assert tagger.result["f1"] > 0.95


def test_tagger_on_long_sentences_tags_and_scores_every_word(tagger):
    sentences, targets = zip(*create_tagged_sentences(*VALID_SPLIT), strict=True)
    predictions = ernie_mt.load(tagger.path).predict(sentences)
    assert list(map(len, predictions)) == list(map(len, sentences))
    assert tagger.result["count"] == sum(map(len, sentences))
    expected_accuracy = accuracy_score(np.concatenate(targets), np.concatenate(predictions))
    assert tagger.result["accuracy"] == pytest.approx(expected_accuracy)


def test_retriever_improves_on_the_base_model(retriever):
    assert retriever.result["mrr"] > read_metrics(retriever.path, "valid")[0]["retrieval/mrr"]


def test_retriever_recall_matches_its_normalized_embeddings(retriever):
    queries, positives = zip(*create_search_rows(*VALID_SPLIT), strict=True)
    model, candidates = ernie_mt.load(retriever.path), sorted(set(positives))
    query_embeddings = model.embed(queries)
    assert np.linalg.norm(query_embeddings, axis=1) == pytest.approx(1, abs=1e-5)
    rankings = (-query_embeddings @ model.embed(candidates).T).argsort(axis=1)
    is_positive = rankings == np.array([[candidates.index(positive)] for positive in positives])
    for k in (1, 10):
        expected = is_positive[:, :k].any(axis=1).mean()
        assert retriever.result[f"recall_at_{k}"] == pytest.approx(expected)


@pytest.fixture(scope="module")
def overfitted_run(base_model, tmp_path_factory):
    """Its validation labels are permuted, so training raises the validation loss.

    Returns the run, and the function of `out` and further settings that trained it.
    """
    directory, header = tmp_path_factory.mktemp("overfitted"), ["text", "label"]
    permutation = dict(zip(labelled.CLASSES.values(), ["01", "so so", "Négatif"], strict=True))
    rows = [(text, permutation[label]) for text, label in create_class_rows(*VALID_SPLIT)]
    valid = write_tsv(directory / "valid.tsv", header, rows)
    train = write_tsv(directory / "train.tsv", header, create_class_rows(*TRAIN_SPLIT))
    settings = {"valid": valid, "keep_best": "loss", "validation_steps": 8, "text_column": "TEXT"}
    finetune = partial(ernie_mt.finetune, base_model, train, **FINETUNE_SETTINGS | settings)
    return FinetunedRun(directory / "run", train, valid, finetune(directory / "run")), finetune


def test_keep_best_with_worse_later_steps_publishes_the_best(overfitted_run):
    run, _ = overfitted_run
    best = min(read_metrics(run.path, "valid"), key=lambda record: record["loss"])
    assert run.result["best_step"] == best["step"] < 80
    assert ernie_mt.evaluate(run.path, run.valid_file)["loss"] == pytest.approx(best["loss"])


def test_keep_best_keeps_only_the_best_and_last_checkpoints(overfitted_run):
    run, _ = overfitted_run
    assert list_saved_steps(run.path) == [run.result["best_step"], 80]


def test_finetune_repeated_returns_the_same_result(overfitted_run):
    run, finetune = overfitted_run
    assert finetune(run.path) == run.result


def test_finetune_repeated_with_edited_validation_file_raises(overfitted_run):
    run, finetune = overfitted_run
    lines = run.valid_file.read_text().splitlines(keepends=True)
    run.valid_file.write_text("".join(lines[:-1]))
    try:
        with pytest.raises(ResumeError, match="validation data"):
            finetune(run.path)
    finally:
        run.valid_file.write_text("".join(lines))


def test_overwrite_with_unknown_keep_best_raises_and_keeps_the_model(overfitted_run, tmp_path):
    run, finetune = overfitted_run
    copy = shutil.copytree(run.path, tmp_path / "run")
    with pytest.raises(ConfigError, match=r"classification/f2.*did you mean classification/f1"):
        finetune(copy, overwrite=True, keep_best="classification/f2")
    assert (copy / "model.safetensors").exists()


def test_overwrite_without_keep_best_removes_the_previous_model(overfitted_run, tmp_path):
    run, finetune = overfitted_run
    copy = shutil.copytree(run.path, tmp_path / "run")
    finetune(copy, overwrite=True, keep_best=None, num_train_steps=2)
    assert not (copy / "model.safetensors").exists()


def test_finetune_with_other_labels_initializes_a_new_head(classifier, tmp_path, capsys):
    rows = [(text, f"not {label}") for text, label in create_class_rows(90, 0)]
    train = write_tsv(tmp_path / "train.tsv", ["text", "label"], rows)
    ernie_mt.finetune(classifier.path, train, tmp_path / "run", num_train_steps=1)
    assert f"{NEW_TENSORS}: heads.classification.weight" in capsys.readouterr().err


def test_fill_with_finetuned_model_raises(classifier):
    with pytest.raises(InputError, match="masked-LM head"):
        ernie_mt.load(classifier.path).fill("[MASK]")


def test_pretraining_a_finetuned_model_initializes_a_new_lm_head(
    classifier, corpus, tmp_path, capsys
):
    settings = {"corpus": corpus.directory, "task_group_json": "mlm", "num_train_steps": 1}
    ernie_mt.train(**settings, init_checkpoint=classifier.path, out=tmp_path)
    assert f"{NEW_TENSORS}: lm_head.dense.weight" in capsys.readouterr().err


@pytest.fixture(scope="module", params=[False, True], ids=["variable_shapes", "fixed_shapes"])
def joint_run(request, fast_settings, tmp_path_factory):
    """The path, settings and result of pretraining with every labelled task in the group."""
    directory = tmp_path_factory.mktemp("joint")
    tables = {
        "classification": write_tsv(directory / "a.tsv", ["text", "y"], create_class_rows(300, 0)),
        "regression": write_tsv(
            directory / "b.tsv", ["a", "b", "score"], create_score_rows(300, 0)
        ),
        "tagging": write_conll(directory / "c.txt", create_tagged_sentences(300, 0), " "),
        "retrieval": write_tsv(directory / "d.tsv", ["q", "p"], create_search_rows(300, 0)),
        "multi_label": write_jsonl(directory / "e.jsonl", labelled.create_multi_label_rows(300, 0)),
        "question_answering": write_jsonl(
            directory / "f.jsonl", labelled.create_question_rows(99, 0)
        ),
        "reranking": write_tsv(
            directory / "g.tsv", ["query", "passage", "y"], labelled.create_relevance_rows(60, 0)
        ),
    }
    group = [{"task_name": "mlm"}, {"task_name": "token_overlap", "optional": True}]
    group += [{"task_name": name, "table": str(path)} for name, path in tables.items()]
    settings = fast_settings | {"task_group_json": group, "fixed_shapes": request.param}
    run = directory / "run"
    return run, settings, ernie_mt.train(**settings | {"num_train_steps": 20}, out=run)


def test_joint_run_validates_every_task(joint_run):
    *_, result = joint_run
    names = ["classification/f1", "regression/spearman", "tagging/f1", "retrieval/mrr", "lm_loss"]
    names += ["multi_label/f1", "question_answering/f1", "reranking/mrr"]
    assert all(np.isfinite(result[name]) for name in names)


@pytest.mark.slow
def test_joint_run_on_two_threads_matches_one_thread(joint_run, tmp_path):
    """Two threads slice each micro-batch between its examples."""
    _, settings, _ = joint_run
    if settings["fixed_shapes"]:
        pytest.skip("a micro-batch with fixed shapes is not sliced")
    settings = settings | {"num_train_steps": 20, "batch_size": 1024}
    expected, actual = (
        ernie_mt.train(**settings | {"threads": count}, out=tmp_path / str(count))
        for count in (1, 2)
    )
    for name in ("multi_label/loss", "question_answering/loss", "reranking/loss"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)


def test_inspect_of_joint_group_shows_scores_on_the_label_scale(joint_run):
    _, settings, _ = joint_run
    examples = ernie_mt.inspect(**settings)["tasks"]["regression"]["examples"]
    assert examples[0]["label"].endswith(".5")


def test_predict_with_several_heads_needs_a_head_name(joint_run):
    model = ernie_mt.load(joint_run[0])
    with pytest.raises(InputError, match="--head"):
        model.predict(["ka"])
    assert len(model.predict(["ka lo mi"], head="tagging")[0]) == 3


def test_joint_run_with_inline_group_resumes_from_run_yaml(joint_run, tmp_path):
    run = shutil.copytree(joint_run[0], tmp_path / "run")
    assert ernie_mt.train(out=run, num_train_steps=22)["step"] == 22


@pytest.fixture
def edge_case_file(tmp_path):
    """With a byte order mark and CRLF line endings."""
    path = tmp_path / "texts.txt"
    path.write_bytes("\r\n".join([*EDGE_CASE_LINES, ""]).encode("utf-8-sig"))
    return path


def test_predict_command_prints_one_line_per_input_line(classifier, edge_case_file):
    model = ernie_mt.load(classifier.path)
    expected = [model.predict([line])[0] if line.strip() else "" for line in EDGE_CASE_LINES]
    process = run_cli("predict", classifier.path, edge_case_file)
    assert process.stdout.split("\n") == [*expected, ""]
    assert "Truncated 1 of 7" in process.stderr


def test_embed_command_writes_one_row_per_input_line(classifier, edge_case_file, tmp_path):
    model, output = ernie_mt.load(classifier.path), tmp_path / "embeddings.npy"
    process = run_cli("embed", classifier.path, edge_case_file, "--out", output, "--json")
    assert json.loads(process.stdout)["truncated"] == 1
    expected = [model.embed([line])[0] for line in EDGE_CASE_LINES]
    np.testing.assert_allclose(np.load(output), expected, atol=1e-5)


def test_embed_command_with_existing_output_needs_overwrite(classifier, edge_case_file, tmp_path):
    output = tmp_path / "embeddings.npy"
    embed_file(classifier.path, edge_case_file, output)
    process = run_cli("embed", classifier.path, edge_case_file, "--out", output)
    assert process.returncode == 2
    assert "--overwrite" in process.stderr


def test_predict_on_text_that_resembles_conll_reads_lines(classifier, tmp_path):
    path = tmp_path / "names.txt"
    path.write_text("ka lo\nmi tu\nsa vo\n\n" * 4)
    assert len(predict_file(classifier.path, path)["labels"]) == 16


def test_predict_on_pairs_reads_labelled_and_headerless_files(regressor, tmp_path):
    pairs = [row[:2] for row in create_score_rows(*VALID_SPLIT)]
    headerless = write_tsv(tmp_path / "headerless.tsv", pairs[0], pairs[1:])
    expected = ernie_mt.load(regressor.path).predict(pairs)
    assert predict_file(regressor.path, regressor.valid_file)["labels"] == expected
    assert predict_file(regressor.path, headerless)["labels"] == expected


def test_predict_on_conll_keeps_each_word_on_its_line(tagger, tmp_path):
    path = tmp_path / "test.conll"
    path.write_text(f"-DOCSTART- O\n\n\n{tagger.valid_file.read_text()}\n")
    output = "\n".join(collect_predicted_lines(tagger.path, path))
    assert get_first_column(output) == ["", *get_first_column(path.read_text())[1:-1]]


def test_predict_on_conllu_keeps_each_word_on_its_line(tagger, tmp_path):
    path = tmp_path / "test.conllu"
    path.write_text(labelled.CONLLU)
    words = get_first_column("\n".join(collect_predicted_lines(tagger.path, path)))
    assert words == ["", "", "We", "", "do", "n't", "sleep", "", "Cats", "", "sleep", ""]


@pytest.fixture(params=["csv.csv", "csv.tsv", "pandas.csv", "pandas.tsv"])
def random_table(request, tmp_path):
    """A table's path and its texts. The filename's stem is the library that writes it."""
    path = tmp_path / request.param
    return path, labelled.write_random_table(path, path.stem, random.Random(path.name), 60)


def test_predict_on_table_returns_one_label_per_row(random_table, classifier):
    path, texts = random_table
    labels = ernie_mt.load(classifier.path).predict(texts)
    expected = [label if text.strip() else "" for label, text in zip(labels, texts, strict=True)]
    assert collect_predicted_lines(classifier.path, path) == expected


def test_embed_on_table_returns_one_embedding_per_row(random_table, classifier, tmp_path):
    path, texts = random_table
    embed_file(classifier.path, path, tmp_path / "embeddings.npy")
    expected = ernie_mt.load(classifier.path).embed(texts)
    np.testing.assert_allclose(np.load(tmp_path / "embeddings.npy"), expected, atol=1e-5)


@pytest.mark.slow
def test_finetune_on_two_ranks_matches_single_rank(base_model, classifier, tmp_path):
    flags = ["--train", classifier.train_file, "--valid", classifier.valid_file, "--json"]
    flags += ["--micro_batches=2", "--epoch=1"]
    results = {}
    for nproc in (1, 2):
        run = tmp_path / str(nproc)
        process = run_cli("finetune", base_model, *flags, "--out", run, "--nproc", nproc)
        assert process.returncode == 0, process.stderr
        results[nproc] = json.loads(process.stdout)
    assert results[2]["count"] == 90
    assert results[2]["f1"] == pytest.approx(results[1]["f1"])


def run_in_transformers(run, directory, auto_class, *texts):
    """Export `run`, and return Transformers' first output for one example, and its `id2label`."""
    outputs, config, _ = export_and_run(run.path, directory, auto_class, *texts)
    return outputs[0][0].numpy(), config.id2label


def test_classifier_in_transformers_predicts_the_same_label(classifier, tmp_path):
    auto_class, text = "AutoModelForSequenceClassification", "tu mi sa"
    logits, labels = run_in_transformers(classifier, tmp_path, auto_class, text)
    assert [labels[logits.argmax()]] == ernie_mt.load(classifier.path).predict([text]) == ["so so"]
    [(_, probabilities)] = ernie_mt.load(classifier.path).predict([text], probabilities=True)
    expected = dict(zip(labels.values(), softmax(logits), strict=True))
    assert probabilities == pytest.approx(expected, abs=1e-5)


def test_regressor_in_transformers_predicts_the_same_score(regressor, tmp_path):
    auto_class, pair = "AutoModelForSequenceClassification", ("tu sa", "lo vo")
    expected, _ = run_in_transformers(regressor, tmp_path, auto_class, *pair)
    assert ernie_mt.load(regressor.path).predict([pair]) == pytest.approx(expected, abs=0.01)


def test_tagger_in_transformers_predicts_the_correct_tags(tagger, tmp_path):
    auto_class = "AutoModelForTokenClassification"
    logits, labels = run_in_transformers(tagger, tmp_path, auto_class, "ka lo tu mi")
    assert [labels[index] for index in logits.argmax(1)[1:-1]] == ["B-PER", "I-PER", "O", "B-LOC"]


def test_retriever_through_export_and_import_gives_the_same_embedding(retriever, tmp_path):
    exported, imported, text = tmp_path / "exported", tmp_path / "imported", "ka lo tu"
    hidden_states, _ = run_in_transformers(retriever, exported, "AutoModel", text)
    mean = hidden_states.mean(axis=0)
    ernie_mt.import_model(exported, imported)
    for model in (retriever.path, imported):
        [embedding] = ernie_mt.load(model).embed([text])
        np.testing.assert_allclose(embedding, mean / np.linalg.norm(mean), atol=1e-5)


@pytest.mark.parametrize("fixture_name", ["regressor", "tagger", "retriever"])
def test_export_to_paddle_inference_supports_each_head(fixture_name, base_model, request, tmp_path):
    # `export` raises if the exported program's outputs differ from the model's.
    ernie_mt.export(request.getfixturevalue(fixture_name).path, tmp_path, to="inference")
    assert (tmp_path / "inference.pdiparams").stat().st_size > 10_000
