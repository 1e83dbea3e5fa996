"""Legacy ERNIE checkpoints, PaddleNLP directories and Paddle Inference programs."""

import io
import json
import shutil
from contextlib import redirect_stderr

import numpy as np
import paddle
import pytest
from engine_harness import EngineHarness
from helpers import SMALL, SMALL_MODERN, compute_logits, read_metrics, write_json, write_vocab

import ernie_mt
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.checkpoint.parameters import compute_encoder_shapes, compute_lm_head_shapes
from ernie_mt.utils.errors import ModelError

WITH_TASK_EMBEDDING = SMALL | {"use_task_id": True}


@pytest.mark.parametrize(
    "model_config",
    [WITH_TASK_EMBEDDING, SMALL_MODERN, SMALL | {"block": "rezero", "weight_sharing": False}],
)
def test_parameter_shapes_from_config_match_the_graph(model_config, corpus):
    harness = EngineHarness(model_config, corpus, [{"task_name": "mlm"}])
    actual = {name: weight.shape for name, weight in harness.read_weights().items()}
    assert actual == compute_encoder_shapes(harness.config) | compute_lm_head_shapes(harness.config)


@pytest.fixture(scope="module")
def legacy_variables():
    shapes = {"word_embedding": (300, 32), "pos_embedding": (512, 32), "sent_embedding": (2, 32)}
    projections = ("query", "key", "value", "output")
    dense = {f"encoder_layer_0_multi_head_att_{name}_fc": (32, 32) for name in projections}
    dense |= {"encoder_layer_0_ffn_fc_0": (32, 200), "encoder_layer_0_ffn_fc_1": (200, 32)}
    dense |= {"pooled_fc": (32, 32), "mask_lm_trans_fc": (32, 32), "next_sent_fc": (32, 2)}
    for name, shape in dense.items():
        shapes |= {f"{name}.w_0": shape, f"{name}.b_0": shape[1:]}
    norms = ("pre_encoder", "encoder_layer_0_post_att", "encoder_layer_0_post_ffn", "mask_lm_trans")
    for name in norms:
        shapes |= {f"{name}_layer_norm_scale": (32,), f"{name}_layer_norm_bias": (32,)}
    shapes |= {"mask_lm_out_fc.b_0": (300,), "word_embedding_moment1_0": (300, 32), "extra": (1,)}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.2, shape).astype("float32") for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def legacy_checkpoint(legacy_variables, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ernie")
    (directory / "params").mkdir()
    for name, value in legacy_variables.items():
        paddle.save(paddle.to_tensor(value), f"{directory}/params/{name}", use_binary_format=True)
    config = SMALL | {"num_hidden_layers": 1, "intermediate_size": 200, "task_type_vocab_size": 3}
    write_json(directory / "ernie_config.json", config)
    write_vocab(directory / "vocab.txt", "abc")
    return directory


def test_import_of_legacy_checkpoint_lists_unmatched_tensors(legacy_checkpoint, tmp_path):
    result = ernie_mt.import_model(legacy_checkpoint, tmp_path / "imported")
    assert (result["fresh"], result["unused"]) == (["embeddings.task.weight"], ["extra"])


def test_import_of_legacy_checkpoint_maps_variables(legacy_checkpoint, legacy_variables, tmp_path):
    ernie_mt.import_model(legacy_checkpoint, tmp_path / "imported")
    tensors = ModelDirectory(tmp_path / "imported").read_tensors()
    assert len(tensors) == len(legacy_variables) - 1
    assert not tensors["embeddings.task.weight"].any()
    for name, legacy_name in {
        "layers.0.attention.key.weight": "encoder_layer_0_multi_head_att_key_fc.w_0",
        "layers.0.feed_forward.up.weight": "encoder_layer_0_ffn_fc_0.w_0",
        "layers.0.attention_norm.weight": "encoder_layer_0_post_att_layer_norm_scale",
        "heads.next_sent.bias": "next_sent_fc.b_0",
        "lm_head.bias": "mask_lm_out_fc.b_0",
    }.items():
        np.testing.assert_equal(tensors[name], legacy_variables[legacy_name])


def test_train_from_legacy_checkpoint_validates_first(legacy_checkpoint, fast_settings, tmp_path):
    flags = {"init_checkpoint": legacy_checkpoint / "params", "tokenizer": fast_settings["corpus"]}
    flags["ernie_config_path"] = legacy_checkpoint / "ernie_config.json"
    ernie_mt.train(**fast_settings | flags, out=tmp_path / "run")
    assert [row["step"] for row in read_metrics(tmp_path / "run", "valid")] == [0, 6]


def test_paddlenlp_export_with_task_embedding_rejects_epsilon(trained_run, tmp_path):
    with pytest.raises(ModelError, match="layer_norm_eps 1e-05"):
        ernie_mt.export(trained_run, tmp_path / "exported", to="paddlenlp")


@pytest.fixture(scope="module")
def paddlenlp_export(fast_settings, text_file, tmp_path_factory):
    """A directory with a model in `run` and its export, saved again by Paddle, in `exported`."""
    directory = tmp_path_factory.mktemp("paddlenlp")
    config_path = write_json(directory / "model.json", WITH_TASK_EMBEDDING | {"epsilon": 1e-12})
    ernie_mt.train_tokenizer(text_file, directory / "tokenizer", kind="wordpiece", vocab_size=300)
    settings = fast_settings | {"ernie_config_path": config_path, "corpus": text_file}
    ernie_mt.train(**settings, tokenizer=directory / "tokenizer", out=directory / "run")
    result = ernie_mt.export(directory / "run", directory / "exported", to="paddlenlp")
    assert result["class"] == "ErnieForMaskedLM"
    path = str(directory / "exported/model_state.pdparams")
    paddle.save(paddle.load(path), path)
    return directory


def assert_equal_logits(actual, expected):
    ids = [2, 50, 4, 3]
    np.testing.assert_equal(compute_logits(actual, ids), compute_logits(expected, ids))


def test_import_of_paddlenlp_export_preserves_logits(paddlenlp_export, tmp_path):
    result = ernie_mt.import_model(paddlenlp_export / "exported", tmp_path / "imported")
    assert result["unused"] == []
    assert_equal_logits(tmp_path / "imported", paddlenlp_export / "run")


def test_import_with_old_paddlenlp_config_preserves_logits(paddlenlp_export, tmp_path):
    source = shutil.copytree(paddlenlp_export / "exported", tmp_path / "source")
    encoder = json.loads((source / "config.json").read_text()) | {"init_class": "ErnieModel"}
    del encoder["model_type"], encoder["architectures"]
    (source / "config.json").unlink()
    old_config = {"init_args": [encoder], "init_class": "ErnieForMaskedLM"}
    write_json(source / "model_config.json", old_config)
    ernie_mt.import_model(source, tmp_path / "imported")
    assert_equal_logits(tmp_path / "imported", paddlenlp_export / "run")


@pytest.mark.parametrize("model_config", [WITH_TASK_EMBEDDING, SMALL_MODERN])
def test_inference_export_on_padded_rows_matches_logits(model_config, fast_settings, tmp_path):
    flags = {"ernie_config_path": write_json(tmp_path / "model.json", model_config)}
    ernie_mt.train(**fast_settings | flags | {"learning_rate": 0.02}, out=tmp_path / "run")
    ernie_mt.export(tmp_path / "run", tmp_path / "exported", to="inference")
    prefix = tmp_path / "exported/inference"
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    predictor = paddle.inference.create_predictor(config)
    rows = [list(range(20, 31)), [7, 8, 9]]
    ids = np.array([row + [0] * (11 - len(row)) for row in rows])
    inputs = {
        "input_ids": ids,
        "attention_mask": (ids > 0).astype("int64"),
        "token_type_ids": 0 * ids,
    }
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(inputs[name])
    predictor.run()
    outputs = map(predictor.get_output_handle, predictor.get_output_names())
    states, logits = (output.copy_to_cpu() for output in outputs)
    assert states.shape == (2, 11, 32)
    for row, actual in zip(rows, logits, strict=True):
        expected = compute_logits(tmp_path / "run", row)
        np.testing.assert_allclose(actual[: len(row)], expected, atol=1e-4)


@pytest.fixture(scope="module")
def rezero_run(fast_settings, tmp_path_factory):
    """The directory and stderr of a run whose model no Transformers class can express."""
    directory = tmp_path_factory.mktemp("rezero")
    config = write_json(
        directory / "model.json", SMALL | {"block": "rezero", "positions": "rotary"}
    )
    with redirect_stderr(io.StringIO()) as stderr:
        ernie_mt.train(**fast_settings | {"ernie_config_path": config}, out=directory / "run")
    return directory / "run", stderr.getvalue()


def test_train_with_unexportable_config_names_the_settings(rezero_run):
    _, stderr = rezero_run
    assert "cannot express block rezero, positions rotary" in stderr


def test_export_with_unexportable_config_writes_nothing(rezero_run, tmp_path):
    run_directory, _ = rezero_run
    with pytest.raises(ModelError, match="block rezero, positions rotary"):
        ernie_mt.export(run_directory, tmp_path / "exported", to="transformers")
    assert not (tmp_path / "exported").exists()
