"""BERT and ERNIE, in Transformers and in PaddleNLP."""

from copy import copy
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

DECODER = "cls.predictions.decoder"
_PADDLENLP_ERNIE_EPSILON = 1e-12  # Its `layer_norm_eps`, regardless of the config.
_DEFAULT_TASK_COUNT = 3
_COPIED_KEYS = (
    *("type_vocab_size", "layer_norm_eps"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob"),
)
_BLOCK_LAYERS = (
    *("attention.query", "attention.key", "attention.value", "attention.output", "attention_norm"),
    *("feed_forward.up", "feed_forward.down", "feed_forward_norm"),
)


class BertFamilyAdapter(ArchitectureAdapter):
    """An architecture with the config keys and tensor names of Transformers' BERT.

    Attributes:
        decoder: The masked-LM head's last layer, whose bias has a second name.
    """

    input_names: tuple[str, ...] = ("input_ids", "token_type_ids", "attention_mask")
    decoder = DECODER
    fixed_settings: ClassVar[ConfigValues] = ArchitectureAdapter.fixed_settings | {
        "block": "post_norm",
        "positions": "learned",
        "feed_forward": "plain",
        "bias": True,
        "pooler": "tanh",
        "task_type_vocab_size": 0,
    }

    def import_config(self, values: ConfigValues, location: str) -> ConfigValues:
        fields = super().import_config(values, location) | {"layer_norm_eps": 1e-12}
        return fields | {key: values[key] for key in (*_COPIED_KEYS, "hidden_act") if key in values}

    def export_config(self, config: ModelConfig) -> ConfigValues:
        values = super().export_config(config) | config.model_dump(include=set(_COPIED_KEYS))
        return values | {"hidden_act": get_external_activation(config)}

    def map_encoder_layers(self, encoder_prefix: str) -> dict[str, str]:
        """Return the `WeightMap.layers` entries of the embeddings, the blocks and the pooler."""
        blocks = map_bert_blocks(
            "encoder.layer.{}.",
            *("attention.self.query", "attention.self.key", "attention.self.value"),
            *("attention.output.dense", "attention.output.LayerNorm"),
            *("intermediate.dense", "output.dense", "output.LayerNorm"),
        )
        return add_prefix(encoder_prefix, _map_outer_layers("LayerNorm") | blocks)

    def build_weight_map(self, encoder_prefix: str) -> WeightMap:
        layers = self.map_encoder_layers(encoder_prefix) | {
            "lm_head.dense": "cls.predictions.transform.dense",
            "lm_head.norm": "cls.predictions.transform.LayerNorm",
            "lm_head.decoder": DECODER,
            "heads.next_sentence": "cls.seq_relationship",
        }
        return WeightMap(layers, {LM_BIAS: "cls.predictions.bias"}, is_transposed=True)

    def prepare_import(
        self, config: ModelConfig, tensors: Tensors, encoder_prefix: str
    ) -> tuple[ModelConfig, WeightMap]:
        return config, self._resolve_decoder_bias(tensors, self.build_weight_map(encoder_prefix))

    def finish_export(self, values: ConfigValues, tensors: Tensors, tokenizer: Tokenizer) -> None:
        if f"{self.decoder}.weight" in tensors:
            bias_name = self.build_weight_map("").tensors[LM_BIAS]
            tensors[f"{self.decoder}.bias"] = tensors[bias_name].copy()

    def list_unsupported_settings(self, config: ModelConfig) -> list[str]:
        settings = super().list_unsupported_settings(config)
        lacks_segments = "token_type_ids" in self.input_names and not config.type_vocab_size
        return settings + ["type_vocab_size 0"] * lacks_segments

    def _resolve_decoder_bias(self, tensors: Tensors, weight_map: WeightMap) -> WeightMap:
        """Transformers and PaddleNLP compute with the decoder's name for the bias."""
        if f"{self.decoder}.bias" in tensors:
            tensors[weight_map.tensors[LM_BIAS]] = tensors.pop(f"{self.decoder}.bias")
        return weight_map


@register_adapter
class BertAdapter(BertFamilyAdapter):
    """BERT, which PaddleNLP also has."""

    model_type, class_prefix, encoder_prefix = "bert", "Bert", "bert."

    def prepare_import(
        self, config: ModelConfig, tensors: Tensors, encoder_prefix: str
    ) -> tuple[ModelConfig, WeightMap]:
        if not _is_paddlenlp_model(tensors):
            return super().prepare_import(config, tensors, encoder_prefix)
        for tied_name in (f"{DECODER}_weight", f"{DECODER}.weight"):
            tensors.pop(tied_name, None)
        return config, self._resolve_decoder_bias(tensors, _build_paddlenlp_map(encoder_prefix))

    def matches_config(self, config: ModelConfig) -> bool:
        return config.block != "pre_norm" and not config.task_type_vocab_size

    def select_paddlenlp_format(self, config: ModelConfig) -> tuple[ArchitectureAdapter, WeightMap]:
        adapter = copy(self)
        adapter.span_layer = "classifier"
        return adapter, _build_paddlenlp_map(self.encoder_prefix)


@register_adapter
class ErnieAdapter(BertAdapter):
    """BERT with an optional task embedding."""

    model_type, class_prefix, encoder_prefix = "ernie", "Ernie", "ernie."
    fixed_settings: ClassVar[ConfigValues] = BertAdapter.omit_fixed_setting("task_type_vocab_size")

    def import_config(self, values: ConfigValues, location: str) -> ConfigValues:
        fields = super().import_config(values, location)
        if values.get("use_task_id"):
            fields["task_type_vocab_size"] = values.get("task_type_vocab_size", _DEFAULT_TASK_COUNT)
        return fields

    def export_config(self, config: ModelConfig) -> ConfigValues:
        return super().export_config(config) | {
            "use_task_id": config.task_type_vocab_size > 0,
            "task_type_vocab_size": config.task_type_vocab_size or _DEFAULT_TASK_COUNT,
        }

    def prepare_import(
        self, config: ModelConfig, tensors: Tensors, encoder_prefix: str
    ) -> tuple[ModelConfig, WeightMap]:
        if _is_paddlenlp_model(tensors):
            config = config.model_copy(update={"layer_norm_eps": _PADDLENLP_ERNIE_EPSILON})
        return super().prepare_import(config, tensors, encoder_prefix)

    def matches_config(self, config: ModelConfig) -> bool:
        return config.block != "pre_norm"

    def select_paddlenlp_format(self, config: ModelConfig) -> tuple[ArchitectureAdapter, WeightMap]:
        if config.layer_norm_eps == _PADDLENLP_ERNIE_EPSILON:
            return super().select_paddlenlp_format(config)
        if config.task_type_vocab_size:
            raise ModelError(
                f"PaddleNLP cannot express layer_norm_eps {config.layer_norm_eps} together with a "
                "task embedding"
            )
        return BertAdapter().select_paddlenlp_format(config)


def map_bert_blocks(prefix: str, *external_names: str) -> dict[str, str]:
    """Return the `WeightMap.layers` entries of post-norm blocks that are named `prefix`.

    `external_names` are those of the query, key, value and output projections, the attention
    norm, the two feed-forward layers and the feed-forward norm.
    """
    return map_block_layers(prefix, dict(zip(_BLOCK_LAYERS, external_names, strict=True)))


def _map_outer_layers(norm_name: str) -> dict[str, str]:
    return {
        "embeddings.word": "embeddings.word_embeddings",
        "embeddings.position": "embeddings.position_embeddings",
        "embeddings.segment": "embeddings.token_type_embeddings",
        "embeddings.task": "embeddings.task_type_embeddings",
        "embeddings.norm": f"embeddings.{norm_name}",
        "pooler.dense": "pooler.dense",
    }


def _is_paddlenlp_model(tensors: Tensors) -> bool:
    return any(".self_attn." in name for name in tensors)


def _build_paddlenlp_map(encoder_prefix: str) -> WeightMap:
    blocks = map_bert_blocks(
        "encoder.layers.{}.",
        *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"),
        *("norm1", "linear1", "linear2", "norm2"),
    )
    layers = add_prefix(encoder_prefix, _map_outer_layers("layer_norm") | blocks) | {
        "lm_head.dense": "cls.predictions.transform",
        "lm_head.norm": "cls.predictions.layer_norm",
        "heads.next_sentence": "cls.seq_relationship",
    }
    return WeightMap(layers, {LM_BIAS: f"{DECODER}_bias"}, is_transposed=False)
