"""Transformers' ModernBERT."""

from typing import ClassVar

from ernie_mt.checkpoint.parameters import LM_BIAS
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.architectures.base import (
    ArchitectureAdapter,
    ConfigValues,
    get_external_activation,
    register_adapter,
)
from ernie_mt.convert.weight_map import Tensors, WeightMap, add_prefix, map_block_layers
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import ModelError

_BIAS_KEYS = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")
_ACTIVATION_KEYS = ("hidden_activation", "classifier_activation")
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


@register_adapter
class ModernBertAdapter(ArchitectureAdapter):
    """Pre-norm blocks with rotary positions, gated feed-forward layers and one window size."""

    model_type, class_prefix, encoder_prefix = "modernbert", "ModernBert", "model."
    span_layer, max_window_sizes = "classifier", 1
    fixed_settings: ClassVar[ConfigValues] = ArchitectureAdapter.fixed_settings | {
        "block": "pre_norm",
        "positions": "rotary",
        "feed_forward": "gated",
        "type_vocab_size": 0,
        "task_type_vocab_size": 0,
        "pooler": "norm",
    }

    def import_config(self, values: ConfigValues, location: str) -> ConfigValues:
        for keys, default in ((_BIAS_KEYS, False), (_ACTIVATION_KEYS, "gelu")):
            if len({values.get(key, default) for key in keys}) > 1:
                raise ModelError(f"{location}: {', '.join(keys)} differ, which is not supported")
        thetas = {
            _GLOBAL: values.get("global_rope_theta", 160_000.0),
            _LOCAL: values.get("local_rope_theta", 10_000.0),
        }
        for layer_type, rope in (values.get("rope_parameters") or {}).items():
            if layer_type not in thetas or not isinstance(rope, dict):
                raise ModelError(f"{location}: rope_parameters {layer_type} is not supported")
            if rope.get("rope_type", "default") != "default":
                raise ModelError(f"{location}: rope_type {rope['rope_type']} is not supported")
            thetas[layer_type] = rope.get("rope_theta", thetas[layer_type])
        period = values.get("global_attn_every_n_layers", 3)
        layer_types = values.get("layer_types") or [
            _LOCAL if index % period else _GLOBAL
            for index in range(values.get("num_hidden_layers", 0))
        ]
        window = values.get("local_attention", 128) // 2
        return super().import_config(values, location) | {
            "attention_windows": [window if kind == _LOCAL else None for kind in layer_types],
            "rope_theta": thetas[_GLOBAL],
            "local_rope_theta": thetas[_LOCAL] or thetas[_GLOBAL],
            "bias": values.get("norm_bias", False),
            "hidden_act": values.get("hidden_activation", "gelu"),
            "layer_norm_eps": values.get("norm_eps", 1e-5),
            "hidden_dropout_prob": values.get("mlp_dropout", 0.0),
            "attention_probs_dropout_prob": values.get("attention_dropout", 0.0),
        }

    def export_config(self, config: ModelConfig) -> ConfigValues:
        return super().export_config(config) | {
            **dict.fromkeys(_BIAS_KEYS, config.bias),
            **dict.fromkeys(_ACTIVATION_KEYS, get_external_activation(config)),
            **dict.fromkeys(["embedding_dropout", "mlp_dropout"], config.hidden_dropout_prob),
            "attention_dropout": config.attention_probs_dropout_prob,
            "norm_eps": config.layer_norm_eps,
            "classifier_pooling": "cls",
            "local_attention": 2 * max(filter(None, config.windows), default=64),
            "layer_types": [_LOCAL if window else _GLOBAL for window in config.windows],
            "rope_parameters": {
                _GLOBAL: {"rope_type": "default", "rope_theta": config.rope_theta},
                _LOCAL: {"rope_type": "default", "rope_theta": config.local_rope_theta},
            },
        }

    def build_weight_map(self, encoder_prefix: str) -> WeightMap:
        block = {
            "attention.query+attention.key+attention.value": "attn.Wqkv",
            "attention.output": "attn.Wo",
            "attention_norm": "attn_norm",
            "feed_forward.up+feed_forward.gate": "mlp.Wi",
            "feed_forward.down": "mlp.Wo",
            "feed_forward_norm": "mlp_norm",
        }
        encoder = {
            "embeddings.word": "embeddings.tok_embeddings",
            "embeddings.norm": "embeddings.norm",
            **map_block_layers("layers.{}.", block),
            "final_norm": "final_norm",
        }
        layers = add_prefix(encoder_prefix, encoder) | {
            "lm_head.dense": "head.dense",
            "lm_head.norm": "head.norm",
            "lm_head.decoder": "decoder",
        }
        return WeightMap(layers, {LM_BIAS: "decoder.bias"}, is_transposed=True)

    def finish_export(self, values: ConfigValues, tensors: Tensors, tokenizer: Tokenizer) -> None:
        values |= dict.fromkeys(["bos_token_id", "cls_token_id"], tokenizer.cls_id)
        values |= dict.fromkeys(["eos_token_id", "sep_token_id"], tokenizer.sep_id)

    def matches_config(self, config: ModelConfig) -> bool:
        return config.block == "pre_norm"

    def map_classifier_layers(self, head_layer: str, is_pooled: bool) -> dict[str, str]:
        if not is_pooled:
            raise ModelError(f"modernbert cannot express {head_layer}, a single linear layer")
        return {head_layer: "classifier", "pooler.dense": "head.dense", "pooler.norm": "head.norm"}
