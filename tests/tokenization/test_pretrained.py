"""A Transformers directory gives AutoTokenizer's ids, or an error that names its class."""

import pytest
import tokenizers
from helpers import SMALL, write_json, write_jsonl
from tokenizers import models, normalizers, pre_tokenizers, processors

import ernie_mt
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.utils.errors import InputError, TokenizerError

transformers = pytest.importorskip("transformers")

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["Turkey", "turkey", "is", "big", "mochte", "möchte", "東", "京", "東京", "<", ">", "e1"]
TEXTS = [
    "Turkey  is big ",
    "turkey möchte Möchte",
    "東京 is",
    "<e1> is<E1> Bigger bigger",
    " is\tbig",
]
BERT = {"tokenizer_class": "BertTokenizer"}
MARKER = {"content": "<e1>", "special": True, "normalized": False}


def write_vocabulary(directory):
    (directory / "vocab.txt").write_text("\n".join(SPECIALS + WORDS) + "\n")


def write_wordpiece(directory):
    vocabulary = {token: index for index, token in enumerate(SPECIALS + WORDS)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False, handle_chinese_chars=False)
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(SPECIALS)
    backend.add_tokens(["Bigger"])
    backend.save(str(directory / "tokenizer.json"))


def write_unigram(directory):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *(f"▁{word}" for word in WORDS)]
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    backend.add_special_tokens(pieces[:5])
    backend.save(str(directory / "tokenizer.json"))


def write_byte_level(directory):
    backend = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator(TEXTS * 2, 280, special_tokens=specials, show_progress=False)
    backend.save(str(directory / "tokenizer.json"))


def write_source(directory, write_tokenizer, config, /, **other_files):
    write_tokenizer(directory)
    write_json(directory / "tokenizer_config.json", config)
    for name, values in ({"config": {"model_type": "bert"}} | other_files).items():
        write_json(directory / f"{name}.json", values)
    return directory


def write_bert(directory):
    config = transformers.BertConfig(**SMALL, intermediate_size=8)
    transformers.BertModel(config).save_pretrained(directory)


SOURCES = {
    "class defaults": (write_vocabulary, {}, {}),
    "cased": (write_vocabulary, BERT | {"do_lower_case": False}, {}),
    "accents kept": (write_vocabulary, BERT | {"strip_accents": False}, {}),
    "accents stripped": (write_vocabulary, {"do_lower_case": False, "strip_accents": True}, {}),
    "unsplit Chinese": (write_vocabulary, BERT | {"tokenize_chinese_chars": False}, {}),
    "added_tokens.json": (write_vocabulary, BERT, {"added_tokens": {"<e1>": 18, "bigger": 17}}),
    "added_tokens_decoder": (write_vocabulary, {"added_tokens_decoder": {"17": MARKER}}, {}),
    "special_tokens_map.json": (
        write_vocabulary,
        BERT,
        {"special_tokens_map": {"additional_special_tokens": ["<e1>"]}},
    ),
    "extra_special_tokens": (write_vocabulary, BERT | {"extra_special_tokens": ["<e1>"]}, {}),
    "config overrides tokenizer.json": (write_wordpiece, BERT | {"do_lower_case": True}, {}),
    "fast class": (write_wordpiece, {"tokenizer_class": "ElectraTokenizerFast"}, {}),
    "stale do_lower_case": (
        write_unigram,
        {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": True},
        {},
    ),
    "ModernBERT": (
        write_wordpiece,
        {"do_lower_case": True},
        {"config": {"model_type": "modernbert"}},
    ),
    "XLM-R": (write_unigram, {"tokenizer_class": "XLMRobertaTokenizer"}, {}),
    "RoBERTa": (
        write_byte_level,
        {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True},
        {},
    ),
}


@pytest.mark.parametrize(("write_tokenizer", "config", "files"), SOURCES.values(), ids=SOURCES)
def test_directory_matches_auto_tokenizer(write_tokenizer, config, files, tmp_path):
    write_source(tmp_path, write_tokenizer, config, **files)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = reference(TEXTS, add_special_tokens=False)["input_ids"]
    assert load_tokenizer(tmp_path).encode_texts(TEXTS) == expected


@pytest.mark.parametrize("name", ["accents kept", "stale do_lower_case", "added_tokens.json"])
def test_imported_model_matches_auto_tokenizer(name, tmp_path):
    write_tokenizer, config, files = SOURCES[name]
    write_bert(write_source(tmp_path, write_tokenizer, config, **files))
    ernie_mt.import_model(tmp_path, tmp_path / "imported")
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = reference(TEXTS, add_special_tokens=False)["input_ids"]
    assert load_tokenizer(tmp_path / "imported").encode_texts(TEXTS) == expected


def test_vocabulary_file_uses_adjacent_config(tmp_path):
    write_source(tmp_path, write_vocabulary, BERT | {"strip_accents": False})
    assert load_tokenizer(tmp_path / "vocab.txt").encode("Turkey Möchte") == [6, 10]


def test_lowercase_flag_overrides_config(tmp_path):
    write_source(tmp_path, write_vocabulary, BERT)
    assert load_tokenizer(tmp_path, lowercase=False).encode("Turkey möchte") == [5, 10]


@pytest.mark.parametrize("write_tokenizer", [write_vocabulary, write_unigram])
def test_sentence_transformers_lowercases_before_the_tokenizer(write_tokenizer, tmp_path):
    class_name = "BertTokenizer" if write_tokenizer is write_vocabulary else "TokenizersBackend"
    config = {"tokenizer_class": class_name, "do_lower_case": False}
    write_source(tmp_path, write_tokenizer, config, sentence_bert_config={"do_lower_case": True})
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = reference([text.lower() for text in TEXTS], add_special_tokens=False)["input_ids"]
    assert load_tokenizer(tmp_path).encode_texts(TEXTS) == expected


@pytest.mark.parametrize(
    ("write_tokenizer", "config"),
    [
        (write_vocabulary, {"tokenizer_class": "BertJapaneseTokenizer"}),
        (write_wordpiece, {"tokenizer_class": "RoFormerTokenizer"}),
        (write_wordpiece, BERT | {"auto_map": {"AutoTokenizer": ["custom.Tokenizer", None]}}),
        (write_unigram, BERT),
    ],
)
def test_import_rejects_unsupported_tokenizer_by_class(write_tokenizer, config, tmp_path):
    write_bert(write_source(tmp_path, write_tokenizer, config))
    with pytest.raises(TokenizerError, match=config["tokenizer_class"]):
        ernie_mt.import_model(tmp_path, tmp_path / "imported")


def test_import_with_unknown_cls_token_is_rejected(tmp_path):
    write_bert(write_source(tmp_path, write_vocabulary, BERT | {"cls_token": "big"}))
    with pytest.raises(InputError, match="BertTokenizer"):
        ernie_mt.import_model(tmp_path, tmp_path / "imported")


def test_foreign_config_does_not_change_a_stored_corpus(tmp_path):
    write_vocabulary(tmp_path)
    text_file = write_jsonl(tmp_path / "text.jsonl", TEXTS)
    ernie_mt.prepare(text_file, tmp_path / "vocab.txt", tmp_path / "corpus")
    write_json(tmp_path / "corpus/tokenizer_config.json", BERT)
    assert load_tokenizer(tmp_path / "corpus").encode("Turkey") == [5]


def test_resume_with_changed_tokenizer_source_requires_omitting_the_flag(tmp_path):
    write_vocabulary(tmp_path)
    settings = {
        "corpus": write_jsonl(
            tmp_path / "text.jsonl", ["Turkey is" + " big" * n for n in range(99)]
        ),
        "ernie_config_path": write_json(tmp_path / "model_config.json", SMALL),
        "out": tmp_path / "run",
    } | {"task_group_json": "mlm", "max_seq_len": 16, "batch_size": 64, "threads": 1}
    ernie_mt.train(**settings, tokenizer=tmp_path / "vocab.txt", num_train_steps=1)
    write_json(tmp_path / "tokenizer_config.json", BERT)
    with pytest.raises(TokenizerError, match="omit --tokenizer"):
        ernie_mt.train(**settings, tokenizer=tmp_path / "vocab.txt", num_train_steps=2)
    assert ernie_mt.train(**settings, num_train_steps=2)["step"] == 2


def test_exported_pair_template_matches_training(tmp_path):
    write_bert(write_source(tmp_path, write_unigram, {"tokenizer_class": "TokenizersBackend"}))
    ernie_mt.import_model(tmp_path, tmp_path / "imported")
    ernie_mt.export(tmp_path / "imported", tmp_path / "exported", to="transformers")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")("is", "big")
    assert inputs["input_ids"] == [0, 8, 2, 2, 9, 2]  # The source has two separators.
    assert inputs["token_type_ids"] == [0, 0, 0, 0, 1, 1]
