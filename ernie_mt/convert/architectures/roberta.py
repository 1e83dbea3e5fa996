"""RoBERTa, XLM-RoBERTa and MPNet, whose position ids start after the padding token's id."""

from typing import ClassVar

import numpy as np

from ernie_mt.checkpoint.parameters import LM_BIAS, RELATIVE_POSITION_BIAS
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.architectures.base import ConfigValues, register_adapter
from ernie_mt.convert.architectures.bert import BertFamilyAdapter, map_bert_blocks
from ernie_mt.convert.weight_map import Tensors, WeightMap, add_prefix
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import ModelError

_POSITIONS = "embeddings.position_embeddings.weight"
_SEGMENTS = "embeddings.token_type_embeddings.weight"
_DEFAULT_PAD_ID = 1
_MPNET_BUCKET_COUNT = 32  # Transformers computes with these, regardless of the config.


@register_adapter
class RobertaAdapter(BertFamilyAdapter):
    """Its one segment embedding is imported into the position embeddings, and exported as zeros."""

    model_type, class_prefix, encoder_prefix = "roberta", "Roberta", "roberta."
    pooled_layers = ("classifier.out_proj", "classifier.dense")
    input_names = ("input_ids", "attention_mask")
    decoder, separator_count = "lm_head.decoder", 2
    # The masked-LM head has GELU, regardless of the config.
    fixed_settings: ClassVar[ConfigValues] = BertFamilyAdapter.fixed_settings | {
        "type_vocab_size": 0,
        "hidden_act": "gelu",
    }

    def import_config(self, values: ConfigValues, location: str) -> ConfigValues:
        fields = super().import_config(values, location) | {"type_vocab_size": 0}
        offset = self._get_pad_id(values) + 1
        fields["max_position_embeddings"] = fields.get("max_position_embeddings", 512) - offset
        return fields

    def build_weight_map(self, encoder_prefix: str) -> WeightMap:
        layers = self.map_encoder_layers(encoder_prefix) | {
            "lm_head.dense": "lm_head.dense",
            "lm_head.norm": "lm_head.layer_norm",
            "lm_head.decoder": self.decoder,
        }
        return WeightMap(layers, {LM_BIAS: "lm_head.bias"}, is_transposed=True)

    def prepare_import(
        self, config: ModelConfig, tensors: Tensors, encoder_prefix: str
    ) -> tuple[ModelConfig, WeightMap]:
        if (name := encoder_prefix + _POSITIONS) in tensors:
            positions = tensors[name][-config.max_position_embeddings :].astype(np.float32)
            tensors[name] = positions + tensors.pop(encoder_prefix + _SEGMENTS, [0])[0]
        return super().prepare_import(config, tensors, encoder_prefix)

    def finish_export(self, values: ConfigValues, tensors: Tensors, tokenizer: Tokenizer) -> None:
        super().finish_export(values, tensors, tokenizer)
        name, offset = self.encoder_prefix + _POSITIONS, self._get_pad_id(values) + 1
        tensors[name] = np.pad(tensors[name], [(offset, 0), (0, 0)])
        tensors[self.encoder_prefix + _SEGMENTS] = np.zeros_like(tensors[name][:1])
        values |= {"max_position_embeddings": len(tensors[name]), "type_vocab_size": 1}
        values |= {"bos_token_id": tokenizer.cls_id, "eos_token_id": tokenizer.sep_id}

    def _get_pad_id(self, values: ConfigValues) -> int:
        pad_id = values.get("pad_token_id")
        return pad_id if isinstance(pad_id, int) else _DEFAULT_PAD_ID


@register_adapter
class XlmRobertaAdapter(RobertaAdapter):
    """RoBERTa under another name."""

    model_type, class_prefix = "xlm-roberta", "XLMRoberta"


@register_adapter
class MpnetAdapter(RobertaAdapter):
    """RoBERTa with a relative position bias, and without a segment embedding."""

    model_type, class_prefix, encoder_prefix = "mpnet", "MPNet", "mpnet."
    fixed_settings: ClassVar[ConfigValues] = RobertaAdapter.fixed_settings | {
        "relative_position_buckets": _MPNET_BUCKET_COUNT
    }

    def build_weight_map(self, encoder_prefix: str) -> WeightMap:
        layers = map_bert_blocks(
            "encoder.layer.{}.",
            *(f"attention.attn.{projection}" for projection in "qkvo"),
            *("attention.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
        )
        layers[RELATIVE_POSITION_BIAS.removesuffix(".weight")] = "encoder.relative_attention_bias"
        return (
            super()
            .build_weight_map(encoder_prefix)
            .replace_layers(add_prefix(encoder_prefix, layers))
        )

    def finish_export(self, values: ConfigValues, tensors: Tensors, tokenizer: Tokenizer) -> None:
        if tokenizer.pad_id != _DEFAULT_PAD_ID:
            raise ModelError(f"mpnet cannot express a padding token with id {tokenizer.pad_id}")
        super().finish_export(values, tensors, tokenizer)
        del tensors[self.encoder_prefix + _SEGMENTS], values["type_vocab_size"]

    def _get_pad_id(self, values: ConfigValues) -> int:
        return _DEFAULT_PAD_ID  # Transformers ignores the config's.
