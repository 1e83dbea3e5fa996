"""Tokenising a prefix gives the ids of tokenising everything, from a bounded part of the text."""

import pytest
from helpers import make_documents

from ernie_mt.tokenization.training import fit_tokenizer
from ernie_mt.tokenization.truncation import encode_prefix

PROSE = " ".join(make_documents(1200))
LONG_TEXTS = {
    "prose": PROSE,
    "no spaces": PROSE.replace(" ", ""),
    "one word": "ka" * 150_000 + " lo mi",
    "unknown characters": "ka " + "😀" * 300_000 + " lo mi",
    "white space": "ka" + " " * 300_000 + PROSE[:5000],
    "control characters": "ka" + "\x01" * 3000 + " " + "\x01" * 3000 + "lo " + PROSE,
    "Chinese": "哈尔滨很冷" * 60_000,
}


@pytest.fixture(scope="module", params=["sentencepiece", "wordpiece", "char"])
def tokenizer(request):
    return fit_tokenizer([*make_documents(50), "哈尔滨很冷 " * 9], request.param, 200, True)


@pytest.mark.parametrize("text", LONG_TEXTS.values(), ids=LONG_TEXTS)
def test_prefix_matches_full_encoding(tokenizer, text):
    expected = [ids[:128] for ids in tokenizer.encode_texts(["ka", text, ""])]
    assert tokenizer.encode_prefixes(["ka", text, ""], 128) == expected


@pytest.mark.parametrize("text", LONG_TEXTS.values(), ids=LONG_TEXTS)
def test_tokenizer_input_is_bounded(tokenizer, text):
    lengths = []

    def encode(prefix):
        lengths.append(len(prefix))
        return tokenizer.encode_literal(prefix)

    encode_prefix(encode, text, 128)
    assert max(lengths) < 100_000 < len(text)


def test_long_word_is_truncated_for_tagging(tokenizer):
    first, second = tokenizer.encode_texts([LONG_TEXTS["no spaces"], " lo"])
    ids, first_indices = tokenizer.encode_words([LONG_TEXTS["no spaces"], "lo"], 16)
    assert (ids, first_indices) == (first[:16] + second, [0, len(first[:16])])
