"""The attention patterns of an untrained model, as Transformers computes them."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import SMALL, write_json

import ernie_mt
from ernie_mt.utils.errors import ConfigError

PERIOD = 40  # Each input is this many distinct tokens, twice.


@pytest.fixture(scope="module", params=["modern-tiny", "modern-mini", "ernie-tiny", "ernie-mini"])
def outputs(request, corpus, tmp_path_factory):
    """The input ids, the logits without their bias, and each layer's mean attention weights."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    directory = tmp_path_factory.mktemp(request.param)
    run, exported = directory / "run", directory / "exported"
    settings = {"num_train_steps": 1, "learning_rate": 0, "valid_tokens": 1, "batch_size": 128}
    ernie_mt.train(
        corpus=corpus.directory, model=request.param, task_group_json="mlm", out=run, **settings
    )
    ernie_mt.export(run, to="transformers", out=exported)
    model = transformers.AutoModelForMaskedLM.from_pretrained(exported, attn_implementation="eager")
    vocabulary, rng = corpus.tokenizer.ordinary_ids, np.random.default_rng(0)
    ids = np.stack([np.tile(rng.choice(vocabulary, PERIOD, replace=False), 2) for _ in range(8)])
    with torch.no_grad():
        result = model(torch.tensor(ids), output_attentions=True)
        logits = result.logits - model.get_output_embeddings().bias
    attentions = [weights.mean(0).numpy() for weights in result.attentions]
    return SimpleNamespace(ids=ids, logits=logits.numpy(), attentions=attentions)


def test_mimetic_init_first_layer_heads_attend_to_their_offsets(outputs):
    for head, expected_offset in enumerate([-1, 1, -2, 2]):
        weights = outputs.attentions[0][head]
        by_offset = {offset: weights.diagonal(offset)[2:-2].mean() for offset in range(-2, 3)}
        assert max(by_offset, key=by_offset.get) == expected_offset
        assert by_offset[expected_offset] > 0.4


def test_mimetic_init_second_layer_attends_to_the_repeated_token(outputs):
    weights = outputs.attentions[1]
    assert weights.diagonal(PERIOD, 1, 2).mean() > 1.2 * weights.diagonal(PERIOD - 5, 1, 2).mean()


def test_mimetic_init_lm_head_predicts_the_input_token(outputs):
    assert (outputs.logits.argmax(-1) == outputs.ids).mean() > 0.1  # A random guess gets 1 / 300.


def test_mimetic_init_with_one_head_and_learned_positions_raises_config_error(
    fast_settings, tmp_path
):
    model_config = SMALL | {"initializer": "primed", "num_attention_heads": 1}
    path = write_json(tmp_path / "model.json", model_config)
    with pytest.raises(ConfigError, match="primed"):
        ernie_mt.train(**fast_settings | {"ernie_config_path": path}, out=tmp_path / "run")
