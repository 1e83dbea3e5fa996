"""`--freeze` leaves its parts unchanged, and the other gradients as they were."""

import numpy as np
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import SMALL_MODERN
from labelled import create_class_rows, write_tsv

import ernie_mt
from ernie_mt import ConfigError, InputError
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.config.freezing import is_frozen
from ernie_mt.nn.layers import ComputeConfig


@pytest.mark.parametrize(
    ("parts", "prefixes", "compute"),
    [
        (["embeddings", "layers.0"], ("embeddings.", "layers.0."), ComputeConfig(recompute=True)),
        (["layers.1"], ("layers.1.",), ComputeConfig(native_operators=True, recompute=True)),
        (["encoder"], ("embeddings.", "layers.", "final_norm."), ComputeConfig()),
    ],
)
def test_other_gradients_do_not_change(parts, prefixes, compute, corpus):
    plain, frozen = (
        EngineHarness(SMALL_MODERN, corpus),
        EngineHarness(SMALL_MODERN, corpus, compute=compute, freeze=parts, threads=2),
    )
    batch = plain.build_batch(1)
    _, gradients = plain.compute_losses_and_gradients(batch)
    expected = {name: value for name, value in gradients.items() if not name.startswith(prefixes)}
    assert_same_gradients(frozen.compute_losses_and_gradients(batch)[1], expected)


def test_frozen_tensors_stay_identical_through_a_resumed_run(trained_run, fast_settings, tmp_path):
    flags = fast_settings | {"init_checkpoint": trained_run, "out": tmp_path, "optimizer": "muon"}
    flags |= {"lr_scheduler": "noam_decay", "freeze": ["embeddings", "layers.0-0"]}
    for step_count in (2, 4):
        ernie_mt.train(**flags | {"num_train_steps": step_count})
    before, after = (ModelDirectory(path).read_tensors() for path in (trained_run, tmp_path))
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    frozen = {name for name in before if name.startswith(("embeddings.", "layers.0."))}
    assert frozen <= unchanged
    assert not any(name.startswith("layers.1.") and "weight" in name for name in unchanged)
    with pytest.raises(InputError, match="freeze"):
        ernie_mt.train(**flags | {"num_train_steps": 6, "freeze": "embeddings"})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ("embedding", "did you mean embeddings"),
        ("layers.0-2", "layers.2 is not a part"),
        (["encoder", "pooler", "heads"], "leaves no parameter"),
    ],
)
def test_invalid_parts_are_rejected(parts, message, trained_run, tmp_path):
    table = write_tsv(tmp_path / "a.tsv", ["text", "label"], create_class_rows(60, 0))
    with pytest.raises(ConfigError, match=message):
        ernie_mt.finetune(trained_run, table, tmp_path / "run", freeze=parts, num_train_steps=1)


def test_part_matches_whole_components():
    assert is_frozen("layers.1.attention.query.weight", ["layers.1"])
    assert not is_frozen("layers.11.attention.query.weight", ["layers.1"])
