"""Each imported architecture against Transformers, on a small random model with its tokenizer."""

import json
import string

import numpy as np
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import make_documents, write_json
from labelled import create_question_rows, write_tsv
from reference import get_padded_indices
from tokenizers.pre_tokenizers import ByteLevel

import ernie_mt
from ernie_mt.convert.importing import open_any_model
from ernie_mt.nn.layers import ComputeConfig
from ernie_mt.nn.relative_positions import MAX_DISTANCE, compute_buckets
from ernie_mt.utils.errors import ModelError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ARCHITECTURES = ["Roberta", "XLMRoberta", "MPNet", "DistilBert", "Electra"]
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CHARACTERS = [*string.ascii_lowercase, *string.digits, "."]
WORD_PIECES = [*CHARACTERS, *(f"##{character}" for character in CHARACTERS)]
PAIR = ("ka lo mi", "tu sa vo ren.")
LONG_TEXT = " ".join(make_documents(8, seed=3)).lower()[:190]  # Longer than MPNet's exact buckets.


def create_tokenizer(architecture):
    if architecture == "XLMRoberta":
        tokens = [*ROBERTA_TOKENS, "▁", *CHARACTERS, "<mask>"]
        return transformers.XLMRobertaTokenizer(vocab=[(token, -1.0) for token in tokens])
    tokens = {
        "Roberta": [*ROBERTA_TOKENS, *sorted(ByteLevel.alphabet()), "<mask>"],
        "MPNet": [*ROBERTA_TOKENS, *BERT_TOKENS, *WORD_PIECES, "<mask>"],
    }.get(architecture, [*BERT_TOKENS, *WORD_PIECES])
    options = {"merges": []} if architecture == "Roberta" else {}
    name = architecture if "Roberta" in architecture or architecture == "MPNet" else "Bert"
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return getattr(transformers, f"{name}Tokenizer")(vocab=vocabulary, **options)


def save_model(directory, architecture, suffix="ForMaskedLM", tokenizer=None, **overrides):
    torch.manual_seed(0)
    tokenizer = tokenizer or create_tokenizer(architecture)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"hidden_dim" if architecture == "DistilBert" else "intermediate_size": 48}
    sizes |= {"embedding_size": 16} if architecture == "Electra" else {}
    sizes |= {"type_vocab_size": 1} if "Roberta" in architecture else {}
    sizes |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    model_class = getattr(transformers, architecture + suffix)
    model = model_class(model_class.config_class(**sizes | overrides, max_position_embeddings=202))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model.eval()


def run_transformers(directory, auto_class, *texts):
    """Return the outputs of the model in `directory`, and the ids from its tokenizer."""
    model, report = getattr(transformers, auto_class).from_pretrained(
        directory, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(*texts, return_tensors="pt")
    if model.config.model_type == "distilbert":
        inputs.pop("token_type_ids", None)
    with torch.no_grad():
        return model.eval()(**inputs), inputs["input_ids"][0].tolist()


def assert_same_logits(model, directory, text):
    outputs, ids = run_transformers(directory, "AutoModelForMaskedLM", text)
    assert ids == [model.tokenizer.cls_id, *model.tokenizer.encode(text), model.tokenizer.sep_id]
    np.testing.assert_allclose(model.logits(ids), outputs.logits[0], atol=2e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_model_survives_import_vocab_add_pretraining_and_export(architecture, text_file, tmp_path):
    source, extended, run, exported = (tmp_path / name for name in "abcd")
    expected_class = type(save_model(source, architecture)).__name__
    assert_same_logits(ernie_mt.load(source, 1), source, LONG_TEXT)

    (tmp_path / "words.txt").write_text("zetzet\n")
    assert ernie_mt.vocab_add(source, tmp_path / "words.txt", extended)["added"] == 1
    tasks = [{"task_name": "sentence_reordering"}, {"task_name": "token_document"}]
    flags = {"task_group_json": tasks, "num_train_steps": 2, "learning_rate": 0.01, "threads": 1}
    ernie_mt.train(corpus=text_file, init_checkpoint=extended, out=run, valid_tokens=500, **flags)
    assert ernie_mt.export(run, exported, to="transformers")["class"] == expected_class
    assert_same_logits(ernie_mt.load(run, 1), exported, f"{LONG_TEXT[:150]} zetzet")
    pair_ids = [
        run_transformers(path, "AutoModelForMaskedLM", *PAIR)[1] for path in (source, exported)
    ]
    assert pair_ids[0] == pair_ids[1]


@pytest.mark.parametrize(
    ("architecture", "compute"),
    [
        *((architecture, ComputeConfig()) for architecture in ARCHITECTURES),
        ("MPNet", ComputeConfig(native_operators=True, recompute=True)),
    ],
)
def test_loss_and_gradients_match_transformers(architecture, compute, build_corpus, tmp_path):
    source = tmp_path / "source"
    external = save_model(source, architecture).double()
    model = open_any_model(source)
    corpus = build_corpus([text.lower() for text in make_documents(30)], tokenizer=source)
    tasks = [{"task_name": "sentence_order", "loss_weight": 0.0}]
    harness = EngineHarness(
        model.info.network.model_dump() | {"model_type": None},
        corpus,
        tasks,
        compute=compute,
        threads=2,
    )
    harness.set_weights(harness.read_weights() | model.read_tensors())
    batch = harness.build_batch(0)
    metrics, gradients = harness.compute_losses_and_gradients(batch)

    feeds, (rows, is_token) = batch.feeds, get_padded_indices(batch.feeds)
    labels = np.full(batch.tokens, -100)
    labels[feeds["mask_pos"]] = feeds["mask_label"]
    inputs = {"input_ids": feeds["src_ids"][rows], "attention_mask": is_token * 1}
    inputs["labels"] = np.where(is_token, labels[rows], -100)
    inputs |= {"token_type_ids": feeds["sent_ids"][rows]} if architecture == "Electra" else {}
    loss = external(**{name: torch.tensor(value) for name, value in inputs.items()}).loss
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)

    # Imported as weights, which the other tests verify, the gradients get the internal names.
    for name, parameter in external.named_parameters():
        is_merged = "Roberta" in architecture and "token_type" in name
        parameter.data = parameter.grad * (not is_merged)
    external.float().save_pretrained(source)
    expected = open_any_model(source).read_tensors()
    assert gradients.keys() - expected.keys() <= {
        f"{layer}.{kind}"
        for layer in ("pooler.dense", "heads.sentence_order")
        for kind in ("weight", "bias")
    }
    assert_same_gradients({name: gradients[name] for name in expected}, expected)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_imported_pair_classifier_matches_transformers(architecture, tmp_path):
    source, exported = tmp_path / "source", tmp_path / "exported"
    save_model(source, architecture, "ForSequenceClassification", num_labels=3)
    ernie_mt.export(source, exported, to="transformers")
    [(_, probabilities)] = ernie_mt.load(source, 1).predict([PAIR], probabilities=True)
    for directory in (source, exported):
        outputs, _ = run_transformers(directory, "AutoModelForSequenceClassification", *PAIR)
        expected = outputs.logits[0].softmax(0)
        np.testing.assert_allclose(list(probabilities.values()), expected, atol=1e-5)
    # The path of training and validation.
    table = write_tsv(
        tmp_path / "a.tsv", ["text_a", "text_b", "label"], [(*PAIR, f"LABEL_{i}") for i in range(3)]
    )
    assert ernie_mt.evaluate(source, table)["loss"] == pytest.approx(
        -expected.log().mean().item(), rel=1e-4
    )


@pytest.mark.parametrize("architecture", ["Roberta", "DistilBert"])
def test_imported_answer_head_matches_transformers(architecture, tmp_path):
    save_model(tmp_path / "source", architecture, "ForQuestionAnswering")
    row = next(row for row in create_question_rows(9, 0) if row["answers"]["text"])
    texts, start = (row["question"], row["context"]), row["answers"]["answer_start"][0]
    outputs, _ = run_transformers(tmp_path / "source", "AutoModelForQuestionAnswering", *texts)
    encoding = create_tokenizer(architecture)(*texts)
    targets = torch.tensor(
        [encoding.char_to_token(index, sequence_index=1) for index in (start, start + 4)]
    )
    loss = torch.nn.functional.cross_entropy(torch.cat(outputs[:2]), targets)
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert ernie_mt.evaluate(tmp_path / "source", tmp_path / "a.jsonl")["loss"] == pytest.approx(
        loss.item(), rel=1e-4
    )

    rows = [0, *(i for i, index in enumerate(encoding.sequence_ids()) if index == 1)]
    starts, ends = torch.cat(outputs[:2])[:, rows].softmax(1)[:, 1:]
    model = ernie_mt.load(tmp_path / "source", 1)
    [(_, actual)] = model.predict([texts], probabilities=True, max_answer_tokens=999)
    assert [*actual.values()] == pytest.approx(
        [torch.outer(starts, ends).triu().max().item()], rel=1e-4
    )


def test_bert_with_robertas_tokenizer_follows_its_pair_template(tmp_path):
    tokenizer = create_tokenizer("XLMRoberta")
    save_model(tmp_path, "Bert", "ForSequenceClassification", tokenizer)
    outputs, _ = run_transformers(tmp_path, "AutoModelForSequenceClassification", *PAIR)
    [(_, actual)] = ernie_mt.load(tmp_path, 1).predict([PAIR], probabilities=True)
    np.testing.assert_allclose(list(actual.values()), outputs.logits[0].softmax(0), atol=1e-5)


def test_long_pair_with_two_separators_fits_the_positions(tmp_path):
    save_model(tmp_path / "source", "Roberta", "ForSequenceClassification")
    texts = (LONG_TEXT, LONG_TEXT[:50].strip())
    tokenizer = create_tokenizer("Roberta")
    inputs = tokenizer(*texts, truncation=True, max_length=200, return_tensors="pt")
    external = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "source")
    expected = external.eval()(**inputs).logits[0].softmax(0).detach()
    [(_, actual)] = ernie_mt.load(tmp_path / "source", 1).predict([texts], probabilities=True)
    np.testing.assert_allclose(list(actual.values()), expected, atol=1e-5)
    table = write_tsv(
        tmp_path / "a.tsv",
        ["text_a", "text_b", "label"],
        [(*texts, f"LABEL_{i}") for i in range(2)],
    )
    assert ernie_mt.evaluate(tmp_path / "source", table)["loss"] == pytest.approx(
        -expected.log().mean().item(), rel=1e-4
    )


def test_electra_discriminator_is_imported_with_a_new_lm_head(tmp_path):
    save_model(tmp_path / "source", "Electra", "ForPreTraining")
    result = ernie_mt.import_model(tmp_path / "source", tmp_path / "imported")
    assert "lm_head.dense.weight" in result["fresh"]
    assert all(name.startswith("discriminator_predictions.") for name in result["unused"])
    outputs, _ = run_transformers(tmp_path / "source", "AutoModel", LONG_TEXT)
    actual = ernie_mt.load(tmp_path / "imported", 1).embed([LONG_TEXT])
    np.testing.assert_allclose(actual, outputs.last_hidden_state.mean(1), atol=1e-5)


@pytest.mark.parametrize("architecture", ["MPNet", "Electra"])
def test_inference_export_passes_its_check(architecture, tmp_path):
    save_model(tmp_path / "source", architecture)
    ernie_mt.export(tmp_path / "source", tmp_path / "exported", to="inference")
    assert (tmp_path / "exported/inference.json").is_file()


def test_relative_buckets_match_transformers():
    encoder_class = transformers.models.mpnet.modeling_mpnet.MPNetEncoder
    offsets = torch.arange(-600, 601)
    actual = compute_buckets(32)[offsets.clip(-MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE]
    np.testing.assert_equal(actual, encoder_class.relative_position_bucket(offsets).numpy())


def test_activation_that_the_head_would_ignore_is_rejected(tmp_path):
    save_model(tmp_path, "Roberta")
    write_json(
        tmp_path / "config.json",
        json.loads((tmp_path / "config.json").read_text()) | {"hidden_act": "relu"},
    )
    with pytest.raises(ModelError, match="hidden_act relu"):
        ernie_mt.load(tmp_path)
