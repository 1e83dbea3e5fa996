"""Import and export preserve embeddings, in agreement with Sentence Transformers."""

import json

import numpy as np
import pytest
from helpers import SMALL, SMALL_MODERN, make_documents, write_json, write_vocab
from safetensors.numpy import load_file

import ernie_mt
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.config.model_config import load_model_config
from ernie_mt.utils.errors import ConfigError, InputError, ModelError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = [*make_documents(2, seed=5, sentences=(1, 1)), *make_documents(1, sentences=(30, 30))]
WITH_TASK_EMBEDDING = SMALL | {"use_task_id": True}
CONTRASTIVE = {"task_name": "sentence_distance", "contrastive": True}
MODELS = {
    "retrieval": (WITH_TASK_EMBEDDING, {"task_name": "retrieval"}, None),
    "contrastive": (WITH_TASK_EMBEDDING, CONTRASTIVE, None),
    "modern contrastive": (SMALL_MODERN, CONTRASTIVE, None),
    "classifier": (WITH_TASK_EMBEDDING, {"task_name": "sentence_order"}, "sentence_order"),
}


@pytest.fixture(scope="module", params=MODELS)
def export(request, fast_settings, tmp_path_factory):
    """A directory with a model in `run`, its export in `exported`, and that in `imported`."""
    directory = tmp_path_factory.mktemp("export")
    model_config, task, head = MODELS[request.param]
    if task["task_name"] == "retrieval":
        rows = "".join(f"ka {number}\tlo {number}\n" for number in range(200))
        (directory / "pairs.tsv").write_text("query\tpassage\n" + rows)
        task = task | {"table": str(directory / "pairs.tsv")}
    settings = {
        "ernie_config_path": write_json(directory / "model_config.json", model_config),
        "task_group_json": [{"task_name": "mlm"}, task],
    }
    ernie_mt.train(**fast_settings | settings, out=directory / "run")
    ernie_mt.export(directory / "run", directory / "exported", to="transformers", head=head)
    ernie_mt.import_model(directory / "exported", directory / "imported")
    return directory


def run_modules(directory, text):
    """Compute a text's vector as Sentence Transformers' modules specify, in PyTorch."""
    vector = None
    for module in json.loads((directory / "modules.json").read_text()):
        kind, path = module["type"].rpartition(".")[2], directory / module["path"]
        if kind == "Normalize":
            return torch.nn.functional.normalize(vector, dim=0)
        config = json.loads((path / "config.json").read_text())
        if kind == "Transformer":
            tokenizer = transformers.AutoTokenizer.from_pretrained(path)
            inputs = tokenizer(text, truncation=True, return_tensors="pt")
            vector = transformers.AutoModel.from_pretrained(path)(**inputs).last_hidden_state[0]
        elif kind == "Pooling":
            vector = vector[0] if config["pooling_mode_cls_token"] else vector.mean(0)
        else:
            tensors = load_file(path / "model.safetensors")
            weights = {name.split(".")[1]: torch.tensor(tensors[name]) for name in tensors}
            if kind == "Dense":
                activation = getattr(torch.nn, config["activation_function"].rpartition(".")[2])
                vector = activation()(torch.nn.functional.linear(vector, **weights))
            else:
                vector = torch.nn.functional.layer_norm(vector, vector.shape, **weights)
    return vector


def test_export_with_pooling_modules_matches_embed(export):
    with torch.no_grad():
        expected = [run_modules(export / "exported", text).numpy() for text in TEXTS]
    np.testing.assert_allclose(ernie_mt.load(export / "run").embed(TEXTS), expected, atol=1e-5)


def test_import_of_export_preserves_embeddings(export):
    expected, actual = (ernie_mt.load(export / name).embed(TEXTS) for name in ("run", "imported"))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("export", ["retrieval", "contrastive"], indirect=True)
def test_import_of_export_preserves_logits(export):
    expected, actual = (ernie_mt.load(export / name).logits([2, 9]) for name in ("run", "imported"))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.fixture
def bare_bert(tmp_path):
    """A Transformers encoder without a masked-LM head."""
    directory = tmp_path / "bert"
    config = transformers.BertConfig(**SMALL, intermediate_size=8, max_position_embeddings=600)
    transformers.BertModel(config).save_pretrained(directory)
    characters = "abcdefghijklmnopqrstuvwxyz0123456789."
    write_vocab(directory / "vocab.txt", [*characters, *(f"##{letter}" for letter in characters)])
    return directory


def write_modules(directory, pooling):
    (directory / "1_Pooling").mkdir()
    write_json(directory / "1_Pooling/config.json", pooling)
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.{kind}", "path": paths[kind]} for kind in paths]
    write_json(directory / "modules.json", modules)


@pytest.mark.parametrize(
    ("model_max_length", "max_seq_length", "expected"),
    [(16, None, 16), (16, 32, 32), (1e30, None, 600)],
)
def test_import_with_modules_uses_their_max_seq_length(
    model_max_length, max_seq_length, expected, bare_bert, tmp_path
):
    write_modules(bare_bert, {"pooling_mode": "mean"})
    write_json(bare_bert / "tokenizer_config.json", {"model_max_length": model_max_length})
    write_json(bare_bert / "sentence_bert_config.json", {"max_seq_length": max_seq_length})
    ernie_mt.import_model(bare_bert, tmp_path / "imported")
    assert ModelDirectory(tmp_path / "imported").info.max_seq_len == expected


def test_embed_with_default_prompt_requires_pooling(bare_bert, tmp_path):
    write_modules(bare_bert, {"pooling_mode": "mean"})
    write_json(bare_bert / "config_sentence_transformers.json", {"default_prompt_name": "query"})
    ernie_mt.import_model(bare_bert, tmp_path / "imported")
    with pytest.raises(InputError, match="--pooling"):
        ernie_mt.load(tmp_path / "imported").embed(["a"])


def test_fill_with_untrained_lm_head_warns(bare_bert, tmp_path, capsys):
    ernie_mt.import_model(bare_bert, tmp_path / "imported")
    ernie_mt.load(tmp_path / "imported").fill("a [MASK]")
    assert "never trained" in capsys.readouterr().err


def test_untrained_lm_head_warning_after_training_stops(bare_bert, text_file, tmp_path, capsys):
    ernie_mt.import_model(bare_bert, tmp_path / "imported")
    settings = {"task_group_json": "mlm", "num_train_steps": 2, "max_seq_len": 16, "threads": 1}
    settings |= {"batch_size": 64, "valid_tokens": 64, "out": tmp_path / "run"}
    ernie_mt.train(corpus=text_file, init_checkpoint=tmp_path / "imported", **settings)
    assert "never trained" in capsys.readouterr().err
    ernie_mt.load(tmp_path / "run").fill("a [MASK]")
    assert "never trained" not in capsys.readouterr().err


def remove_model_type(directory, architectures):
    config = json.loads((directory / "config.json").read_text())
    del config["model_type"]
    write_json(directory / "config.json", config | {"architectures": architectures})


@pytest.mark.parametrize("architectures", [None, ["BertForMaskedLM"]])
def test_import_without_model_type_infers_bert(architectures, bare_bert, tmp_path):
    ernie_mt.import_model(bare_bert, tmp_path / "expected")
    remove_model_type(bare_bert, architectures)
    ernie_mt.import_model(bare_bert, tmp_path / "actual")
    assert ModelDirectory(tmp_path / "actual").info == ModelDirectory(tmp_path / "expected").info


def test_import_without_model_type_rejects_unsupported_class(bare_bert, tmp_path):
    remove_model_type(bare_bert, ["DebertaForMaskedLM"])
    with pytest.raises(ModelError, match="deberta"):
        ernie_mt.import_model(bare_bert, tmp_path / "imported")


def test_model_config_with_googles_keys_ignores_them():
    keys = {"directionality": "bidi", "pooler_fc_size": 768, "pooler_type": "first_token_transform"}
    assert load_model_config(SMALL | keys) == load_model_config(SMALL)


def test_model_config_with_unidirectional_attention_raises():
    with pytest.raises(ConfigError, match="directionality 'uni'"):
        load_model_config(SMALL | {"directionality": "uni"})


def test_model_config_with_other_model_type_raises():
    with pytest.raises(ConfigError, match="model_type 'roberta'"):
        load_model_config(SMALL | {"model_type": "roberta"})
