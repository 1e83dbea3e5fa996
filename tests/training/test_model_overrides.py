"""Extending a model's context, and overriding its dropout."""

import json

import numpy as np
import pytest
from helpers import NO_DROPOUT, SMALL, SMALL_MODERN, compute_logits, write_json
from training_helpers import assert_identical_checkpoints

import ernie_mt
from ernie_mt import ConfigError
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.model_overrides import apply_model_overrides

ROTARY = SMALL_MODERN | {"max_position_embeddings": 64, "rope_theta": 100.0}


@pytest.fixture(scope="module")
def extension_settings(fast_settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rotary")
    settings = fast_settings | {"task_group_json": "mlm", "num_train_steps": 2}
    config = {"ernie_config_path": write_json(directory / "model.json", ROTARY)}
    ernie_mt.train(**settings | config, out=directory / "base")
    settings |= {"ernie_config_path": None, "init_checkpoint": directory / "base"}
    return settings | {"max_seq_len": 512, "num_train_steps": 4, "lr_scheduler": "noam_decay"}


@pytest.fixture(scope="module")
def extended_run(extension_settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("extended")
    ernie_mt.train(**extension_settings, out=run)
    return run


def test_extended_model_exports_with_its_length_and_theta(extended_run, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ernie_mt.export(extended_run, out=tmp_path, to="transformers")
    model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path).eval()
    assert model.config.max_position_embeddings == 512
    thetas = {name: rope["rope_theta"] for name, rope in model.config.rope_parameters.items()}
    assert thetas == {"full_attention": 4000, "sliding_attention": 10_000}
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["model_max_length"] == 512
    ids = np.random.default_rng(0).integers(5, 300, 512).tolist()
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    np.testing.assert_allclose(compute_logits(extended_run, ids), expected, atol=1e-4)


def test_extended_run_resumes_bit_identically(extension_settings, extended_run, tmp_path):
    ernie_mt.train(**extension_settings | {"num_train_steps": 2}, out=tmp_path)
    ernie_mt.train(**extension_settings, out=tmp_path)
    assert_identical_checkpoints(tmp_path / "step_4", extended_run / "step_4")


def test_extended_run_with_a_config_file_resumes(extension_settings, tmp_path):
    config = write_json(tmp_path / "model.json", ROTARY)
    settings = extension_settings | {"ernie_config_path": config, "out": tmp_path / "run"}
    for steps in (1, 2):
        ernie_mt.train(**settings | {"num_train_steps": steps}, rope_theta=777, dropout=0.2)
    assert ModelDirectory(tmp_path / "run/step_2").info.network.rope_theta == 777


@pytest.mark.parametrize(
    ("theta", "max_seq_len", "expected"),
    [(10_000, 8192, 160_000), (1e7, 8192, 1e7), (100, 1024, 100)],
)
def test_default_theta_is_raised_only_for_a_longer_context(theta, max_seq_len, expected, tmp_path):
    config = ModelConfig(**ROTARY | {"rope_theta": theta, "max_position_embeddings": 1024})
    settings = TrainSettings(init_checkpoint=tmp_path, max_seq_len=max_seq_len)
    extended = apply_model_overrides(config, settings)
    assert (extended.rope_theta, extended.max_position_embeddings) == (expected, max_seq_len)


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ({"max_seq_len": 8192}, r"max_position_embeddings \(512\); its positions are learned"),
        ({"rope_theta": 1e5}, "--rope_theta needs rotary positions"),
    ],
)
def test_learned_positions_raise_before_text_is_prepared(
    flags, pattern, trained_run, text_file, tmp_path
):
    with pytest.raises(ConfigError, match=pattern):
        ernie_mt.train(init_checkpoint=trained_run, corpus=text_file, out=tmp_path, **flags)
    assert not list(tmp_path.glob("prepared/*"))


def test_dropout_flag_equals_the_model_config_with_that_dropout(fast_settings, tmp_path):
    config = write_json(tmp_path / "model.json", SMALL | NO_DROPOUT | {"use_task_id": True})
    ernie_mt.train(**fast_settings, dropout=0, out=tmp_path / "flag")
    ernie_mt.train(**fast_settings | {"ernie_config_path": config}, out=tmp_path / "config")
    assert_identical_checkpoints(tmp_path / "flag/step_6", tmp_path / "config/step_6")


def test_finetune_takes_dropout(extension_settings, tmp_path):
    rows = [(f"ka lo {index}", "ab"[index % 2]) for index in range(100)]
    options = {"num_train_steps": 1, "threads": 1, "dropout": 0.25}
    ernie_mt.finetune(extension_settings["init_checkpoint"], rows, tmp_path, **options)
    config = ModelDirectory(tmp_path).info.network
    assert config.hidden_dropout_prob == config.attention_probs_dropout_prob == 0.25
