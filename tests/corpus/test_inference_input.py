"""`predict` and `embed` get one item for each row of their input, in order."""

import csv
import json
import os
import random
from pathlib import Path

import pandas as pd
import pytest
from labelled import CONLLU, write_random_table

from ernie_mt.config.downstream import ApplySettings
from ernie_mt.corpus.inference_input import open_input
from ernie_mt.utils.errors import DataError


def read_items(path, trained_columns=(), is_tagger=False, **settings):
    with open_input(path, ApplySettings(**settings), trained_columns, is_tagger) as (_, items):
        return list(items)


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("writer", ["csv", "pandas"])
def test_random_tables_give_one_item_per_row_in_order(writer, suffix, tmp_path):
    path = tmp_path / f"table{suffix}"
    for seed in range(300):
        texts = write_random_table(path, writer, random.Random(seed))
        expected = [text.split() for text in texts]
        assert [item.split() for item in read_items(path)] == expected, seed


def test_random_plain_text_gives_one_item_per_line(tmp_path):
    pieces = ["ka", "lo mi", '"', ",", "\t", " ", "\u2028", "\x85", "\x0b", "\x0c", "\x1c", "a\rb"]
    for seed in range(300):
        rng = random.Random(seed)
        lines = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(rng.randint(2, 9))]
        ending = rng.choice(["\n", "\r\n"])
        (tmp_path / "a.txt").write_text(ending.join([*lines, ""]), newline="")
        assert read_items(tmp_path / "a.txt") == lines, seed


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", "headline\na warm film\na dull one\n", ["a warm film", "a dull one"]),
        ("a.tsv", "a warm, fine film\n\na dull one\n", ["a warm, fine film", "", "a dull one"]),
        ("a.tsv", "今天天气很好\n明天也许下雨\n", ["今天天气很好", "明天也许下雨"]),
        ("a.csv", "text\r\nka\r\n\r\nlo\r\n", ["ka", "", "lo"]),
        ("a.csv", "text\ntext\nka\n", ["text", "ka"]),
        ("a.csv", "id,headline\n1,ka lo\n", ["ka lo"]),
        ("a.tsv", 'text\n"ka\nlo"\nmi\n', ["ka\nlo", "mi"]),
        ("a.tsv", 'text\n"ka\nlo"\n"mi" he said\n', ['"ka', 'lo"', '"mi" he said']),
        ("a.txt", "text\nka\n", ["text", "ka"]),
        ("a.txt", "ka\rlo\r", ["ka", "lo"]),
        ("a.txt", "[1] ka\n[2] lo\n", ["[1] ka", "[2] lo"]),
        ("a.json", json.dumps([{"text": "ka"}, {"text": None}], indent=1), ["ka", ""]),
        ("a.txt", CONLLU, ["We do n't sleep", "Cats sleep"]),
    ],
)
def test_input_in_each_format_gives_one_item_per_row(name, content, expected, tmp_path):
    (tmp_path / name).write_text(content, newline="")
    assert read_items(tmp_path / name) == expected


@pytest.mark.parametrize("first_row", ["apple", "Review Text"])
def test_ambiguous_first_row_without_header_flag_is_rejected(first_row, tmp_path):
    (path := tmp_path / "a.tsv").write_text(f"{first_row}\npear\nplum\n")
    with pytest.raises(DataError, match="--header"):
        read_items(path)


@pytest.mark.parametrize("first_row", ["apple", "Review Text"])
def test_ambiguous_first_row_with_header_flag_follows_the_flag(first_row, tmp_path):
    (path := tmp_path / "a.tsv").write_text(f"{first_row}\npear\nplum\n")
    assert read_items(path, header=True) == ["pear", "plum"]
    assert read_items(path, header=False) == [first_row, "pear", "plum"]


@pytest.mark.parametrize("header", ["", "source\tgrade\tline\n"])
def test_column_number_selects_text_with_or_without_header(header, tmp_path):
    (path := tmp_path / "a.tsv").write_text(f"{header}gj04\t1\tka lo\ngj04\t0\tmi tu\n")
    assert read_items(path, text_column=3) == ["ka lo", "mi tu"]


def test_trained_column_number_without_header_selects_text(tmp_path):
    (path := tmp_path / "a.tsv").write_text("1\tka lo\n0\tmi tu\n")
    assert read_items(path, ["2"]) == ["ka lo", "mi tu"]


def test_trained_column_number_with_header_is_ignored(tmp_path):
    (path := tmp_path / "a.tsv").write_text("sentence\tindex\nka lo\t0\n")
    assert read_items(path, ["2"]) == ["ka lo"]


def test_headerless_quoted_pairs_keep_their_line_breaks(tmp_path):
    pairs = [["ka lo,\nmi", "tu sa vo."], ["", "ka"]]
    pd.DataFrame(pairs).to_csv(tmp_path / "a.tsv", sep="\t", header=False, index=False)
    assert read_items(tmp_path / "a.tsv", ["text_a", "text_b"]) == pairs


def test_quoting_flag_overrides_detection(tmp_path):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([["text"], ["ka\nlo"]])
    assert read_items(tmp_path / "a.tsv", quoting="none") == ['"ka', 'lo"']


def test_tagger_input_in_conllu_gives_words(tmp_path):
    (path := tmp_path / "a.conllu").write_text(CONLLU)
    assert read_items(path, ["1"], is_tagger=True)[0] == ["We", "do", "n't", "sleep"]


def test_tagger_input_in_ernie_format_gives_words(tmp_path):
    (path := tmp_path / "a.tsv").write_text("text_a\n青\x02山 湖\n")
    assert read_items(path, ["text_a"], is_tagger=True) == [["青", "山 湖"]]


@pytest.mark.parametrize(
    "content", ["ka lo\nmi\n", "id,text\n1,ka lo\n2,mi\n", '{"text": "ka lo"}\n{"text": "mi"}\n']
)
def test_pipe_is_read_as_a_file(content):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as file:
        file.write(content)
    with os.fdopen(reader):
        assert read_items(Path(f"/dev/fd/{reader}")) == ["ka lo", "mi"]


def test_pipe_with_invalid_content_is_named_in_the_error():
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as file:
        file.write('{"text": "ka"}\n{"text"\n')
    with os.fdopen(reader), pytest.raises(DataError, match=f"^/dev/fd/{reader}, line 2"):
        read_items(Path(f"/dev/fd/{reader}"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "How was your stay?\nVery good\n", "--header"),
        ("a.jsonl", '{"id": 1, "label": 0}\n', "--text_column"),
        ("a.json", '// exported\n[{"text": "ka"}]\n', "line 1"),
    ],
)
def test_table_without_evident_text_is_rejected(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=message):
        read_items(tmp_path / name)
