"""`ernie-*` is Transformers' ERNIE, and `modern-*` its ModernBERT: losses and gradients."""

import numpy as np
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from reference import get_padded_indices

from ernie_mt.config.presets import get_preset_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZE_KEYS = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")


def build_ernie(config, weights):
    """Return the Transformers model, and `weights` by its parameter names."""
    keys = (*SIZE_KEYS, "intermediate_size", "type_vocab_size", "task_type_vocab_size")
    settings = transformers.ErnieConfig(**config.model_dump(include=set(keys)), use_task_id=True)
    names = {
        "ernie.embeddings.word_embeddings": "embeddings.word",
        "ernie.embeddings.position_embeddings": "embeddings.position",
        "ernie.embeddings.token_type_embeddings": "embeddings.segment",
        "ernie.embeddings.task_type_embeddings": "embeddings.task",
        "ernie.embeddings.LayerNorm": "embeddings.norm",
        "cls.predictions.transform.dense": "lm_head.dense",
        "cls.predictions.transform.LayerNorm": "lm_head.norm",
    }
    for layer in range(config.num_hidden_layers):
        for external_name, name in {
            **{f"attention.self.{part}": f"attention.{part}" for part in ("query", "key", "value")},
            "attention.output.dense": "attention.output",
            "attention.output.LayerNorm": "attention_norm",
            "intermediate.dense": "feed_forward.up",
            "output.dense": "feed_forward.down",
            "output.LayerNorm": "feed_forward_norm",
        }.items():
            names[f"ernie.encoder.layer.{layer}.{external_name}"] = f"layers.{layer}.{name}"
    tensors = {
        f"{external_name}.{kind}": weights[f"{name}.{kind}"]
        for external_name, name in names.items()
        for kind in ("weight", "bias")
        if f"{name}.{kind}" in weights
    }
    tensors["cls.predictions.bias"] = weights["lm_head.bias"]
    return transformers.ErnieForMaskedLM(settings), tensors


def build_modernbert(config, weights):
    """Return the Transformers model, and `weights` by its parameter names."""
    settings = transformers.ModernBertConfig(
        **config.model_dump(include={*SIZE_KEYS, "intermediate_size"}),
        layer_types=[
            "sliding_attention" if window else "full_attention" for window in config.windows
        ],
        local_attention=2 * config.windows[0],
        global_rope_theta=config.rope_theta,
        local_rope_theta=config.local_rope_theta,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], None),
        **dict.fromkeys(["cls_token_id", "sep_token_id"], None),
    )
    tensors = {
        "model.embeddings.tok_embeddings.weight": weights["embeddings.word.weight"],
        "model.embeddings.norm.weight": weights["embeddings.norm.weight"],
        "model.final_norm.weight": weights["final_norm.weight"],
        "head.dense.weight": weights["lm_head.dense.weight"],
        "head.norm.weight": weights["lm_head.norm.weight"],
        "decoder.bias": weights["lm_head.bias"],
    }
    for layer in range(config.num_hidden_layers):
        for external_name, parts in {
            "attn.Wqkv": ["attention.query", "attention.key", "attention.value"],
            "attn.Wo": ["attention.output"],
            "mlp.Wi": ["feed_forward.up", "feed_forward.gate"],
            "mlp.Wo": ["feed_forward.down"],
            "mlp_norm": ["feed_forward_norm"],
            **({"attn_norm": ["attention_norm"]} if layer else {}),
        }.items():
            concatenated = torch.cat([weights[f"layers.{layer}.{part}.weight"] for part in parts])
            tensors[f"model.layers.{layer}.{external_name}.weight"] = concatenated
    return transformers.ModernBertForMaskedLM(settings), tensors


@pytest.mark.parametrize(
    ("preset", "build_model"), [("ernie-tiny", build_ernie), ("modern-tiny", build_modernbert)]
)
def test_preset_loss_and_gradients_match_transformers(preset, build_model, corpus):
    tasks = [{"task_name": "mlm"}, {"task_name": "sentence_reordering", "loss_weight": 0.0}]
    harness = EngineHarness(get_preset_config(preset) | {"vocab_size": 300}, corpus, tasks)
    weights = harness.read_weights()
    harness.set_weights(
        {name: value / 3 if value.ndim == 2 else value for name, value in weights.items()}
    )
    batch = harness.build_batch(1)
    metrics, gradients = harness.compute_losses_and_gradients(batch)

    leaves = {
        name: torch.tensor(value, dtype=torch.float64, requires_grad=True)
        for name, value in harness.read_weights().items()
    }
    transposed = {
        name: leaf.T if leaf.ndim == 2 and "embeddings" not in name else leaf
        for name, leaf in leaves.items()
    }
    model, tensors = build_model(harness.config, transposed)
    assert len(tensors) == len(list(model.parameters()))

    feeds = batch.feeds
    rows, is_token = get_padded_indices(feeds)
    labels = np.full(batch.tokens, -100)
    labels[feeds["mask_pos"]] = feeds["mask_label"]
    inputs = {"input_ids": feeds["src_ids"][rows], "attention_mask": is_token * 1}
    inputs["labels"] = np.where(is_token, labels[rows], -100)
    if build_model is build_ernie:
        inputs["token_type_ids"] = feeds["sent_ids"][rows]
        inputs["task_type_ids"] = feeds["task_ids"][rows]
    inputs = {name: torch.tensor(value) for name, value in inputs.items()}
    loss = torch.func.functional_call(model.double().eval(), tensors, kwargs=inputs).loss
    loss.backward()

    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = {
        name: np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
        for name, leaf in leaves.items()
    }
    assert_same_gradients(gradients, expected)
