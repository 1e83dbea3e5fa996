"""`TrainedModel.fill`, on a model that was trained."""

import numpy as np
import paddle
import pytest
from reference import Reference

import ernie_mt
from ernie_mt import InputError
from ernie_mt.checkpoint.model_directory import ModelDirectory

SPECIAL_TOKEN_COUNT = 5


def test_fill_with_two_masks_matches_reference_probabilities(trained_run):
    directory = ModelDirectory(trained_run)
    tokenizer, text = directory.tokenizer, "At [MASK] 3 ka [MASK]."
    ids = np.array([tokenizer.cls_id, *tokenizer.encode(text), tokenizer.sep_id])
    zeros = np.zeros_like(ids)
    feeds = {"src_ids": ids, "pos_ids": np.arange(len(ids)), "sent_ids": zeros, "task_ids": zeros}
    reference = Reference(directory.info.network, directory.read_tensors())
    logits = reference.compute_lm_logits(reference.compute_states(feeds))[0].numpy()[
        ids == tokenizer.mask_id
    ]
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)

    predictions = ernie_mt.load(trained_run).fill(text)
    for candidates, probabilities in zip(predictions, expected, strict=True):
        top_5 = pytest.approx(np.sort(probabilities[SPECIAL_TOKEN_COUNT:])[::-1][:5], rel=1e-4)
        assert [candidate["score"] for candidate in candidates] == top_5
        assert [probabilities[candidate["id"]] for candidate in candidates] == top_5


def test_fill_with_overlong_text_raises(trained_run):
    with pytest.raises(InputError, match="max_position_embeddings"):
        ernie_mt.load(trained_run).fill("ka " * 600 + "[MASK]")


def test_fill_in_dynamic_mode_keeps_the_mode(trained_run):
    ernie_mt.load(trained_run).fill("[MASK]")
    assert paddle.in_dynamic_mode()


def test_fill_in_static_mode_keeps_the_mode(trained_run):
    paddle.enable_static()
    try:
        ernie_mt.load(trained_run).fill("[MASK]")
        assert not paddle.in_dynamic_mode()
    finally:
        paddle.disable_static()
