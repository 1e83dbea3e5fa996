"""`prepare`, from files and from memory, and the corpus that it writes."""

import bz2
import gzip
import lzma
import shutil
import textwrap

import numpy as np
import pytest
from helpers import decode_span, find_origins, make_documents, write_jsonl

import ernie_mt
from ernie_mt.config.schema import TextSettings
from ernie_mt.corpus.builder import encoding
from ernie_mt.corpus.documents import Documents, split_held_out
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.text.readers import DocumentReader, find_text_files
from ernie_mt.utils.errors import (
    ConfigError,
    CorruptFileError,
    DataError,
    InputError,
    TokenizerError,
)

DOCUMENTS = make_documents(30, seed=1)
PLAIN_TEXT = "\n\n".join(DOCUMENTS) + "\n"
FIELDS = [{}, {"title": "Ka lo", "note": "Mi ren", "n": [1]}, {"title": 14, "n": 2.5}]
RECORDS = [{"text": text} | FIELDS[index % 3] for index, text in enumerate(DOCUMENTS)]


@pytest.fixture
def prepare_bytes(tmp_path, tokenizer_directory):
    def prepare_file(name, data, **settings):
        (tmp_path / name).write_bytes(data)
        ernie_mt.prepare(tmp_path / name, tokenizer_directory, tmp_path / "out", **settings)
        return Corpus(tmp_path / "out")

    return prepare_file


@pytest.fixture(scope="module")
def prepare_shared(tmp_path_factory, tokenizer_directory):
    def prepare_records(records, **settings):
        directory = tmp_path_factory.mktemp("prepare")
        path = write_jsonl(directory / "a.jsonl", records)
        ernie_mt.prepare(path, tokenizer_directory, directory / "corpus", **settings)
        return Corpus(directory / "corpus")

    return prepare_records


@pytest.fixture(scope="module")
def text_corpus(prepare_shared):
    return prepare_shared(DOCUMENTS)


@pytest.fixture(scope="module")
def field_corpus(prepare_shared):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "CHUNK_CHARACTERS", 700)
        patch.setattr(encoding, "PART_CHARACTERS", 200)
        return prepare_shared(RECORDS, keep=["note,n"], threads=2)


@pytest.fixture(scope="module")
def duplicated_split(prepare_shared):
    return split_held_out(prepare_shared(make_documents(100) * 2))


def collect_origins(documents):
    spans = [(run.start, run.stop) for run in documents.token_runs]
    return {origin for span in spans for origin in find_origins(documents.corpus, span)}


def test_corpus_offsets_delimit_every_document_and_sentence(corpus):
    for index, text in enumerate(make_documents(400)):
        offsets = corpus.sentences[corpus.documents[index] : corpus.documents[index + 1] + 1]
        assert decode_span(corpus, offsets[[0, -1]]) == text.lower()
        for sentence in range(len(offsets) - 1):
            assert find_origins(corpus, offsets[sentence:]) == [(index, sentence)]


def test_corpus_counts_match_its_tokens(corpus):
    np.testing.assert_array_equal(corpus.counts, np.bincount(corpus.tokens, minlength=300))


EQUIVALENT_FILES = {
    "plain": ("a.txt", PLAIN_TEXT.encode(), {}),
    "bom and crlf": (
        "a.TXT",
        b"\xef\xbb\xbf\r\n" + PLAIN_TEXT.strip().replace("\n", " \r\n").encode(),
        {},
    ),
    "wrapped": ("a.txt", "\n\n\n".join(textwrap.fill(text, 30) for text in DOCUMENTS).encode(), {}),
    "lines": ("a.txt", "\n".join(DOCUMENTS).encode(), {"documents": "line"}),
    "utf-16": ("a.txt", PLAIN_TEXT.encode("utf-16"), {"encoding": "utf-16"}),
    "gzip": ("a.txt.gz", gzip.compress(PLAIN_TEXT.encode()), {}),
    "bzip2": ("a.txt.bz2", bz2.compress(PLAIN_TEXT.encode()), {}),
    "xz": ("a.txt.xz", lzma.compress(PLAIN_TEXT.encode()), {}),
    "json without suffix": (
        "part-0",
        "\n\n".join(f'{{"id": 7, "title": null, "text": "{text}"}}' for text in DOCUMENTS).encode(),
        {},
    ),
}


@pytest.mark.parametrize(
    ("name", "data", "settings"), EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES
)
def test_prepare_with_equivalent_file_gives_same_digest(
    name, data, settings, prepare_bytes, text_corpus
):
    assert prepare_bytes(name, data, **settings).digest == text_corpus.digest


@pytest.mark.parametrize(
    "convert",
    [list, iter, lambda texts: ({"text": text} for text in texts)],
    ids=["list", "iterator", "record generator"],
)
def test_prepare_with_texts_in_memory_gives_same_digest_as_file(
    convert, text_corpus, tokenizer_directory, tmp_path
):
    ernie_mt.prepare(convert(DOCUMENTS), tokenizer_directory, tmp_path / "out")
    assert Corpus(tmp_path / "out").digest == text_corpus.digest


def test_prepare_with_fields_in_memory_gives_same_digest_as_file(
    field_corpus, tokenizer_directory, tmp_path
):
    ernie_mt.prepare(RECORDS, tokenizer_directory, tmp_path / "out", keep=["note,n"])
    assert Corpus(tmp_path / "out").digest == field_corpus.digest


@pytest.mark.parametrize("path_type", [str, lambda path: path], ids=["str", "Path"])
def test_prepare_with_iterator_of_paths_reads_the_files(
    path_type, text_corpus, tokenizer_directory, tmp_path
):
    write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)
    paths = map(path_type, tmp_path.glob("*.jsonl"))
    ernie_mt.prepare(paths, tokenizer_directory, tmp_path / "out")
    assert Corpus(tmp_path / "out").digest == text_corpus.digest


@pytest.mark.parametrize(("flag", "value"), [("shard", "1/2"), ("filelist", True)])
def test_prepare_with_data_in_memory_rejects_file_only_flag(
    flag, value, tokenizer_directory, tmp_path
):
    with pytest.raises(ConfigError, match=f"--{flag}"):
        ernie_mt.prepare(DOCUMENTS, tokenizer_directory, tmp_path / "out", **{flag: value})


def test_train_tokenizer_with_texts_in_memory_matches_file(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", DOCUMENTS)
    ernie_mt.train_tokenizer(path, tmp_path / "file", kind="char")
    ernie_mt.train_tokenizer(DOCUMENTS, tmp_path / "memory", kind="char")
    expected = (tmp_path / "file/tokenizer.json").read_bytes()
    assert (tmp_path / "memory/tokenizer.json").read_bytes() == expected


def read_directory(directory):
    reader = DocumentReader(find_text_files([directory], TextSettings()), TextSettings())
    return [document.text for document in reader]


def test_reader_with_directory_yields_normalized_document_per_text_file(tmp_path):
    (tmp_path / "a.txt").write_text("One\ntwo.\n\nCafe\u0301.")
    (tmp_path / "b.md").write_text("Three.")
    (tmp_path / "c.png").write_bytes(b"\x89PNG")
    assert read_directory(tmp_path) == ["One two.\n\nCaf\u00e9.", "Three."]


def test_reader_with_wrapped_chinese_joins_lines_without_spaces(tmp_path):
    (tmp_path / "a.md").write_text("哈尔\n滨是省会。\n它很冷。")
    assert read_directory(tmp_path) == ["哈尔滨是省会。它很冷。"]


@pytest.mark.parametrize(
    ("name", "data", "error", "message"),
    [
        ("a.txt", b"", DataError, "corpus is empty"),
        ("a.jsonl", b'\n{"text": " "}\n', DataError, "corpus is empty"),
        ("a.jsonl", b'{"text": "ka"}\n{"text": "lo', InputError, "a.jsonl, line 2: .*JSON"),
        ("a.jsonl", b'{"text": "ka"}\n{"body": "lo"}', DataError, 'line 2: .*"text"'),
        ("a.jsonl", b'{"text": "ka \\ud800"}', InputError, "line 1: .*character"),
        ("a.jsonl", b'{"text": "ka", "spans": [[0, 3]]}', DataError, 'line 1: "spans" .* 2 char'),
        ("a.jsonl", b'{"text": "ka", "title": ["lo"]}', InputError, 'line 1: "title"'),
        ("a.txt", b"ka\n" + "哈尔滨".encode("gbk"), InputError, "line 2: .*utf-8.*--encoding"),
        ("a.txt", PLAIN_TEXT.encode("utf-16-le"), InputError, "utf-8.*--encoding"),
        ("a.txt.gz", gzip.compress(PLAIN_TEXT.encode())[:-40], InputError, "a.txt.gz: "),
        ("a.txt", "Совсем другой язык.".encode(), TokenizerError, "a.txt"),
    ],
    ids=range(11),
)
def test_prepare_with_invalid_text_raises_without_output(
    name, data, error, message, prepare_bytes, tmp_path
):
    with pytest.raises(error, match=message):
        prepare_bytes(name, data)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.fixture
def existing_output(text_corpus, tmp_path):
    directory = shutil.copytree(text_corpus.directory, tmp_path / "out")
    (directory / "notes.txt").write_text("mine")
    return directory


def test_prepare_into_existing_corpus_requires_overwrite(existing_output, prepare_bytes):
    with pytest.raises(InputError, match="--overwrite"):
        prepare_bytes("a.txt", b"ka lo")


def test_prepare_with_failed_overwrite_keeps_existing_corpus(existing_output, prepare_bytes):
    with pytest.raises(DataError, match="empty"):
        prepare_bytes("a.txt", b"", overwrite=True)
    assert len(Corpus(existing_output)) == len(DOCUMENTS)


def test_prepare_with_overwrite_replaces_only_the_corpus(existing_output, prepare_bytes):
    assert len(prepare_bytes("a.txt", b"ka lo", overwrite=True)) == 1
    assert (existing_output / "notes.txt").read_text() == "mine"


def test_prepare_with_workers_and_small_parts_gives_same_arrays(
    corpus, text_file, prepare_bytes, monkeypatch
):
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 3000)
    monkeypatch.setattr(encoding, "PART_CHARACTERS", 400)
    actual = prepare_bytes("a.jsonl", text_file.read_bytes(), threads=2)
    for name in ("tokens", "flags", "sentences", "documents"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(corpus, name), name)


@pytest.mark.parametrize("name", ["title", "note"])
def test_field_span_of_title_or_kept_string_decodes_to_its_text(name, field_corpus):
    for index, record in enumerate(RECORDS):
        span = Documents(field_corpus).field_span(index, name)
        actual = decode_span(field_corpus, span) if span else ""
        assert actual == str(record.get(name, "")).lower()


def test_field_of_kept_name_returns_its_json_value(field_corpus):
    actual = [Documents(field_corpus).field(index, "n") for index in range(len(RECORDS))]
    assert actual == [record.get("n") for record in RECORDS]


def test_field_of_unkept_name_raises(field_corpus):
    with pytest.raises(DataError, match="--keep year"):
        Documents(field_corpus).field(0, "year")


def test_corpus_with_fields_excludes_them_from_its_text(field_corpus, text_corpus):
    documents = Documents(field_corpus)
    assert field_corpus.text_digest == text_corpus.text_digest
    assert documents.token_count == len(text_corpus.tokens)
    np.testing.assert_array_equal(documents.count_tokens(), text_corpus.counts)


def test_prepare_with_keep_of_absent_field_raises(build_corpus):
    with pytest.raises(ConfigError, match="--keep year"):
        build_corpus(RECORDS, keep="year")


def test_split_held_out_with_copies_holds_out_every_copy(duplicated_split):
    training, validation = duplicated_split
    assert (training.document_count, validation.document_count) == (190, 10)
    assert training.token_count + validation.token_count == len(training.corpus.tokens)
    assert collect_origins(validation)
    assert not collect_origins(training) & collect_origins(validation)


def test_count_tokens_of_training_split_omits_held_out_documents(duplicated_split):
    training, _ = duplicated_split
    tokens = [training.corpus.tokens[run.start : run.stop] for run in training.token_runs]
    expected = np.bincount(np.concatenate(tokens), minlength=300)
    np.testing.assert_array_equal(training.count_tokens(), expected)


def test_corpus_with_truncated_array_raises(existing_output):
    (existing_output / "flags.bin").write_bytes(b"\1")
    with pytest.raises(CorruptFileError, match=r"flags\.bin"):
        Corpus(existing_output)


def test_corpus_with_replaced_tokenizer_raises(existing_output, tmp_path):
    ernie_mt.train_tokenizer(DOCUMENTS, tmp_path / "tokenizer", kind="char")
    shutil.copy(tmp_path / "tokenizer/tokenizer.json", existing_output)
    with pytest.raises(TokenizerError, match=r"tokenizer\.json"):
        Corpus(existing_output)
