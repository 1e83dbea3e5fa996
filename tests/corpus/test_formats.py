"""Record formats, the choice of the text field, and glob patterns."""

import csv

import pyarrow as pa
import pytest
from helpers import make_documents, write_jsonl
from pyarrow import parquet

import ernie_mt
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.tables.formats import open_table
from ernie_mt.utils.errors import DataError, InputError

DOCUMENTS = [f'{text} "Ka, lo"; mi.' for text in make_documents(300, seed=2, sentences=(1, 3))]


def write_records(path, text_field, **other_fields):
    records = [
        {"id": str(index), text_field: text, **other_fields} for index, text in enumerate(DOCUMENTS)
    ]
    if path.suffix.lower() == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path, row_group_size=70)
    elif path.suffix == ".jsonl":
        write_jsonl(path, records)
    else:
        with path.open("w", newline="") as file:
            delimiter = ";" if path.suffix == ".csv" else "\t"
            writer = csv.DictWriter(file, records[0], delimiter=delimiter)
            writer.writeheader()
            writer.writerows(records)
    return path


@pytest.fixture(scope="module")
def expected_digest(tmp_path_factory, tokenizer_directory):
    directory = tmp_path_factory.mktemp("formats")
    path = write_jsonl(directory / "a.jsonl", DOCUMENTS)
    ernie_mt.prepare(path, tokenizer_directory, directory / "corpus")
    return Corpus(directory / "corpus").digest


@pytest.fixture(params=["a.jsonl", "a.PARQUET", "a.csv", "a.tsv"])
def record_path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def compute_digest(tmp_path, tokenizer_directory):
    def prepare_corpus(files, **settings):
        ernie_mt.prepare(files, tokenizer_directory, tmp_path / "out", overwrite=True, **settings)
        return Corpus(tmp_path / "out").digest

    return prepare_corpus


@pytest.mark.parametrize(
    ("text_field", "other_fields"), [("text", {"content": "no"}), ("content", {"author": "Ka"})]
)
def test_prepare_with_conventional_field_name_selects_that_field(
    text_field, other_fields, record_path, compute_digest, expected_digest
):
    assert compute_digest(write_records(record_path, text_field, **other_fields)) == expected_digest


def test_prepare_with_one_candidate_field_reports_its_choice(
    record_path, compute_digest, expected_digest, capsys
):
    assert compute_digest(write_records(record_path, "article", url="a")) == expected_digest
    assert "text is its article" in capsys.readouterr().err


def test_prepare_with_two_candidate_fields_raises(record_path, compute_digest):
    with pytest.raises(DataError, match=r"--text_field \(id, answer, question\)"):
        compute_digest(write_records(record_path, "answer", question="Ka?"))


def test_prepare_with_text_field_selects_that_field(record_path, compute_digest, expected_digest):
    write_records(record_path, "answer", question="Ka?")
    assert compute_digest(record_path, text_field="answer") == expected_digest


def test_prepare_with_misspelt_text_field_suggests_the_closest(record_path, compute_digest):
    with pytest.raises(DataError, match="anser; did you mean answer"):
        compute_digest(write_records(record_path, "answer", question="Ka?"), text_field="anser")


def test_prepare_with_capitalized_field_names_finds_the_title(
    compute_digest, expected_digest, tmp_path
):
    titled_digest = compute_digest(write_records(tmp_path / "a.csv", "text", title="Ka"))
    assert titled_digest != expected_digest
    assert compute_digest(write_records(tmp_path / "a.csv", "Text", Title="Ka")) == titled_digest


def test_prepare_with_truncated_parquet_raises_without_output(compute_digest, tmp_path):
    path = write_records(tmp_path / "a.parquet", "text")
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"a\.parquet: .*Parquet"):
        compute_digest(path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("pattern", ["*/a.jsonl", "**/a*"])
def test_prepare_with_pattern_reads_matches_in_name_order(
    pattern, compute_digest, expected_digest, tmp_path
):
    directory = tmp_path / "语料 [new]"
    for part in range(3):
        (directory / str(part)).mkdir(parents=True)
        write_jsonl(directory / f"{part}/a.jsonl", DOCUMENTS[100 * part : 100 * part + 100])
        write_jsonl(directory / f"{part}/b.jsonl", ["Other."])
    assert compute_digest(directory / pattern) == expected_digest


def test_prepare_with_unmatched_pattern_raises(compute_digest, tmp_path):
    with pytest.raises(DataError, match=r"\*\.txt does not exist"):
        compute_digest(tmp_path / "*.txt")


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("a.csv", "sep=;\ntext;label\n"),
        ("a.csv", "Reviews of 2020;\n;\n\ntext;label\n"),
        ("a.csv", '"Reviews, cleaned"\nExported on Monday\ntext;label\n'),
        ("a.tsv", "Reviews, cleaned\t\ntext\tlabel\n"),
    ],
)
def test_open_table_with_lines_above_header_skips_them(name, prefix, tmp_path):
    delimiter = ";" if name == "a.csv" else "\t"
    (tmp_path / name).write_text(f"{prefix}good one{delimiter}yes\n")
    rows = open_table(tmp_path / name, "utf-8").read_rows(["text", "label"])
    assert list(rows) == [(prefix.count("\n") + 1, ["good one", "yes"])]


def test_open_table_with_parquet_yields_strings_and_word_lists(tmp_path):
    columns = {"tokens": [["Ka", "lo"]], "tags": [[1, 0]], "label": [True]}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    table = open_table(tmp_path / "a.parquet", "utf-8")
    assert table.holds_words
    assert list(table.read_rows(list(columns))) == [(1, [["Ka", "lo"], ["1", "0"], "true"])]
