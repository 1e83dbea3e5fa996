"""The interface between the one encoder and an external architecture, and its registry."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.weight_map import Tensors, WeightMap
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import ModelError

ConfigValues = dict[str, Any]

_PRESET_MODEL_TYPES = ("ernie", "modernbert")
_SIZE_KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("intermediate_size", "max_position_embeddings", "initializer_range"),
)


class ArchitectureAdapter(ABC):
    """All that `import` and `export` know about one Transformers architecture.

    Attributes:
        model_type: Its `model_type` in `config.json`, and its key in the registry.
        class_prefix: The start of its class names, such as "Bert" for `BertForMaskedLM`.
        encoder_prefix: The start of the encoder's tensor names in a model with a head.
        span_layer: The name of its question-answering output layer.
        pooled_layers: The names of its sequence classifier's output layer, and of the dense layer
            before it, unless that is the encoder's pooler.
        input_names: The tokenizer outputs that the model takes.
        separator_count: The [SEP] tokens that its own tokenizer puts between two segments.
        max_window_sizes: The number of different sliding windows that its layers can have.
        fixed_settings: The `ModelConfig` values that the architecture has no option for.
        config_keys: External config keys by `ModelConfig` field, for values that are copied.
    """

    model_type: str
    class_prefix: str
    encoder_prefix: str
    span_layer = "qa_outputs"
    pooled_layers: tuple[str, str | None] = ("classifier", None)
    input_names: tuple[str, ...] = ("input_ids", "attention_mask")
    separator_count, max_window_sizes = 1, 0
    fixed_settings: ClassVar[ConfigValues] = {
        "embedding_size": None,
        "relative_position_buckets": 0,
    }
    config_keys: ClassVar[dict[str, str]] = {key: key for key in _SIZE_KEYS}

    @classmethod
    def omit_fixed_setting(cls, field: str) -> ConfigValues:
        """Return `fixed_settings` without `field`, for a subclass that has an option for it."""
        return {key: value for key, value in cls.fixed_settings.items() if key != field}

    def import_config(self, values: ConfigValues, location: str) -> ConfigValues:
        """Return the `ModelConfig` fields for the `values` of an external `config.json`.

        Raises:
            ModelError: If the encoder cannot express `values`. It starts with `location`.
        """
        fields = {field: values[key] for field, key in self.config_keys.items() if key in values}
        tied = values.get("tie_word_embeddings", True)
        return {**self.fixed_settings, **fields, "weight_sharing": tied}

    def export_config(self, config: ModelConfig) -> ConfigValues:
        """Return the values of the external `config.json` for `config`."""
        values = {key: getattr(config, field) for field, key in self.config_keys.items()}
        return values | {
            "model_type": self.model_type,
            "tie_word_embeddings": config.weight_sharing,
        }

    @abstractmethod
    def build_weight_map(self, encoder_prefix: str) -> WeightMap:
        """Return Transformers' tensor names. `encoder_prefix` is empty without a head."""

    def prepare_import(
        self, config: ModelConfig, tensors: Tensors, encoder_prefix: str
    ) -> tuple[ModelConfig, WeightMap]:
        """Return the config and weight map of the external `tensors`, which it may edit."""
        return config, self.build_weight_map(encoder_prefix)

    def finish_export(self, values: ConfigValues, tensors: Tensors, tokenizer: Tokenizer) -> None:
        """Add what else Transformers needs to the config `values` and the external `tensors`."""
        return

    def matches_config(self, config: ModelConfig) -> bool:
        """Whether `config` belongs to this architecture. If not, `export` selects another."""
        return True

    def list_unsupported_settings(self, config: ModelConfig) -> list[str]:
        """Return each setting of `config` that the architecture cannot express, with its value."""
        settings = [
            f"{field} {getattr(config, field)}"
            for field, expected in self.fixed_settings.items()
            if getattr(config, field) != expected
        ]
        if len(set(config.windows) - {None}) > self.max_window_sizes:
            settings.append(f"attention_windows {config.windows}")
        return settings

    def find_export_error(self, config: ModelConfig) -> str | None:
        """Return a clause that names the unsupported settings of `config`, or None."""
        settings = self.list_unsupported_settings(config)
        return f"{self.model_type} cannot express {', '.join(settings)}" if settings else None

    def map_classifier_layers(self, head_layer: str, is_pooled: bool) -> dict[str, str]:
        """Return the `WeightMap.layers` entries that export `head_layer` as the classifier.

        `is_pooled` is whether the head reads the pooler's output.
        """
        output_layer, dense_layer = self.pooled_layers if is_pooled else ("classifier", None)
        return {head_layer: output_layer} | ({"pooler.dense": dense_layer} if dense_layer else {})

    def map_span_layers(self, head_layer: str, is_pooled: bool) -> dict[str, str]:
        """Like `map_classifier_layers`, for a question-answering head."""
        return self.map_classifier_layers(head_layer, is_pooled) | {head_layer: self.span_layer}

    def select_paddlenlp_format(
        self, config: ModelConfig
    ) -> tuple["ArchitectureAdapter", WeightMap]:
        """Return the adapter and the weight map that export `config` to PaddleNLP."""
        raise ModelError(f"PaddleNLP cannot express {self.model_type}; export it --to transformers")


ADAPTER_REGISTRY: dict[str, ArchitectureAdapter] = {}


def register_adapter[Adapter: ArchitectureAdapter](adapter_class: type[Adapter]) -> type[Adapter]:
    """Class decorator that makes `import` and `export` support `adapter_class.model_type`."""
    ADAPTER_REGISTRY[adapter_class.model_type] = adapter_class()
    return adapter_class


def select_adapter(config: ModelConfig) -> ArchitectureAdapter:
    """Return the adapter that exports `config`: that of its `model_type`, or else a preset's."""
    adapters = map(ADAPTER_REGISTRY.get, (config.model_type or "", *_PRESET_MODEL_TYPES))
    return next(adapter for adapter in adapters if adapter and adapter.matches_config(config))


def get_external_activation(config: ModelConfig) -> str:
    """Return Transformers' name for `config.hidden_act`."""
    return "gelu_pytorch_tanh" if config.hidden_act == "gelu_tanh" else config.hidden_act
