"""Adding, suggesting and pruning tokens, with every kind of tokenizer."""

import io
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import sentencepiece
import tokenizers
from helpers import (
    SMALL,
    SMALL_MODERN,
    build_batches,
    read_metrics,
    run_cli,
    write_json,
    write_jsonl,
)
from tokenizers import decoders, models, pre_tokenizers, trainers

import ernie_mt
from ernie_mt import InputError
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.checkpoint.parameters import LM_BIAS, VOCABULARY_PARAMETERS, WORD_EMBEDDING
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tokenization.loading import load_tokenizer
from ernie_mt.tokenization.tokenizer import DEFAULT_SPECIAL_TOKENS
from ernie_mt.utils.errors import DataError, TokenizerError

PROSE = (
    "California involve involves govern northern turn rna inverse old have very olive New York "
    "yorker brca gene 1 2 the of in a , . ( ) - café naïve don't BRCA CAT C + +"
)
HAN = "我爱北京天安门上的大学生活动"
WORDS = ["rn", "inv", "ol", "ve", "BRCA1", "New York", "天安", "天安门上", "C++"]
DOMAIN_TEXTS = [
    "Gene gene gene, the the California 1212 1212 rn.",
    "California olive rn 北京大学北京大学",
]
KINDS = ["wordpiece", "sentencepiece", "cased", "unigram", "always", "byte_level", "char"]


def make_sentences(count, seed, words=None):
    rng, words = random.Random(seed), words or PROSE.split()

    def sample_word():
        return rng.choice(words) if rng.random() < 0.9 else "".join(rng.choices(HAN, k=4))

    return [" ".join(sample_word() for _ in range(rng.randint(1, 20))) for _ in range(count)]


def make_tokenizer(kind, text_path, directory):
    if kind in ("sentencepiece", "cased", "wordpiece", "char"):
        size = {"char": None, "wordpiece": 120}.get(kind, 200)
        options = {"lowercase": False} if kind == "cased" else {"kind": kind}
        ernie_mt.train_tokenizer(text_path, directory, vocab_size=size, **options)
        return directory
    if kind == "byte_level":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=400, special_tokens=DEFAULT_SPECIAL_TOKENS, initial_alphabet=alphabet
        )
        backend.train_from_iterator(make_sentences(300, 0), trainer)
        backend.add_tokens(["[unused0]", "[unused1]"])
    else:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(make_sentences(300, 0)),
            model_writer=model,
            vocab_size=100,
            hard_vocab_limit=False,
            character_coverage=1.0,
            minloglevel=2,
        )
        (path := directory.with_suffix(".model")).write_bytes(model.getvalue())
        backend = load_tokenizer(path).backend
        if kind == "always":  # As older conversions of SentencePiece models have it.
            steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.save(str(path := directory.with_suffix(".json")))
    return path


def train_model(tokenizer, text_path, directory, model_config):
    settings = {"task_group_json": "mlm", "max_seq_len": 64, "batch_size": 256, "threads": 1}
    settings["ernie_config_path"] = write_json(directory / "model_config.json", model_config)
    ernie_mt.train(
        corpus=text_path, tokenizer=tokenizer, num_train_steps=2, out=directory / "run", **settings
    )
    return directory / "run"


def add_words(model, directory, words=WORDS, **settings):
    """Write the model `directory / "added"`, and return the command's result."""
    (directory / "words.txt").write_text("\n".join(words))
    return ernie_mt.vocab_add(model, directory / "words.txt", directory / "added", **settings)


def read_tensors(model):
    return ModelDirectory(model).read_tensors()


def has_space_token(model):
    return model.parent.name.startswith("char")


def encode_sequence(tokenizer, text):
    return [tokenizer.cls_id, *tokenizer.encode(text)[:60], tokenizer.sep_id]


def encode_pieces(tokenizer, text):
    return [
        tokenizer.get_token(token_id).lower() for token_id in tokenizer.encode_literal(text).ids
    ]


@pytest.fixture(scope="module")
def text_path(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("text") / "text.jsonl", make_sentences(300, 0))


@pytest.fixture(scope="module", params=KINDS)
def model(request, text_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    tokenizer = make_tokenizer(request.param, text_path, directory / "tokenizer")
    # Some models have more embedding rows than tokens, and some have an untied decoder.
    vocab_size = load_tokenizer(tokenizer).vocab_size + 3 * (request.param == "cased")
    model_config = SMALL_MODERN if request.param == "byte_level" else SMALL
    overrides = {"vocab_size": vocab_size, "weight_sharing": request.param != "unigram"}
    return train_model(tokenizer, text_path, directory, model_config | overrides)


@pytest.fixture(scope="module")
def base(model):
    return ernie_mt.load(model, 1)


@pytest.fixture(scope="module")
def extended(model, tmp_path_factory):
    """`model` with WORDS added, keyed by `fill_unused`."""
    variants = {}
    for fill_unused in (False, True):
        directory = tmp_path_factory.mktemp("extended")
        result = add_words(model, directory, fill_unused=fill_unused)
        path = directory / "added"
        variants[fill_unused] = SimpleNamespace(
            path=path,
            result=result,
            model=ernie_mt.load(path, 1),
            new_ids=ModelDirectory(path).info.new_tokens,
        )
    return variants


@pytest.fixture(scope="module")
def texts_without_words():
    """They hold WORDS only inside longer words."""
    rng = random.Random(0)
    parts = ["rn", "inv", "ol", "ve", "é", "BRCA1"]
    compounds = ["".join(rng.choices(parts, k=2)) for _ in range(30)]
    texts = make_sentences(400, 1, [*PROSE.split(), *compounds, "\n", " "])
    texts = [text for text in texts if not re.search(r"天安|New\s+York\b", text)]
    assert len(texts) > 300
    return texts


@pytest.mark.parametrize("fill_unused", [False, True])
def test_add_reports_counts_that_match_the_new_size(base, extended, fill_unused):
    result, new = extended[fill_unused].result, extended[fill_unused].model
    assert result["added"] + result["already_there"] == len(WORDS)
    assert result["added"] >= 6
    assert result["vocab_size"] == new.config.vocab_size == new.tokenizer.vocab_size
    growth = result["added"] - result["filled_unused"]
    assert result["vocab_size"] == base.config.vocab_size + growth


@pytest.mark.parametrize("fill_unused", [False, True])
def test_add_keeps_the_ids_of_other_text(base, extended, fill_unused, texts_without_words):
    expected = base.tokenizer.encode_texts(texts_without_words)
    assert extended[fill_unused].model.tokenizer.encode_texts(texts_without_words) == expected


@pytest.mark.parametrize("fill_unused", [False, True])
def test_add_keeps_the_logits_of_other_text(base, extended, fill_unused, texts_without_words):
    old_ids = np.setdiff1d(range(base.config.vocab_size), extended[fill_unused].new_ids)
    for text in texts_without_words[:5]:
        ids = encode_sequence(base.tokenizer, text)
        actual = extended[fill_unused].model.logits(ids)[:, old_ids]
        np.testing.assert_allclose(actual, base.logits(ids)[:, old_ids], atol=1e-5)


@pytest.mark.parametrize("fill_unused", [False, True])
def test_add_keeps_the_old_weights(model, base, extended, fill_unused):
    old_ids = np.setdiff1d(range(base.config.vocab_size), extended[fill_unused].new_ids)
    new_tensors = read_tensors(extended[fill_unused].path)
    for name, tensor in read_tensors(model).items():
        rows = old_ids if name in VOCABULARY_PARAMETERS else slice(None)
        np.testing.assert_array_equal(new_tensors[name][rows], tensor[rows])


def test_added_word_in_context_is_one_token_with_unchanged_neighbours(model, base, extended):
    before = encode_pieces(base.tokenizer, "the")
    after = encode_pieces(base.tokenizer, "the gene")[len(before) :]
    space = ["▁"] * has_space_token(model)
    for word in ("rn", "BRCA1", "New York", "C++"):
        actual = encode_pieces(extended[False].model.tokenizer, f"the {word} gene")
        assert actual == [*before, *space, word.lower(), *after]


def test_added_word_in_another_case_matches_only_if_uncased(base, extended):
    matches = encode_pieces(extended[False].model.tokenizer, "brca1") == ["brca1"]
    assert matches == base.tokenizer.lowercases


def test_added_word_before_punctuation_matches(extended):
    assert encode_pieces(extended[False].model.tokenizer, "BRCA1,") == ["brca1", ","]


def test_added_chinese_words_match_longest_first_without_word_prefixes(extended):
    tokenizer = extended[False].model.tokenizer
    pieces = encode_pieces(tokenizer, "天安门上天安的")
    assert pieces[:2] == ["天安门上", "天安"]
    assert not any("▁" in piece for piece in pieces)
    assert tokenizer.backend.decode(tokenizer.encode("天安的")[1:]) == "的"


def test_add_by_default_initializes_rows_to_the_mean_of_the_old_pieces(model, base, tmp_path):
    add_words(model, tmp_path, ["northern involve"])
    start = len(base.tokenizer.encode("a")) + has_space_token(model)
    pieces, old_tensors = base.tokenizer.encode("a northern involve")[start:], read_tensors(model)
    for name, tensor in read_tensors(tmp_path / "added").items():
        if name in VOCABULARY_PARAMETERS:
            expected = old_tensors[name][pieces].mean(axis=0)
            np.testing.assert_allclose(tensor[-1], expected, atol=1e-7)


@pytest.fixture(scope="module")
def pruned(extended, tmp_path_factory):
    """`old_ids` maps each id to that of the same token before pruning."""
    directory = tmp_path_factory.mktemp("pruned")
    texts = make_sentences(20, 2, ["involves", "northern", "the", "café", "BRCA1"])
    corpus = write_jsonl(directory / "text.jsonl", texts)
    result = ernie_mt.vocab_prune(extended[False].path, corpus, directory / "model")
    old, new = extended[False].model, ernie_mt.load(directory / "model", 1)
    old_ids = np.array(list(map(old.tokenizer.backend.token_to_id, new.tokenizer.tokens)))
    return SimpleNamespace(texts=texts, result=result, old=old, new=new, old_ids=old_ids)


def test_prune_reports_the_removed_count_and_new_size(pruned):
    assert pruned.result["removed"] > 5
    assert pruned.result["vocab_size"] == pruned.new.tokenizer.vocab_size


def test_prune_keeps_the_tokenization_of_the_corpus(pruned):
    for text in pruned.texts:
        ids = encode_sequence(pruned.new.tokenizer, text)
        assert pruned.old_ids[ids].tolist() == encode_sequence(pruned.old.tokenizer, text)


def test_prune_keeps_the_logits_of_the_remaining_tokens(pruned):
    ids = encode_sequence(pruned.new.tokenizer, pruned.texts[-1])
    expected = pruned.old.logits(pruned.old_ids[ids])[:, pruned.old_ids]
    np.testing.assert_allclose(pruned.new.logits(ids), expected, atol=1e-5)


def test_prune_leaves_other_text_without_unknown_tokens(pruned):
    assert pruned.new.tokenizer.unk_id not in pruned.new.tokenizer.encode(PROSE + HAN)


def test_export_after_add_and_prune_matches_transformers(extended, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    texts = make_sentences(100, 3, [*PROSE.split(), *WORDS * 3])
    added_path, pruned_path = extended[True].path, tmp_path / "pruned"
    ernie_mt.vocab_prune(added_path, write_jsonl(tmp_path / "text", texts[:9]), pruned_path)
    loaded = {added_path: extended[True].model, pruned_path: ernie_mt.load(pruned_path, 1)}
    for path, model in loaded.items():
        exported = tmp_path / f"{path.name}_export"
        ernie_mt.export(path, exported, to="transformers")
        reference_tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
        expected = [ids[1:-1] for ids in reference_tokenizer(texts)["input_ids"]]
        assert model.tokenizer.encode_texts(texts) == expected
        ids = reference_tokenizer(" ".join(WORDS))["input_ids"]
        assert encode_sequence(model.tokenizer, " ".join(WORDS)) == ids
        reference = transformers.AutoModelForMaskedLM.from_pretrained(exported).eval()
        with torch.no_grad():
            logits = reference(torch.tensor([ids]))[0][0]
        np.testing.assert_allclose(logits, model.logits(ids), atol=1e-4)


@pytest.fixture(scope="module")
def bert(text_path, tmp_path_factory):
    """A model whose WordPiece vocabulary has single characters, "the" and two unused ids."""
    directory = tmp_path_factory.mktemp("bert")
    letters = sorted({*PROSE.lower(), *HAN, *"<>"} - {" "})
    tokens = [*DEFAULT_SPECIAL_TOKENS, "[unused0]", "[unused1]", "the", *letters]
    vocab_path = directory / "vocab.txt"
    vocab_path.write_text("\n".join([*tokens, *(f"##{letter}" for letter in letters)]))
    model_config = SMALL | {"vocab_size": load_tokenizer(vocab_path).vocab_size}
    return train_model(vocab_path, text_path, directory, model_config)


@pytest.fixture(scope="module")
def cli_result(bert, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    lines = ["rn", "", " THE ", "Rn", "gene", "[MASK]", "old", "rn"]
    (directory / "words").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    flags = ["--tokens", directory / "words", "--out", directory / "out", "--fill-unused", "--json"]
    return json.loads(run_cli("vocab", "add", bert, *flags).stdout)


def test_add_command_with_existing_and_duplicate_words_counts_them(cli_result):
    counts = {"added": 3, "filled_unused": 2, "already_there": 2, "duplicates": 2}
    assert counts.items() <= cli_result.items()


def test_encode_command_after_fill_unused_gives_the_unused_id(cli_result):
    process = run_cli("tokenizer", "encode", cli_result["out"], "RN rna", "--json")
    encoding = json.loads(process.stdout)
    assert encoding["tokens"] == ["rn", "r", "##n", "##a"]
    assert encoding["ids"][0] == 5


def test_paddlenlp_export_with_added_tokens_is_rejected(cli_result, tmp_path):
    with pytest.raises(InputError, match=r"PaddleNLP .*added"):
        ernie_mt.export(cli_result["out"], tmp_path / "paddle", to="paddlenlp")


@pytest.mark.parametrize(
    ("line", "reason"), [("gene\t12", "tab"), ("##ase", "subword"), ("\u200b", "empty")]
)
def test_add_with_invalid_token_names_its_line_and_writes_nothing(line, reason, bert, tmp_path):
    with pytest.raises(DataError, match=f"line 2: .*{reason}"):
        add_words(bert, tmp_path, ["rn", line])
    assert not (tmp_path / "added").exists()


@pytest.fixture(params=["vectors.npy", "vectors.txt"])
def vectors(request, tmp_path):
    words, values = ["the", "new york", "rn"], np.random.default_rng(0).normal(size=(3, 32))
    np.save(tmp_path / "vectors.npy", values)
    lines = [" ".join([word, *map(str, row)]) for word, row in zip(words, values, strict=True)]
    (tmp_path / "vectors.txt").write_text("\n".join(["3 32", *lines[::-1]]))
    return SimpleNamespace(words=words, values=values, path=tmp_path / request.param)


def add_and_read_embeddings(model, directory, words, **settings):
    added_count = add_words(model, directory, words, **settings)["added"]
    return read_tensors(directory / "added")[WORD_EMBEDDING][-added_count:]


def test_add_with_vectors_uses_those_of_the_new_words(bert, vectors, tmp_path):
    embeddings = add_and_read_embeddings(bert, tmp_path, vectors.words, vectors=vectors.path)
    np.testing.assert_allclose(embeddings, vectors.values[1:], rtol=1e-6)


def test_add_with_a_missing_vector_is_rejected(bert, vectors, tmp_path):
    with pytest.raises(DataError, match=vectors.path.name):
        add_words(bert, tmp_path, [*vectors.words, "gene"], vectors=vectors.path)


def test_add_with_distribution_init_matches_the_old_covariance(bert, tmp_path):
    old = read_tensors(bert)[WORD_EMBEDDING][5:]
    words = [f"w{number}" for number in range(20_000)]
    sampled = add_and_read_embeddings(bert, tmp_path, words, init="distribution")
    np.testing.assert_allclose(np.cov(sampled.T), np.cov(old.T), atol=0.06 * old.var())


@pytest.fixture(scope="module")
def special_corpus(bert, tmp_path_factory):
    """Each of its 200 documents has the tokenizer's last token, an added special one."""
    directory = tmp_path_factory.mktemp("special")
    add_words(bert, directory, ["<gene>"], special=True)
    texts = [f"a<gene>{text} [SEP]" for text in make_sentences(200, 0)]
    path = write_jsonl(directory / "text.jsonl", texts)
    ernie_mt.prepare(path, directory / "added", directory / "corpus")
    return Corpus(directory / "corpus")


def test_added_special_token_in_a_corpus_matches_unlike_sep(special_corpus):
    assert special_corpus.counts[special_corpus.tokenizer.vocab_size - 1] == 200
    assert not special_corpus.counts[special_corpus.tokenizer.sep_id]


def test_added_special_token_is_neither_masked_nor_a_replacement(special_corpus):
    special_id = special_corpus.tokenizer.vocab_size - 1
    for batch in build_batches([{"task_name": "mlm"}], special_corpus, steps=20, mask_rate=0.9):
        feeds = batch.feeds
        assert special_id in feeds["src_ids"]
        assert special_id not in feeds["mask_label"]
        assert special_id not in feeds["src_ids"][feeds["mask_pos"]]


@pytest.fixture(scope="module")
def new_rows_settings(bert, text_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("new_rows")
    add_words(bert, directory, ["involve", "gene", "olive"], fill_unused=True)
    settings = {"corpus": text_path, "task_group_json": "mlm", "batch_size": 256, "threads": 1}
    settings |= {"init_checkpoint": directory / "added", "new_rows_steps": 3, "warmup_steps": 0}
    return settings


@pytest.fixture(scope="module")
def new_rows_run(new_rows_settings, tmp_path_factory):
    """A run that is resumed twice, and by step, the masks of the weights that have changed."""
    path, changed = tmp_path_factory.mktemp("new_rows") / "run", {}
    initial = read_tensors(new_rows_settings["init_checkpoint"])
    for step in (2, 3, 4):
        ernie_mt.train(**new_rows_settings, num_train_steps=step, out=path)
        tensors = read_tensors(path)
        changed[step] = {name: tensors[name] != initial[name] for name in initial}
    return SimpleNamespace(path=path, changed=changed)


@pytest.mark.parametrize("step", [2, 3])
def test_train_within_new_rows_steps_updates_only_new_rows(new_rows_run, new_rows_settings, step):
    changed = new_rows_run.changed[step]
    new_ids = ModelDirectory(new_rows_settings["init_checkpoint"]).info.new_tokens
    assert {name for name, mask in changed.items() if mask.any()} == {WORD_EMBEDDING, LM_BIAS}
    assert np.flatnonzero(changed[WORD_EMBEDDING].any(axis=1)).tolist() == new_ids


def test_train_after_new_rows_steps_updates_the_encoder(new_rows_run):
    assert new_rows_run.changed[4]["layers.0.attention.query.weight"].any()


def test_train_after_new_rows_steps_starts_the_schedule(new_rows_run):
    learning_rates = [row["learning_rate"] for row in read_metrics(new_rows_run.path, "train")]
    assert learning_rates == [1e-3, 1e-3, 5e-5]


def test_train_on_a_corpus_of_the_old_tokenizer_is_rejected(bert, new_rows_settings, tmp_path):
    ernie_mt.prepare(new_rows_settings["corpus"], bert, tmp_path / "old_corpus")
    settings = new_rows_settings | {"corpus": tmp_path / "old_corpus"}
    with pytest.raises(TokenizerError, match="old_corpus"):
        ernie_mt.train(**settings, out=tmp_path / "run")


def test_new_rows_steps_without_added_tokens_is_rejected(bert, new_rows_settings, tmp_path):
    with pytest.raises(InputError, match="vocab add"):
        ernie_mt.train(**new_rows_settings | {"init_checkpoint": bert}, out=tmp_path / "run")


@pytest.fixture(scope="module")
def suggestions(bert, tmp_path_factory):
    directory = tmp_path_factory.mktemp("suggestions")
    corpus = write_jsonl(directory / "text.jsonl", DOMAIN_TEXTS)
    result = ernie_mt.vocab_suggest(bert, corpus, directory / "words", count=3)
    return SimpleNamespace(path=directory / "words", result=result)


def test_suggest_ranks_words_by_tokens_saved(suggestions):
    assert suggestions.path.read_text() == "California\ngene\n北京大学\n"


def test_suggest_reports_tokens_per_word_before_and_after_adding(bert, suggestions, tmp_path):
    ernie_mt.vocab_add(bert, suggestions.path, tmp_path / "added")
    for stage, model in (("before", bert), ("after", tmp_path / "added")):
        token_count = sum(map(len, load_tokenizer(model).encode_texts(DOMAIN_TEXTS)))
        assert suggestions.result[f"tokens_per_word_{stage}"] == token_count / 14


def test_suggest_with_texts_in_memory_matches_a_file(bert, suggestions, tmp_path):
    corpus, valid_corpus, path = iter(DOMAIN_TEXTS), iter(DOMAIN_TEXTS), tmp_path / "words"
    result = ernie_mt.vocab_suggest(bert, corpus, path, count=3, valid_corpus=valid_corpus)
    assert result == suggestions.result | {"out": str(path)}
    assert path.read_text() == suggestions.path.read_text()


def test_prune_with_texts_in_memory_matches_a_file(bert, tmp_path):
    texts = make_sentences(20, 2, ["gene", "olive"])
    ernie_mt.vocab_prune(bert, write_jsonl(tmp_path / "text.jsonl", texts), tmp_path / "expected")
    ernie_mt.vocab_prune(bert, texts, tmp_path / "actual")
    tokens = load_tokenizer(tmp_path / "actual").tokens
    assert tokens == load_tokenizer(tmp_path / "expected").tokens
    assert "the" not in tokens
