"""A fine-tuned Transformers model is imported with its head and labels, and exported again."""

import json

import numpy as np
import pytest
from helpers import SMALL, write_json
from labelled import write_tsv

import ernie_mt
from ernie_mt import DataError
from ernie_mt.commands.apply import predict_file

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LABELS = {"id2label": {0: "z", 1: "a", 2: "m"}}
HEADS = {
    "classification": ("SequenceClassification", LABELS),
    "multi_label": (
        "SequenceClassification",
        LABELS | {"problem_type": "multi_label_classification"},
    ),
    "regression": ("SequenceClassification", {"num_labels": 1, "problem_type": "regression"}),
    "reranking": ("SequenceClassification", {"num_labels": 1}),
    "tagging": ("TokenClassification", LABELS),
    "question_answering": ("QuestionAnswering", {}),
}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
PAIR = ("a b", "c d e f")


def save_model(directory, task, architecture="Bert", **overrides):
    torch.manual_seed(0)
    suffix, values = HEADS[task]
    model_class = getattr(transformers, f"{architecture}For{suffix}")
    sizes = SMALL | {"intermediate_size": 48, "vocab_size": len(VOCABULARY), "pad_token_id": 0}
    model = model_class(model_class.config_class(**sizes | values | overrides))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(VOCABULARY))
    return model.eval()


def run_model(model, first, second=None):
    """Return the logits of one text or pair; for an answer, as [tokens, 2]."""
    words = f"[CLS] {first} [SEP]".split()
    segment_ids = [0] * len(words)
    words += f"{second} [SEP]".split() if second else []
    inputs = {"input_ids": torch.tensor([list(map(VOCABULARY.index, words))])}
    if model.config.model_type == "bert":
        inputs["token_type_ids"] = torch.tensor([(segment_ids + [1] * len(words))[: len(words)]])
    with torch.no_grad():
        outputs = model(**inputs)
    return torch.stack(outputs[:2], -1)[0] if "start_logits" in outputs else outputs.logits[0]


def compute_expected(task, model, texts):
    """Return the probabilities that `predict` must give or, for regression, the score."""
    logits, names = run_model(model, *texts), model.config.id2label.values()
    if task == "regression":
        return pytest.approx(logits.item(), abs=1e-4)
    if task == "question_answering":
        starts, ends = logits[[0, 4, 5, 6, 7]].softmax(0)[1:].T
        scores = torch.outer(starts, ends).triu()
        first, last = divmod(scores.argmax().item(), 4)
        answer = " ".join(texts[1].split()[first : last + 1])
        return pytest.approx({answer: scores.max().item()}, abs=1e-5)
    values = logits.softmax(-1) if task in ("classification", "tagging") else logits.sigmoid()
    rows = [
        pytest.approx(dict(zip(names, row, strict=True)), abs=1e-5)
        for row in values.reshape(-1, len(names)).tolist()
    ]
    return rows[1:-1] if task == "tagging" else rows[0]


@pytest.mark.parametrize("architecture", ["Bert", "ModernBert"])
@pytest.mark.parametrize("task", HEADS)
def test_imported_head_predicts_and_exports_as_its_source(task, architecture, tmp_path):
    source, imported, exported = (tmp_path / name for name in ("source", "imported", "exported"))
    model = save_model(source, task, architecture)
    result = ernie_mt.import_model(source, imported)
    assert (result["head"], result["fresh"], result["unused"]) == (task, [], [])

    items = {"tagging": [PAIR[1:]], "question_answering": [PAIR]}.get(task, [PAIR, PAIR[:1]])
    inputs = [texts if len(texts) == 2 else texts[0] for texts in items]
    predictions = ernie_mt.load(imported, 1).predict(inputs, probabilities=task != "regression")
    actual = [getattr(prediction, "probabilities", prediction) for prediction in predictions]
    assert actual == [compute_expected(task, model, texts) for texts in items]

    assert ernie_mt.export(imported, exported, to="transformers")["class"] == type(model).__name__
    copy = type(model).from_pretrained(exported).eval()
    np.testing.assert_allclose(run_model(copy, *PAIR), run_model(model, *PAIR), atol=1e-5)
    assert copy.config.problem_type == model.config.problem_type
    if task not in ("regression", "question_answering"):
        assert copy.config.id2label == model.config.id2label


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    save_model(directory / "source", "classification")
    ernie_mt.import_model(directory / "source", directory / "imported")
    return directory / "imported"


@pytest.mark.parametrize(
    ("filename", "content", "item"),
    [
        ("a.txt", "a b\n", "a b"),
        ("a.txt", "a b\tc d e f\n", PAIR),
        ("a.tsv", "sentence\tlabel\na b\t0\n", "a b"),
        ("a.csv", "premise,hypothesis\na b,c d e f\n", PAIR),
        ("a.jsonl", '{"query": "a b", "passage": "c d e f"}', PAIR),
    ],
)
def test_file_decides_between_texts_and_pairs(classifier, filename, content, item, tmp_path):
    (tmp_path / filename).write_text(content)
    [(_, expected)] = ernie_mt.load(classifier).predict([item], probabilities=True)
    assert predict_file(classifier, tmp_path / filename)["probabilities"] == [expected]


def test_headerless_text_with_a_number_needs_its_column(classifier, tmp_path):
    (tmp_path / "a.tsv").write_text("a b\t0\n")
    with pytest.raises(DataError, match="--text_column"):
        predict_file(classifier, tmp_path / "a.tsv")


def test_evaluate_and_finetune_start_from_the_imported_head(classifier, tmp_path):
    pairs = [(first, f"{second} a") for first in "abcdefgh" for second in "abcdefgh"]
    predictions = ernie_mt.load(classifier).predict(pairs, probabilities=True)
    labels = ["zam"[index % 3] for index in range(len(pairs))]
    expected = -np.mean(
        [np.log(row[label]) for (_, row), label in zip(predictions, labels, strict=True)]
    )
    header, rows = ["premise", "hypothesis", "gold_label"], np.column_stack([pairs, labels])
    valid = write_tsv(tmp_path / "valid.tsv", header, rows)
    assert ernie_mt.evaluate(classifier, valid)["loss"] == pytest.approx(expected, rel=1e-4)

    # Its labels are sorted, unlike the head's.
    train = write_tsv(
        tmp_path / "train.tsv", header, [("h h h", "g " * 9, label) for label in "zam"]
    )
    ernie_mt.finetune(classifier, train, tmp_path / "run", valid=valid, num_train_steps=1)
    first_line = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[0]
    assert json.loads(first_line)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"classifier_pooling": "mean"}, "classifier_pooling mean"),
        ({"problem_type": "regression"}, "one output, not 3"),
        ({"id2label": {"0": "a", "1": "b"}}, "the shape [32, 2]"),
    ],
)
def test_unsupported_head_is_reported_and_unused(change, reason, tmp_path, capsys):
    save_model(tmp_path / "source", "classification", "ModernBert")
    path = tmp_path / "source/config.json"
    write_json(path, json.loads(path.read_text()) | change)
    result = ernie_mt.import_model(tmp_path / "source", tmp_path / "imported")
    assert "classifier.weight" in result["unused"]
    assert reason in capsys.readouterr().err
