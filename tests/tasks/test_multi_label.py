"""Multi-label classification, against scikit-learn and Transformers."""

import json

import numpy as np
import pandas as pd
import pytest
from finetune_fixtures import FINETUNE_SETTINGS, export_and_run, train_base_model
from helpers import write_jsonl
from labelled import CLASSES, create_multi_label_rows, infer_task, read_examples
from sklearn.metrics import f1_score, log_loss, roc_auc_score

import ernie_mt
from ernie_mt import DataError
from ernie_mt.commands.apply import predict_file

LABELS = [["joy", "so so"], [], ["fear"], ["fear", "joy"]]
EXPECTED = [(f"text {index}", *labels) for index, labels in enumerate(LABELS)]
NAMES = ["fear", "joy", "so so"]
VALID_ROWS = create_multi_label_rows(90, 1)


def write_table(path, cells):
    frame = pd.DataFrame({"text": [f"text {i}" for i in range(len(cells))], "labels": cells})
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_json(path, orient="records", lines=True)
    return path


def test_column_of_lists_implies_the_task(tmp_path):
    assert read_examples(write_table(tmp_path / "a.jsonl", LABELS)) == EXPECTED


@pytest.mark.parametrize(
    "serialize",
    [
        *(str, json.dumps, np.array, tuple, ",".join, "; ".join, "|".join, "、".join),
        lambda labels: list(np.array(labels)),
        lambda labels: f"[{', '.join(labels)}]",
    ],
)
def test_labels_written_as_text_are_split(serialize, tmp_path):
    path = write_table(tmp_path / "a.csv", [str(serialize(labels)) for labels in LABELS])
    assert read_examples(path, task="multi_label") == EXPECTED


@pytest.mark.parametrize(
    ("filename", "cells"),
    [
        ("a.jsonl", [[1, 2], [], [0], [0, 1]]),
        ("a.csv", ["1 2", "", "0", "0 1"]),
        ("a.jsonl", [[0, 1, 1], [0, 0, 0], [1, 0, 0], [1, 1, 0]]),
        ("a.csv", ["[0. 1. 1.]", "[0. 0. 0.]", "[1. 0. 0.]", "[1. 1. 0.]"]),
    ],
)
def test_indices_and_multi_hot_lists_select_label_names(filename, cells, tmp_path):
    path = write_table(tmp_path / filename, cells)
    assert read_examples(path, task="multi_label", label_names=NAMES) == EXPECTED


@pytest.mark.parametrize(
    ("filename", "cells", "message"),
    [
        ("a.csv", ["a,b", "a|b"], r"line 3.*',' or '\|'.*--label_separator"),
        ("a.csv", ["a b", "b"], "no row has several labels.*--label_separator"),
        ("a.csv", ["a,b", "A"], "another spelling"),
        ("a.csv", ["{'a': 1, 'b': 0}"], "line 2: cannot split"),
        ("a.jsonl", [["a", "b"], None], "line 2: the labels are missing"),
        ("a.jsonl", [["O", "B-PER", "O"]], "line 1: a label is empty or repeated"),
        ("a.jsonl", [[0, 1, 1], [0, 1]], "line 2: 2 zeros and ones"),
    ],
)
def test_ambiguous_labels_are_rejected(filename, cells, message, tmp_path):
    with pytest.raises(DataError, match=message):
        infer_task(write_table(tmp_path / filename, cells), task="multi_label")


def test_flags_decide_the_separator_and_skip_unlabelled_rows(tmp_path):
    path = write_table(tmp_path / "a.csv", ["a,b c", "", "c"])
    options = {"task": "multi_label", "label_separator": " ", "skip_unlabelled": True}
    assert read_examples(path, **options) == [("text 0", "a,b", "c"), ("text 2", "c")]


@pytest.fixture(scope="module")
def run(fast_settings, tmp_path_factory):
    """The path, the validation file and the result of a fine-tuning run."""
    directory = tmp_path_factory.mktemp("multi_label")
    model = train_base_model("classic", directory, fast_settings)
    train, valid = create_multi_label_rows(600, 0), write_jsonl(directory / "a.jsonl", VALID_ROWS)
    path = directory / "tuned"
    return path, valid, ernie_mt.finetune(model, train, path, valid=valid, **FINETUNE_SETTINGS)


def test_metrics_and_loss_match_scikit_learn_on_the_predictions(run):
    path, valid, result = run
    predicted, names = predict_file(path, valid), list(CLASSES.values())
    targets = np.array([[name in row["labels"] for name in names] for row in VALID_ROWS])
    decisions = [[name in labels for name in names] for labels in predicted["labels"]]
    scores = np.array([[row[name] for name in names] for row in predicted["probabilities"]])
    assert 0.8 < result["f1"] == pytest.approx(f1_score(targets, decisions, average="macro"))
    assert result["micro_f1"] == pytest.approx(f1_score(targets, decisions, average="micro"))
    assert result["roc_auc"] == pytest.approx(roc_auc_score(targets, scores))
    expected_loss = log_loss(targets.ravel(), scores.ravel())
    assert ernie_mt.evaluate(path, valid)["loss"] == pytest.approx(expected_loss, rel=1e-4)


def test_predicted_lines_separate_labels_by_tabs(run):
    path, valid, _ = run
    lines = []
    predict_file(path, valid, lines.append)
    assert lines == ["\t".join(labels) for labels in predict_file(path, valid)["labels"]]


def test_export_gives_the_same_probabilities_in_transformers(run, tmp_path):
    auto_class, text = "AutoModelForSequenceClassification", "tu mi sa ka"
    outputs, config, _ = export_and_run(run[0], tmp_path, auto_class, text)
    assert config.problem_type == "multi_label_classification"
    expected = dict(
        zip(config.id2label.values(), outputs.logits[0].sigmoid().tolist(), strict=True)
    )
    [prediction] = ernie_mt.load(run[0]).predict([text], probabilities=True)
    assert prediction.probabilities == pytest.approx(expected, abs=1e-5)
