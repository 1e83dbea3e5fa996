"""Loading and training tokenizers, and the boundaries that they mark."""

import json
import re
from itertools import islice

import pytest
import sentencepiece
from helpers import write_jsonl

import ernie_mt
from ernie_mt.commands.demo_corpus import iterate_python_documents
from ernie_mt.tokenization.boundaries import CAPITALISED, WORD_START, tokenize_documents
from ernie_mt.tokenization.document import Document
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.tokenization.training import fit_tokenizer
from ernie_mt.utils.errors import ConfigError, TokenizerError

KINDS = ["sentencepiece", "wordpiece", "char"]
CHINESE = "哈尔滨是黑龙江的省会。它的冬天很冷！"
SPECIAL_TEXT = "Café हिन्दी [SEP] [MASK] [UNK] <s> x"
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.fixture(scope="module")
def prose():
    documents = islice(iterate_python_documents(), 60)
    return [paragraph for document in documents for paragraph in document.split("\n\n")]


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, prose):
    return fit_tokenizer([*prose, *[CHINESE, SPECIAL_TEXT] * 9], request.param, 600, lowercase=True)


def write_vocab(path, tokens):
    path.write_text("\n".join(tokens) + "\n")
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"model_type": "unigram", "byte_fallback": True, "add_dummy_prefix": False},
        {"model_type": "unigram", "control_symbols": "[SEP]", "user_defined_symbols": "x<y"},
        {"model_type": "bpe"},
        {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "nmt_nfkc_cf"},
        {"model_type": "bpe", "split_by_whitespace": False},
        {"model_type": "bpe", "user_defined_symbols": ["x<y", "the", "then", "(", "▁a", "Th"]},
        {
            "model_type": "bpe",
            "user_defined_symbols": ["The", "ﬁ", "\n", "."],
            "normalization_rule_name": "nmt_nfkc_cf",
        },
        {"model_type": "char", "hard_vocab_limit": False},
    ],
    ids=str,
)
def test_sentencepiece_model_matches_the_library_ids(options, prose, tmp_path):
    with (tmp_path / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*prose[::2], CHINESE]),
            **{"model_writer": file, "vocab_size": 700, "minloglevel": 2} | options,
        )
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "spiece.model"))
    tokenizer = load_tokenizer(tmp_path / "spiece.model")
    indent = "  " * options.get("add_dummy_prefix", True)
    for text in [
        *prose[1::2],
        CHINESE,
        SPECIAL_TEXT,
        f"{indent}Ｗide ﬁ\tspaces\n here ",
        "a x<y bx<y 😀😀",
    ]:
        # "--" + "-" and "-" + "--" tie in a unigram model; each library may pick either.
        has_tie = options["model_type"] == "unigram" and re.search(r"(.)\1\1", text)
        order = sorted if has_tie else list
        assert order(tokenizer.encode_literal(text).ids) == order(reference.encode(text)), text


def test_encode_with_special_tokens_gives_their_ids(tokenizer):
    prompt = tokenizer.encode("a [MASK] b [SEP]")
    assert [i for i in prompt if not tokenizer.is_ordinary[i]] == [
        tokenizer.mask_id,
        tokenizer.sep_id,
    ]


def test_encode_literal_with_special_tokens_treats_them_as_text(tokenizer):
    literal = tokenizer.encode_literal(SPECIAL_TEXT).ids
    assert tokenizer.is_ordinary[literal].all()
    assert tokenizer.backend.decode(literal).replace(" ", "") == SPECIAL_TEXT.lower().replace(
        " ", ""
    )


def test_encode_with_mask_replaces_exactly_one_token(tokenizer):
    ids = tokenizer.encode("return a.")
    assert tokenizer.encode("return [MASK].") == [*ids[:-2], tokenizer.mask_id, ids[-1]]


@pytest.fixture(scope="module")
def tokenized(tokenizer):
    text = f"Dr. Smithsonian is\nunparalleled here. Second one. {CHINESE}"
    return tokenize_documents([Document(text), Document("another text")], tokenizer)


def test_tokenize_documents_marks_english_and_chinese_word_starts(tokenized, tokenizer):
    words = []
    for token, flags in zip(tokenized.ids.tolist(), tokenized.flags, strict=True):
        if flags & WORD_START:
            words.append("")
        words[-1] += tokenizer.backend.id_to_token(token).lstrip("#▁")
    assert words[:10] == "dr . smithsonian is unparalleled here . second one .".split()  # noqa: SIM905
    assert any("哈尔滨" in word for word in words)
    assert any("黑龙江" in word for word in words)


def test_tokenize_documents_marks_capitalised_words(tokenized):
    capitalised = [bool(flags & CAPITALISED) for flags in tokenized.flags if flags & WORD_START]
    assert capitalised[:8] == [True, False, True, False, False, False, False, True]


def test_tokenize_documents_finds_sentence_and_text_starts(tokenized, tokenizer):
    starts = [
        tokenizer.backend.decode(tokenized.ids[i:].tolist()).strip()[0]
        for i in tokenized.sentence_starts
    ]
    assert starts == ["d", "s", "哈", "它", "a"]
    assert tokenized.text_starts.tolist() == [0, 4]


@pytest.fixture(scope="module", params=KINDS)
def cased_tokenizers(request, prose):
    return [fit_tokenizer(prose, request.param, 500, lowercase=False) for _ in range(2)]


def test_fit_tokenizer_on_the_same_text_is_deterministic(cased_tokenizers):
    first, second = cased_tokenizers
    assert first.is_same_as(second)


def test_fit_tokenizer_without_lowercase_keeps_case(cased_tokenizers):
    tokenizer, _ = cased_tokenizers
    assert tokenizer.encode("The") != tokenizer.encode("the")


@pytest.mark.parametrize("kind", ["sentencepiece", "wordpiece"])
@pytest.mark.parametrize("size", [8, 50_000])
def test_train_tokenizer_with_infeasible_size_suggests_a_feasible_one(kind, size, tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", ["the quick brown fox jumps over a lazy dog"])
    with pytest.raises(ConfigError, match="--vocab_size") as error:
        ernie_mt.train_tokenizer(text, tmp_path / "out", kind=kind, vocab_size=size)
    suggested = int(re.search(r"at (?:least|most) (\d+)", str(error.value))[1])
    result = ernie_mt.train_tokenizer(text, tmp_path / "out", kind=kind, vocab_size=suggested)
    assert result["vocab_size"] == suggested


@pytest.mark.parametrize(("token", "expected"), [("<S>", [6, 7]), ("Café", [5, 7])])
def test_vocab_file_is_cased_only_with_unbracketed_capitals(token, expected, tmp_path):
    path = write_vocab(tmp_path / "vocab.txt", [*SPECIALS, token, "cafe", "##s"])
    assert load_tokenizer(path).encode("Cafés") == expected
    assert load_tokenizer(tmp_path).encode("Cafés") == expected


@pytest.mark.parametrize(
    ("token", "lowercase", "expected"), [("<S>", False, [1]), ("Café", True, [6, 7])]
)
def test_vocab_file_with_lowercase_flag_follows_the_flag(token, lowercase, expected, tmp_path):
    path = write_vocab(tmp_path / "tokens.txt", [*SPECIALS, token, "cafe", "##s"])
    assert load_tokenizer(path, lowercase).encode("Cafés") == expected


@pytest.mark.parametrize("words", ["か が て で", "e é u ü", "ᄒ 한 ᄀ 국", "क कं ก ก่"])
def test_uncased_vocabulary_with_accents_keeps_its_entries(words, tmp_path):
    path = write_vocab(tmp_path / "vocab.txt", [*SPECIALS, *words.split()])
    assert load_tokenizer(path).encode(words.upper()) == [5, 6, 7, 8]


def test_numbered_vocab_with_repeated_token_keeps_its_last_id(tmp_path):
    lines = ["[PAD]\t0", "[CLS]\t1", "[SEP]\t2", "[MASK]\t3", "哈\t4", "[UNK]\t7", "尔\t5", "哈\t6"]
    tokenizer = load_tokenizer(write_vocab(tmp_path / "vocab.txt", lines))
    assert tokenizer.encode("哈尔滨[MASK]") == [6, 5, 7, 3]
    assert (tokenizer.vocab_size, tokenizer.cls_id) == (8, 1)


def test_tokenizer_json_with_truncation_does_not_truncate(tokenizer_directory, tmp_path):
    tokenizer_json = json.loads((tokenizer_directory / "tokenizer.json").read_text())
    tokenizer_json["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_json))
    assert len(load_tokenizer(tmp_path).encode("ka " * 50)) == 50


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.json", "spiece.model"])
@pytest.mark.parametrize("content", ["", "not a tokenizer"])
def test_load_tokenizer_with_invalid_file_names_the_file(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(TokenizerError, match=name):
        load_tokenizer(tmp_path / name)
