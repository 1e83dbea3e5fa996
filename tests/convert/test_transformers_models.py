"""Import from and export to Transformers preserve token ids and logits."""

import json
import shutil

import numpy as np
import pytest
from helpers import SMALL, SMALL_MODERN, compute_logits, make_documents, read_metrics, write_json
from reference import Reference

import ernie_mt
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.utils.errors import ConfigError, CorruptFileError, ModelError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = [*make_documents(3, seed=5, sentences=(1, 2)), "Ka  LO [MASK] mi, café 哈尔滨."]
BERT_SIZES = SMALL | {"intermediate_size": 48, "initializer_range": 0.2, "vocab_size": 60}
WITH_TASK_EMBEDDING = SMALL | {"use_task_id": True}


def compute_torch_logits(model, ids):
    with torch.no_grad():
        return model.eval()(torch.tensor([ids])).logits[0].numpy()


def assert_matches_transformers(model_directory, external_directory, class_name):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(
        external_directory, output_loading_info=True
    )
    assert type(model).__name__ == class_name
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    external_tokenizer = transformers.AutoTokenizer.from_pretrained(external_directory)
    tokenizer = ModelDirectory(model_directory).tokenizer
    for text in TEXTS:
        ids = external_tokenizer(text)["input_ids"]
        assert ids == [tokenizer.cls_id, *tokenizer.encode(text), tokenizer.sep_id]
    expected = compute_torch_logits(model, ids)
    np.testing.assert_allclose(compute_logits(model_directory, ids), expected, atol=1e-4)


@pytest.fixture
def train_model(fast_settings, text_file, tmp_path):
    def train(model_config, tokenizer_kind="sentencepiece"):
        tokenizer = tmp_path / "tokenizer"
        ernie_mt.train_tokenizer(text_file, tokenizer, kind=tokenizer_kind, vocab_size=300)
        tasks = [{"task_name": name} for name in ("sentence_order", "mlm", "token_document")]
        flags = {"corpus": text_file, "tokenizer": tokenizer, "learning_rate": 0.02}
        flags |= {"max_seq_len": 128, "task_group_json": write_json(tmp_path / "tasks.json", tasks)}
        flags["ernie_config_path"] = write_json(tmp_path / "model.json", model_config)
        return ernie_mt.train(**fast_settings | flags, out=tmp_path / "run")["model"]

    return train


@pytest.mark.parametrize(
    ("model_config", "tokenizer_kind", "class_prefix"),
    [
        (WITH_TASK_EMBEDDING, "sentencepiece", "Ernie"),
        (SMALL | {"weight_sharing": False, "hidden_act": "gelu_tanh"}, "wordpiece", "Ernie"),
        (SMALL_MODERN, "char", "ModernBert"),
        (SMALL_MODERN | {"bias": True, "weight_sharing": False}, "sentencepiece", "ModernBert"),
    ],
)
def test_round_trip_of_trained_model_matches_transformers(
    model_config, tokenizer_kind, class_prefix, train_model, tmp_path
):
    model, class_name = train_model(model_config, tokenizer_kind), f"{class_prefix}ForMaskedLM"
    ernie_mt.export(model, tmp_path / "exported", to="transformers")
    assert_matches_transformers(model, tmp_path / "exported", class_name)
    assert ernie_mt.import_model(tmp_path / "exported", tmp_path / "imported")["fresh"] == []
    assert_matches_transformers(tmp_path / "imported", tmp_path / "exported", class_name)


@pytest.mark.parametrize("model_config", [WITH_TASK_EMBEDDING, SMALL_MODERN])
def test_export_with_named_head_matches_reference(model_config, train_model, tmp_path):
    model, exported = ModelDirectory(train_model(model_config)), tmp_path / "exported"
    ernie_mt.export(model.path, exported, to="transformers", head="sentence_order")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(exported)
    ids = np.array(transformers.AutoTokenizer.from_pretrained(exported)(TEXTS[0])["input_ids"])
    reference = Reference(model.info.network, model.read_tensors())
    feeds = {
        "src_ids": ids,
        "pos_ids": np.arange(len(ids)),
        "sent_ids": 0 * ids,
        "task_ids": 0 * ids,
    }
    expected = reference.apply_linear(
        reference.pool_states(reference.compute_states(feeds)), "heads.sentence_order"
    )
    actual = compute_torch_logits(classifier, ids.tolist())
    np.testing.assert_allclose(actual, expected[0].numpy(), atol=1e-4)
    assert classifier.config.id2label == {0: "in order", 1: "swapped"}


def save_random_model(directory, class_name="BertForPreTraining", sizes=BERT_SIZES):
    """Save and return a Transformers model. Its tokenizer is only a vocab.txt."""
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**sizes))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(directory)
    letters = "abdeiklmnoprstuvz0123456789"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *letters]
    (directory / "vocab.txt").write_text("\n".join(tokens + [f"##{char}" for char in letters]))
    return model


@pytest.mark.parametrize("weight_format", ["safetensors", "pickle", "old pickle", "bfloat16"])
def test_import_of_each_weight_format_preserves_logits(weight_format, tmp_path):
    source, ids = tmp_path / "source", [2, 9, 4, 40, 3]
    model = save_random_model(source)
    if weight_format == "bfloat16":
        model.to(torch.bfloat16).save_pretrained(source)
        model.float()
    elif weight_format != "safetensors":
        (source / "model.safetensors").unlink()
        state = {
            name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor
            for name, tensor in model.state_dict().items()
        }
        is_zip = weight_format == "pickle"
        torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    result = ernie_mt.import_model(source, tmp_path / "imported")
    assert result["fresh"] == result["unused"] == []
    with torch.no_grad():
        expected = model.eval()(torch.tensor([ids])).prediction_logits[0]
    np.testing.assert_allclose(compute_logits(tmp_path / "imported", ids), expected, atol=1e-4)


@pytest.fixture(scope="module")
def continued_bert(text_file, tmp_path_factory):
    """A directory with a BERT in `source`, its import in `imported`, and a `run` from `source`."""
    directory = tmp_path_factory.mktemp("continued")
    save_random_model(directory / "source", "BertForMaskedLM")
    ernie_mt.import_model(directory / "source", directory / "imported")
    flags = {"task_group_json": "bert", "num_train_steps": 2, "max_seq_len": 512, "threads": 1}
    flags |= {"corpus": text_file, "init_checkpoint": directory / "source"}
    ernie_mt.train(**flags, out=directory / "run")
    return directory


def test_import_of_bert_matches_transformers(continued_bert):
    imported, source = continued_bert / "imported", continued_bert / "source"
    assert_matches_transformers(imported, source, "BertForMaskedLM")


def test_train_from_transformers_directory_starts_at_its_loss(continued_bert, text_file):
    expected = ernie_mt.train(
        do_test=True, corpus=text_file, init_checkpoint=continued_bert / "imported", threads=1
    )
    actual = read_metrics(continued_bert / "run", "valid")[0]
    assert actual["lm_loss"] == pytest.approx(expected["lm_loss"])


def test_export_after_continued_training_keeps_the_class(continued_bert, tmp_path):
    ernie_mt.export(continued_bert / "run", tmp_path / "exported", to="transformers")
    assert_matches_transformers(continued_bert / "run", tmp_path / "exported", "BertForMaskedLM")


def test_import_without_lm_head_lists_initialized_tensors(tmp_path):
    save_random_model(tmp_path / "source", "BertModel")
    result = ernie_mt.import_model(tmp_path / "source", tmp_path / "imported")
    assert "lm_head.dense.weight" in result["fresh"]


@pytest.mark.parametrize(
    ("change", "error_type", "expected_name"),
    [
        ({"model_type": "deberta"}, ModelError, "model_type deberta"),
        ({"position_embedding_type": "relative_key"}, ModelError, "position_embedding_type"),
        ({"hidden_act": "mish"}, ConfigError, "hidden_act"),
        ({"num_hidden_layers": 3}, ModelError, "encoder.layer.2.attention.self.query.weight"),
        ({"intermediate_size": 64}, ModelError, "intermediate.dense.weight"),
    ],
)
def test_import_with_unsupported_config_names_the_cause(
    change, error_type, expected_name, tmp_path
):
    save_random_model(tmp_path / "source", "BertModel")
    config_path = tmp_path / "source/config.json"
    write_json(config_path, json.loads(config_path.read_text()) | change)
    with pytest.raises(error_type, match=expected_name):
        ernie_mt.import_model(tmp_path / "source", tmp_path / "imported")
    assert not (tmp_path / "imported").exists()


def test_import_of_pickle_with_callable_runs_no_code(tmp_path):
    class Copier:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "copied"))

    save_random_model(tmp_path / "source")
    (tmp_path / "source/model.safetensors").unlink()
    torch.save({"weight": Copier()}, tmp_path / "source/pytorch_model.bin")
    with pytest.raises(CorruptFileError, match=r"shutil\.copy"):
        ernie_mt.import_model(tmp_path / "source", tmp_path / "imported")
    assert not (tmp_path / "copied").exists()
