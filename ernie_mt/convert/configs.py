"""Converts between `ModelConfig` and the `config.json` of Transformers or PaddleNLP."""

import re
from pathlib import Path

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.architectures.base import ADAPTER_REGISTRY, ConfigValues, select_adapter
from ernie_mt.outputs.ownership import CONFIG_FILE
from ernie_mt.utils.errors import ModelError, parse_config
from ernie_mt.utils.files import read_json

# The last two are the names in PaddleNLP before 2.5 and in Google's BERT.
CONFIG_FILES = (CONFIG_FILE, "model_config.json", "bert_config.json")
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
# External keys that would change the computation, each with its only supported value.
_FIXED_VALUES = {"position_embedding_type": "absolute", "is_decoder": False, "pool_act": "tanh"}
_FIXED_VALUES |= {"add_cross_attention": False, "pruned_heads": {}, "rope_scaling": None}
_FIXED_VALUES |= {"task_id": 0}


def find_export_error(config: ModelConfig) -> str | None:
    """Return a clause that names the settings which Transformers cannot express, or None."""
    return select_adapter(config).find_export_error(config)


def build_external_config(config: ModelConfig) -> ConfigValues:
    """Return the values of Transformers' `config.json` for `config`."""
    return select_adapter(config).export_config(config)


def read_external_config(directory: Path) -> ConfigValues:
    """Return the encoder's config values from a Transformers or PaddleNLP `directory`."""
    path = next(filter(Path.is_file, (directory / name for name in CONFIG_FILES)), None)
    if not path:
        raise ModelError(
            f"{directory} is not a model: it has no {CONFIG_FILE}, step_N checkpoint or "
            "word_embedding"
        )
    values = read_json(path)
    if not isinstance(values, dict) or "format_version" in values:
        raise ModelError(f"{path} is not the config of a Transformers or PaddleNLP model")
    return _unwrap_encoder_config(values)


def infer_model_type(values: ConfigValues, encoder_prefix: str) -> str:
    """Return the `model_type` that `values` lack. `encoder_prefix` is such as "bert.", or empty."""
    if architectures := values.get("architectures"):
        return re.sub(r"(For[A-Z].*|Model)$", "", str(architectures[0])).lower()
    return encoder_prefix.removesuffix(".") or "bert"


def parse_external_config(values: ConfigValues, location: str) -> ModelConfig:
    """Return the `ModelConfig` for external config `values`. Errors start with `location`."""
    adapter = ADAPTER_REGISTRY.get(str(values["model_type"]))
    if not adapter:
        raise ModelError(
            f"{location}: model_type {values['model_type']} is not supported; the supported "
            f"types are {', '.join(ADAPTER_REGISTRY)}"
        )
    for key, expected in _FIXED_VALUES.items():
        if values.get(key) not in (None, expected):
            raise ModelError(f"{location}: {key} {values[key]!r} is not supported")
    fields = adapter.import_config(values, location)
    fields |= {"model_type": adapter.model_type, "separator_count": adapter.separator_count}
    if fields.get("hidden_act") in _ACTIVATIONS:
        fields["hidden_act"] = _ACTIVATIONS[fields["hidden_act"]]
    config = parse_config(ModelConfig, fields, location)
    if config.hidden_act != adapter.fixed_settings.get("hidden_act", config.hidden_act):
        raise ModelError(f"{location}: hidden_act {config.hidden_act} is not supported")
    return config


def _unwrap_encoder_config(values: ConfigValues) -> ConfigValues:
    """An older PaddleNLP config holds a constructor's arguments, one of which is the encoder."""
    for argument in [*values.get("init_args", []), *values.values()]:
        if isinstance(argument, dict) and "init_class" in argument:
            return _unwrap_encoder_config(argument)
    if "model_type" in values or "init_class" not in values:
        return values
    return values | {"model_type": str(values["init_class"]).removesuffix("Model").lower()}
