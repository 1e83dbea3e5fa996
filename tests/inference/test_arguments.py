"""The Python API rejects the arguments that the command line would."""

import pytest

import ernie_mt
from ernie_mt.utils.errors import ConfigError, InputError


@pytest.fixture(scope="module")
def model(trained_run):
    return ernie_mt.load(trained_run, threads=1)


@pytest.mark.parametrize("method", ["embed", "embed_stream", "predict", "predict_stream"])
@pytest.mark.parametrize("max_seq_len", [1, 0, -5, 16.5, "long"])
def test_inference_with_invalid_max_seq_len_raises(model, method, max_seq_len):
    with pytest.raises(ConfigError, match="max_seq_len"):
        getattr(model, method)(["ka lo"], max_seq_len=max_seq_len)


@pytest.mark.parametrize("options", [{"max_length": 16}, {"pooling": "max"}, {"pooling": ""}])
def test_embed_with_invalid_keyword_names_the_keyword(model, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        model.embed(["ka lo"], **options)


@pytest.mark.parametrize("top", [0, -1, 1.5])
def test_fill_with_invalid_top_raises(model, top):
    with pytest.raises(ConfigError, match="top"):
        model.fill("ka [MASK]", top=top)


def test_load_with_zero_threads_raises(trained_run):
    with pytest.raises(ConfigError, match="threads"):
        ernie_mt.load(trained_run, threads=0)


def test_fill_with_text_over_max_positions_raises(model):
    with pytest.raises(InputError, match="max_position_embeddings"):
        model.fill("ka " * 100_000 + "[MASK]")


def test_embed_with_long_text_counts_truncation(model):
    model.embed(["ka lo " * 100_000, "ka" + " " * 100_000 + "lo"])
    assert model.truncated == 1


@pytest.mark.parametrize("text", ["A long text. " * 40, "Two\nlines", "nul\0"])
def test_train_with_text_as_corpus_path_raises(text, tmp_path):
    with pytest.raises(ConfigError, match="expected a path"):
        ernie_mt.train(corpus=text, out=tmp_path / "run")
