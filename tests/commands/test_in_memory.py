"""Texts and labelled rows in memory give the results of the same data in a file."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import make_documents, read_metrics
from labelled import create_class_rows, write_tsv

import ernie_mt
from ernie_mt.corpus.in_memory import write_in_memory_data

ROWS = [("a warm film", 1), ("a dull film", 0)]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
FRAME = pd.DataFrame(RECORDS)


def read_records(value):
    with write_in_memory_data({"data": value}) as paths:
        return list(map(json.loads, paths["data"].read_text().splitlines())) if paths else None


@pytest.mark.parametrize(
    "create_rows",
    [
        lambda: RECORDS,
        lambda: iter(RECORDS),
        lambda: ROWS,
        lambda: FRAME,
        lambda: FRAME.itertuples(index=False),
        lambda: (row for _, row in FRAME.iterrows()),
        lambda: [(text, np.int64(label)) for text, label in ROWS],
    ],
    ids=["dicts", "iterator", "tuples", "frame", "named tuples", "series", "numpy labels"],
)
def test_each_form_of_rows_gives_the_same_records(create_rows):
    assert read_records(create_rows()) == RECORDS


@pytest.mark.parametrize("container", [list, iter, pd.Series, np.array])
def test_each_container_of_texts_gives_the_same_records(container):
    texts = make_documents(5)
    assert read_records(container(texts)) == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    "value",
    [
        "texts",
        ["wiki", "books/*.jsonl"],
        ["my texts"],
        ["my first texts/part one.txt"] * 9,
        ["/my texts" * 20 + "/*"],
        ["./语料" * 50],
    ],
)
def test_paths_are_not_taken_for_texts(value):
    assert read_records(value) is None


def test_iterator_of_paths_is_not_taken_for_texts(text_file, tokenizer_directory, tmp_path, corpus):
    for index, paths in enumerate([iter([text_file]), {str(text_file)}]):
        result = ernie_mt.prepare(paths, tokenizer_directory, tmp_path / str(index))
        assert result["documents"] == len(corpus)


def test_unusable_item_is_named():
    with pytest.raises(ernie_mt.DataError, match="item 2"):
        read_records([{"text": "one"}, 5])


def test_training_on_texts_matches_their_file_and_resumes(
    fast_settings, tokenizer_directory, trained_run, tmp_path
):
    settings = fast_settings | {"corpus": make_documents(400), "tokenizer": tokenizer_directory}
    result = ernie_mt.train(**settings, out=tmp_path)
    assert result["lm_loss"] == read_metrics(trained_run, "valid")[-1]["lm_loss"]
    assert ernie_mt.train(out=tmp_path, num_train_steps=7, threads=1)["step"] == 7


def test_finetuning_on_a_data_frame_matches_its_file(trained_run, tmp_path):
    train, valid = create_class_rows(90, 0), create_class_rows(30, 1)
    files = [
        write_tsv(tmp_path / f"{len(rows)}.tsv", ["text", "label"], rows) for rows in (train, valid)
    ]
    frame = pd.DataFrame(train, columns=["text", "label"])
    for name, (train_data, valid_data) in {"file": files, "memory": (frame, valid)}.items():
        settings = {"valid": valid_data, "num_train_steps": 3, "threads": 1}
        result = ernie_mt.finetune(trained_run, train_data, tmp_path / name, **settings)
    expected, actual = (
        [row["loss"] for row in read_metrics(tmp_path / name, "valid")]
        for name in ("file", "memory")
    )
    assert actual == expected
    assert (
        ernie_mt.evaluate(tmp_path / "memory", valid, threads=1)["accuracy"] == result["accuracy"]
    )


def test_inspect_takes_texts():
    report = ernie_mt.inspect(corpus=make_documents(40), task_group_json="mlm")
    assert report["tasks"]["mlm"]["examples"]
