"""Extractive question answering: its files, windows, metrics, and agreement with Transformers."""

import json
import random
import unicodedata

import numpy as np
import pandas as pd
import pytest
from finetune_fixtures import FINETUNE_SETTINGS, MODEL_CONFIGS, export_and_run, train_base_model
from helpers import write_jsonl
from labelled import create_question_rows, infer_task

import ernie_mt
from ernie_mt import DataError
from ernie_mt.batching.sampler import truncate_lengths
from ernie_mt.commands.apply import predict_file
from ernie_mt.corpus.builder.questions import read_question_rows
from ernie_mt.tasks.answer_metrics import score_answer
from ernie_mt.tasks.answer_spans import WindowedPassage, find_best_answer, split_windows
from ernie_mt.tokenization.offsets import NormalizedText

# It is indented and has a decomposed accent and CRLF, so normalization moves its offsets.
PASSAGE = "  cafe\u0301 one\r\ntwo one"
TEXT, START = "café one\ntwo one", PASSAGE.rindex("one")
QUESTIONS = [
    {"question": "q1", "answers": [{"text": "one", "answer_start": START}]},
    {"question": "q2", "answers": [], "is_impossible": True},
]
PARAGRAPH = {"context": PASSAGE, "qas": QUESTIONS}
SQUAD = {"version": "v2.0", "data": [{"title": "t", "paragraphs": [PARAGRAPH]}]}
FLAT = [
    {"question": "q1", "context": PASSAGE, "answers": {"text": ["one"], "answer_start": [START]}},
    {"question": "q2", "context": PASSAGE, "answers": {"text": [], "answer_start": []}},
]
COLUMNS = {"question": ["q1", "q2"], "context": PASSAGE, "answer": ["one", None]}
FILES = {
    "squad.json": json.dumps(SQUAD),
    "indented.json": json.dumps(SQUAD, indent=2),
    "wrapped.json": json.dumps(SQUAD).replace('"data"', '\n"data"'),
    "articles.json": json.dumps(SQUAD["data"]),
    "paragraphs.jsonl": json.dumps(PARAGRAPH),
    "flat.jsonl": "\n".join(map(json.dumps, FLAT)),
    "flat.json": json.dumps({"data": FLAT}),
    "columns.csv": pd.DataFrame(COLUMNS | {"answer_start": [START, None]}).to_csv(),
}
VALID_ROWS = create_question_rows(60, 1)


def read_questions(path, **options):
    return list(read_question_rows(path, infer_task(path, **options).table_format, "utf-8"))


@pytest.mark.parametrize("name", FILES)
def test_each_layout_gives_the_same_rows(name, tmp_path):
    (tmp_path / name).write_text(FILES[name], newline="")
    rows = [(*row.texts, row.labels, row.answer_span) for row in read_questions(tmp_path / name)]
    assert rows == [("q1", TEXT, ["one"], (13, 16)), ("q2", TEXT, [], None)]
    assert infer_task(tmp_path / name).options.unanswerable


@pytest.mark.parametrize(
    ("answer", "span"),
    [
        ({"text": "on", "answer_start": 8}, (9, 11)),
        ("on", (4, 6)),
        ({"text": "a\xa0on", "answer_start": 7}, (7, 11)),
    ],
)
def test_answer_without_its_offset_is_located_and_reported(answer, span, tmp_path):
    record = {"question": "q", "context": "one on a on", "answers": [answer]}
    [row] = read_questions(write_jsonl(tmp_path / "a.jsonl", [record]))
    assert row.answer_span == span
    assert "answer_start" in row.correction


def test_answer_outside_its_passage_raises_unless_skipped(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [FLAT[0], FLAT[0] | {"answers": ["three"]}])
    with pytest.raises(DataError, match=r"line 2: the answer 'three'.*--skip_unlabelled"):
        infer_task(path)
    assert "not in the passage" in read_questions(path, skip_unlabelled=True)[1].skip_reason


def test_answer_object_written_as_a_string_names_the_cause(tmp_path):
    pd.DataFrame(FLAT).to_csv(tmp_path / "a.csv")
    with pytest.raises(DataError, match="written as a string"):
        infer_task(tmp_path / "a.csv")


def test_normalized_spans_map_to_equivalent_raw_substrings():
    rng = random.Random(0)
    pieces = ["e\u0301", "\u1112\u1161\u11ab", "a\r\nb", "\u212b", "q\u0307\u0323", "好", "\u0958"]
    parts = rng.choices(pieces, k=40)
    text = NormalizedText(" \n" + "".join(parts))
    normalized = [unicodedata.normalize("NFC", part.replace("\r", "")) for part in parts]
    offsets = np.cumsum([0, *map(len, normalized)])
    assert list(map(text.slice_raw, offsets[:-1], offsets[1:])) == parts


@pytest.mark.parametrize("max_seq_len", [8, 9, 32, 384])
def test_windows_cover_the_passage_and_are_never_truncated(max_seq_len):
    for question_length in (1, 3, 14, 15, 500):
        for passage_length in (*range(1, 70), 1000):
            windows = split_windows(question_length, passage_length, max_seq_len)
            assert set().union(*windows) == set(range(passage_length))
            for length in set(map(len, windows)):
                assert truncate_lengths([question_length, length], max_seq_len)[1] == length


def test_best_answer_matches_exhaustive_search():
    rng, letters = np.random.default_rng(0), "abcdefghijkl"
    windows = [range(8), range(4, 12)]
    item = WindowedPassage(NormalizedText(letters), [(i, i + 1) for i in range(12)], windows)
    for logits in rng.normal(size=(50, 2, 9, 2)):
        logits[:, 0] += 1.5
        candidates = [(logits[:, 0].sum(axis=1).min(), "")] + [
            (rows[1 + first, 0] + rows[1 + last, 1], letters[window[first] : window[last] + 1])
            for window, rows in zip(windows, logits, strict=True)
            for first in range(8)
            for last in range(first, min(first + 3, 8))
        ]
        assert find_best_answer(logits.reshape(-1, 2), item, 3, True).text == max(candidates)[1]


@pytest.mark.parametrize(
    ("prediction", "targets", "expected"),
    [
        ("The U.S. Army!", ["navy", "us  army"], (1, 1)),
        ("cat cat dog", ["a cat", "cat and cat"], (0, 2 / 3)),
        ("then", ["n"], (0, 0)),
        ("“x”", ["x"], (0, 0)),
        ("北京", ["北京大学"], (0, 0)),
        ("", ["cat"], (0, 0)),
        ("cat", [], (0, 0)),
        ("", [], (1, 1)),
    ],
)
def test_english_scores_follow_the_squad_rules(prediction, targets, expected):
    assert score_answer(prediction, targets, "An English passage") == pytest.approx(expected)


def test_chinese_scores_count_characters_without_punctuation():
    passage = "北京大学建于1898年。"
    assert score_answer("《北京大学》", ["北京 大学"], passage) == (1, 1)
    assert score_answer("于1898年。", ["1898年"], passage) == (0, pytest.approx(0.8))


@pytest.fixture(scope="module", params=MODEL_CONFIGS)
def run(request, fast_settings, tmp_path_factory):
    """The path, validation file and result of a run in which most passages need several windows."""
    directory = tmp_path_factory.mktemp("questions")
    model = train_base_model(request.param, directory, fast_settings)
    valid, path = write_jsonl(directory / "valid.jsonl", VALID_ROWS), directory / "tuned"
    settings = FINETUNE_SETTINGS | {"valid": valid, "max_seq_len": 32, "batch_size": 512}
    return path, valid, ernie_mt.finetune(model, create_question_rows(400, 0), path, **settings)


@pytest.mark.parametrize("options", [{}, {"unanswerable": False}, {"max_answer_tokens": 1}])
def test_metrics_are_those_of_the_predictions(run, options):
    path, valid, result = run
    labels = predict_file(path, valid, **options)["labels"]
    scores = [
        score_answer(label, row["answers"]["text"], row["context"])
        for label, row in zip(labels, VALID_ROWS, strict=True)
    ]
    metrics = ernie_mt.evaluate(path, valid, **options)
    assert [metrics["exact_match"], metrics["f1"]] == pytest.approx(np.mean(scores, axis=0))
    assert (metrics["exact_match"] > 0.95) == (metrics["f1"] == result["f1"]) == (not options)
    assert metrics["count"] == len(VALID_ROWS)


def test_answer_is_a_substring_of_the_unnormalized_passage(run, tmp_path):
    context = " tu\r\nsa\u0301 vo " + "tu sa " * 40 + "KA\r\nlo ni bu"
    paragraphs = [{"context": text, "qas": [{"question": "mi"}]} for text in (context, "")]
    path = write_jsonl(tmp_path / "a.json", [{"data": [{"paragraphs": paragraphs}]}])
    assert predict_file(run[0], path)["labels"] == ["KA\r\nlo", ""]


def test_long_question_is_truncated_and_counted(run):
    model = ernie_mt.load(run[0])
    model.predict([("mi " * 50, "tu ka lo"), ("mi", "tu sa " * 50)])
    assert model.truncated == 1


def test_export_gives_the_same_answer_and_loss_in_transformers(run, tmp_path):
    pair, exported = ("tu mi", "sa vo ka lo ni"), tmp_path / "exported"
    outputs, _, inputs = export_and_run(run[0], exported, "AutoModelForQuestionAnswering", *pair)
    logits = [outputs.start_logits[0], outputs.end_logits[0]]
    rows = [0, *(row for row, text in enumerate(inputs.sequence_ids()) if text == 1)]
    probability = np.prod([side[rows].softmax(0).max().item() for side in logits])
    [prediction] = ernie_mt.load(run[0]).predict([pair], probabilities=True)
    assert prediction.probabilities == {"ka lo": pytest.approx(probability, abs=1e-5)}

    # Two rows, so that each softmax must exclude the other's tokens.
    record = {"question": pair[0], "context": pair[1]}
    records = [
        record | {"answers": {"text": ["vo ka"], "answer_start": [3]}},
        record | {"answers": []},
    ]
    targets = [inputs.char_to_token(offset, sequence_index=1) for offset in (3, 7)]
    losses = [
        -side.log_softmax(0)[[row, 0]].numpy() for side, row in zip(logits, targets, strict=True)
    ]
    assert ernie_mt.evaluate(run[0], records)["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


def test_export_to_paddle_inference_has_the_head(run, tmp_path):
    # `export` raises if the exported program's outputs differ from the model's.
    ernie_mt.export(run[0], tmp_path, to="inference")
    assert "token_heads.question_answering" in (tmp_path / "inference.json").read_text()
