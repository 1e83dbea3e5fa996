"""Transformers' DistilBERT."""

from typing import ClassVar

from ernie_mt.checkpoint.parameters import LM_BIAS
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.architectures.base import (
    ArchitectureAdapter,
    ConfigValues,
    get_external_activation,
    register_adapter,
)
from ernie_mt.convert.architectures.bert import BertFamilyAdapter, map_bert_blocks
from ernie_mt.convert.weight_map import WeightMap, add_prefix


@register_adapter
class DistilBertAdapter(ArchitectureAdapter):
    """BERT without a segment embedding, and with ReLU in its classifier."""

    model_type, class_prefix, encoder_prefix = "distilbert", "DistilBert", "distilbert."
    pooled_layers = ("classifier", "pre_classifier")
    fixed_settings: ClassVar[ConfigValues] = BertFamilyAdapter.fixed_settings | {
        "type_vocab_size": 0,
        "layer_norm_eps": 1e-12,
        "pooler": "relu",
    }
    config_keys: ClassVar[dict[str, str]] = ArchitectureAdapter.config_keys | {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }

    def export_config(self, config: ModelConfig) -> ConfigValues:
        return super().export_config(config) | {"activation": get_external_activation(config)}

    def build_weight_map(self, encoder_prefix: str) -> WeightMap:
        encoder = {
            "embeddings.word": "embeddings.word_embeddings",
            "embeddings.position": "embeddings.position_embeddings",
            "embeddings.norm": "embeddings.LayerNorm",
        } | map_bert_blocks(
            "transformer.layer.{}.",
            *(f"attention.{projection}_lin" for projection in ("q", "k", "v", "out")),
            *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
        )
        layers = add_prefix(encoder_prefix, encoder) | {
            "lm_head.dense": "vocab_transform",
            "lm_head.norm": "vocab_layer_norm",
            "lm_head.decoder": "vocab_projector",
        }
        return WeightMap(layers, {LM_BIAS: "vocab_projector.bias"}, is_transposed=True)
