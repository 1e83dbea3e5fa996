"""Transformers' ELECTRA: a discriminator, or a generator with its masked-LM head."""

from typing import ClassVar

from ernie_mt.checkpoint.parameters import LM_BIAS
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.architectures.base import ConfigValues, register_adapter
from ernie_mt.convert.architectures.bert import BertFamilyAdapter
from ernie_mt.convert.weight_map import WeightMap

_DEFAULT_EMBEDDING_SIZE = 128


@register_adapter
class ElectraAdapter(BertFamilyAdapter):
    """BERT with embeddings of another size. Its heads have GELU, regardless of the config."""

    model_type, class_prefix, encoder_prefix = "electra", "Electra", "electra."
    pooled_layers = ("classifier.out_proj", "classifier.dense")
    fixed_settings: ClassVar[ConfigValues] = BertFamilyAdapter.omit_fixed_setting(
        "embedding_size"
    ) | {"pooler": "gelu", "hidden_act": "gelu"}

    def import_config(self, values: ConfigValues, location: str) -> ConfigValues:
        size = values.get("embedding_size", _DEFAULT_EMBEDDING_SIZE)
        projection = {} if size == values.get("hidden_size") else {"embedding_size": size}
        return super().import_config(values, location) | projection

    def export_config(self, config: ModelConfig) -> ConfigValues:
        return super().export_config(config) | {"embedding_size": config.embedding_width}

    def build_weight_map(self, encoder_prefix: str) -> WeightMap:
        layers = self.map_encoder_layers(encoder_prefix) | {
            "embedding_projection": f"{encoder_prefix}embeddings_project",
            "lm_head.dense": "generator_predictions.dense",
            "lm_head.norm": "generator_predictions.LayerNorm",
            "lm_head.decoder": "generator_lm_head",
        }
        del layers["pooler.dense"]
        return WeightMap(layers, {LM_BIAS: "generator_lm_head.bias"}, is_transposed=True)
