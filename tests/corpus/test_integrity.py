"""Damaged bytes in a corpus raise CorruptFileError before they are used."""

import shutil

import numpy as np
import pytest
from corpus_fixtures import convert_to_version_1
from helpers import ALL_TASKS, build_batches, make_documents, write_jsonl

import ernie_mt
from ernie_mt.corpus.store import integrity, version_1
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.corpus.store.integrity import BLOCK_BYTES
from ernie_mt.utils.errors import CorruptFileError, InputError

CONTENT_ARRAYS = ["tokens", "flags", "sentences", "documents", "hashes", "held_out", "counts"]
CONTENT_ARRAYS += ["field_ends", "values", "value_ends"]
VERSION_2_ARRAYS = ["candidates", "validation", "sketches", "checksums"]
READS = {
    "item": lambda array, index: array.item(index),
    "negative item": lambda array, index: array.item(index - len(array)),
    "index": lambda array, index: array[index],
    "slice": lambda array, index: array[index - 5 : index + 5],
    "reversed slice": lambda array, index: array[index : index - 5 : -1],
    "index array": lambda array, index: array[np.array([0, index])],
    "take": lambda array, index: array.take(np.array([-1, index, 2**40]), mode="clip"),
}


@pytest.fixture(scope="module")
def intact_corpus(tmp_path_factory, tokenizer_directory):
    directory = tmp_path_factory.mktemp("integrity")
    records = [{"text": text, "title": text[:20], "year": 1999} for text in make_documents(700)]
    path = write_jsonl(directory / "text.jsonl", records)
    ernie_mt.prepare(path, tokenizer_directory, directory / "corpus", keep="year")
    return Corpus(directory / "corpus")


@pytest.fixture
def corpus_copy(intact_corpus, tmp_path):
    return shutil.copytree(intact_corpus.directory, tmp_path / "corpus")


@pytest.fixture
def lazy_verification(intact_corpus, monkeypatch):
    """Treat every corpus as too large to verify when it is opened."""
    monkeypatch.setattr(integrity, "MAX_EAGER_BYTES", 0)
    monkeypatch.setattr(version_1, "MAX_DIGESTED_BYTES", 0)


def flip_bits(path, offset, mask=1):
    content = bytearray(path.read_bytes())
    content[offset] ^= mask
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in CONTENT_ARRAYS]
    + [(2, name) for name in CONTENT_ARRAYS + VERSION_2_ARRAYS],
)
def test_small_corpus_with_flipped_array_bit_raises_on_open(version, name, corpus_copy):
    if version == 1:
        convert_to_version_1(corpus_copy)
    flip_bits(corpus_copy / f"{name}.bin", -1)
    with pytest.raises(CorruptFileError):
        Corpus(corpus_copy)


@pytest.mark.parametrize("name", ["corpus.json", "tokenizer.json"])
def test_corpus_with_flipped_json_bit_raises_on_open(name, corpus_copy):
    size = (corpus_copy / name).stat().st_size
    for offset in range(0, size, size // 60):
        flip_bits(corpus_copy / name, offset)
        with pytest.raises(InputError):
            Corpus(corpus_copy)
        flip_bits(corpus_copy / name, offset)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_verified_array_with_damaged_block_raises_only_for_that_block(
    read, intact_corpus, corpus_copy, lazy_verification
):
    flip_bits(corpus_copy / "tokens.bin", 2 * BLOCK_BYTES + 20)
    tokens, block_length = Corpus(corpus_copy).tokens, BLOCK_BYTES // 2
    np.testing.assert_equal(
        read(tokens, block_length + 10), read(intact_corpus.tokens, block_length + 10)
    )
    with pytest.raises(CorruptFileError, match=r"tokens\.bin.* bytes 32,768 to 49,151"):
        read(tokens, 2 * block_length + 10)


@pytest.mark.parametrize("operation", [np.diff, lambda array: array & 1, lambda array: array.max()])
def test_verified_array_in_whole_array_operation_verifies_every_block(
    operation, corpus_copy, lazy_verification
):
    flip_bits(corpus_copy / "tokens.bin", -1)
    with pytest.raises(CorruptFileError, match=r"tokens\.bin"):
        operation(Corpus(corpus_copy).tokens)


def test_searchsorted_with_damaged_offsets_raises(intact_corpus, corpus_copy, lazy_verification):
    offsets = intact_corpus.sentences.copy()
    offsets[BLOCK_BYTES // 8 : BLOCK_BYTES // 4] = 0
    offsets.tofile(corpus_copy / "sentences.bin")
    with pytest.raises(CorruptFileError, match=r"sentences\.bin"):
        Corpus(corpus_copy).sentences.searchsorted(intact_corpus.sentences[5], "right")


@pytest.mark.parametrize("version", [1, 2])
def test_loader_with_lazy_verification_gives_same_feeds(
    version, intact_corpus, corpus_copy, lazy_verification
):
    corpus = Corpus(convert_to_version_1(corpus_copy) if version == 1 else corpus_copy)
    entries = [*ALL_TASKS, {"task_name": "ir_relevance"}]
    actual, expected = (
        build_batches(entries, source, steps=8) for source in (corpus, intact_corpus)
    )
    np.testing.assert_equal([batch.feeds for batch in actual], [batch.feeds for batch in expected])


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
@pytest.mark.parametrize("name", ["tokens", "sentences", "documents", "field_ends", "counts"])
def test_large_version_1_corpus_with_impossible_values_raises(
    name, byte, corpus_copy, lazy_verification
):
    path = convert_to_version_1(corpus_copy) / f"{name}.bin"
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 16 * 8)
        file.write(byte * 64)
    with pytest.raises(CorruptFileError):
        build_batches([{"task_name": "ir_relevance"}], Corpus(corpus_copy), steps=2)


@pytest.mark.parametrize("command", ["train", "inspect", "evaluate", "vocab_prune"])
def test_command_with_zeroed_large_array_raises(
    command, corpus_copy, lazy_verification, fast_settings, trained_run, tmp_path
):
    path, output_directory = corpus_copy / "tokens.bin", tmp_path / "output"
    path.write_bytes(bytes(path.stat().st_size))
    arguments = {
        "train": fast_settings | {"out": output_directory},
        "inspect": {},
        "evaluate": {"model": trained_run},
        "vocab_prune": {"model": trained_run, "out": output_directory},
    }[command]
    with pytest.raises(CorruptFileError, match=r"tokens\.bin"):
        getattr(ernie_mt, command)(**arguments | {"corpus": corpus_copy})
