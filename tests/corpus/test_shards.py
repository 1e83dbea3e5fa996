"""`prepare` as several jobs, and resumed after a failure."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import make_documents, write_jsonl

import ernie_mt
from ernie_mt.corpus.builder import shards, sources
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.outputs.ownership import SHARD_DIRECTORY
from ernie_mt.utils.errors import ConfigError, DataError, InputError

DOCUMENTS = make_documents(120, seed=3)
SMALL_SHARDS = {"BATCH_BYTES": 9000, "SHARD_CHARACTERS": 2500}
# Kills itself, without any clean-up, while it writes its fifth shard.
KILLED_PREPARE = f"""
import itertools, os, sys, ernie_mt
from ernie_mt.corpus.builder import shards, sources
vars(shards).update({SMALL_SHARDS})
encode, calls = sources.encode_documents, itertools.count(1)
def encode_and_kill(*arguments, **options):
    yield from encode(*arguments, **options)
    if next(calls) == 5:
        os.kill(os.getpid(), 9)
sources.encode_documents = encode_and_kill
ernie_mt.prepare(*sys.argv[1:])
"""


def write_text_directory(directory):
    directory.mkdir()
    for part in range(6):
        write_jsonl(directory / f"{part}.jsonl", DOCUMENTS[20 * part : 20 * part + 20])
    return directory


@pytest.fixture
def text_directory(tmp_path):
    return write_text_directory(tmp_path / "texts")


@pytest.fixture(scope="module")
def expected_digest(tmp_path_factory, tokenizer_directory):
    directory = tmp_path_factory.mktemp("shards")
    path = write_jsonl(directory / "a.jsonl", DOCUMENTS)
    ernie_mt.prepare(path, tokenizer_directory, directory / "corpus")
    return Corpus(directory / "corpus").digest


@pytest.fixture(scope="module")
def killed_prepare(tmp_path_factory, tokenizer_directory):
    """The arguments of a `prepare` that was killed."""
    directory = tmp_path_factory.mktemp("killed")
    arguments = write_text_directory(directory / "texts"), tokenizer_directory, directory / "out"
    assert subprocess.run([sys.executable, "-c", KILLED_PREPARE, *arguments]).returncode == -9
    return arguments


@pytest.fixture
def encoded_texts(monkeypatch):
    """The texts that have been tokenized, with small shards."""
    texts, encode = [], sources.encode_documents

    def record_and_encode(documents, **options):
        documents = list(documents)
        texts.extend(document.text for document in documents)
        return encode(documents, **options)

    for name, value in SMALL_SHARDS.items():
        monkeypatch.setattr(shards, name, value)
    monkeypatch.setattr(sources, "encode_documents", record_and_encode)
    return texts


@pytest.mark.parametrize(
    "jobs", [["1/2", "0/2"], ["2/3", "1/3", "3/3"], [f"{index}/9" for index in range(8, -1, -1)]]
)
def test_prepare_with_shard_partitions_the_work_of_one_corpus(
    jobs, text_directory, tokenizer_directory, expected_digest, encoded_texts, tmp_path
):
    output_directory, document_counts = tmp_path / "out", []
    for finished_count, shard in enumerate(jobs, 1):
        with pytest.raises(DataError, match="not a prepared corpus"):
            Corpus(output_directory)
        result = ernie_mt.prepare(
            text_directory, tokenizer_directory, output_directory, shard=shard
        )
        assert result.get("jobs_left", 0) == len(jobs) - finished_count
        document_counts.append(len(encoded_texts) - sum(document_counts))
    assert sorted(encoded_texts) == sorted(DOCUMENTS)
    assert max(document_counts) < 0.7 * len(DOCUMENTS)
    assert Corpus(output_directory).digest == expected_digest
    assert not (output_directory / SHARD_DIRECTORY).exists()


def test_inspect_of_killed_prepare_raises(killed_prepare):
    with pytest.raises(DataError, match="partly prepared"):
        ernie_mt.inspect(corpus=killed_prepare[2])


def test_prepare_after_kill_encodes_only_the_remaining_documents(
    killed_prepare, expected_digest, encoded_texts, tmp_path
):
    text_directory, tokenizer_directory, killed_output = killed_prepare
    output_directory = shutil.copytree(killed_output, tmp_path / "out")
    ernie_mt.prepare(text_directory, tokenizer_directory, output_directory)
    assert 0 < len(encoded_texts) < len(DOCUMENTS) - 15
    assert encoded_texts == DOCUMENTS[-len(encoded_texts) :]
    assert Corpus(output_directory).digest == expected_digest
    assert not list(output_directory.glob(".*"))


def test_prepare_after_error_reencodes_only_changed_files(
    text_directory, tokenizer_directory, expected_digest, encoded_texts, tmp_path
):
    first, last = text_directory / "0.jsonl", text_directory / "5.jsonl"
    valid_contents = {path: path.read_text() for path in (first, last)}
    first.write_text(valid_contents[first].replace("At 0", "At 9"))
    os.utime(first, (0, 0))
    last.write_text(valid_contents[last] + "{oops\n")
    with pytest.raises(InputError, match=r"5\.jsonl, line 21"):
        ernie_mt.prepare(text_directory, tokenizer_directory, tmp_path / "out")
    encoded_texts.clear()
    for path, text in valid_contents.items():
        path.write_text(text)
    ernie_mt.prepare(text_directory, tokenizer_directory, tmp_path / "out")
    assert DOCUMENTS[0] in encoded_texts
    assert DOCUMENTS[60] not in encoded_texts
    assert Corpus(tmp_path / "out").digest == expected_digest


@pytest.mark.parametrize("shard", ["3/2", "1", "1/0", "-1/2"])
def test_prepare_with_invalid_shard_raises(shard, text_directory, tokenizer_directory, tmp_path):
    with pytest.raises(ConfigError, match="I/N"):
        ernie_mt.prepare(text_directory, tokenizer_directory, tmp_path / "out", shard=shard)
