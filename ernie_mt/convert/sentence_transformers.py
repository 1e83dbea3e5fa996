"""Reads and writes Sentence Transformers' modules, which pool hidden states into an embedding."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveInt, RootModel

from ernie_mt.checkpoint.model_directory import ModelInfo, write_tensors
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.weight_files import read_weights
from ernie_mt.convert.weight_map import Tensors
from ernie_mt.outputs.ownership import CONFIG_FILE, WEIGHTS_FILE
from ernie_mt.tokenization.pretrained import SENTENCE_CONFIG_FILE, read_optional_object
from ernie_mt.utils.errors import parse_config
from ernie_mt.utils.files import read_json, write_json

logger = logging.getLogger(__name__)

MODULES_FILE, _MODEL_CONFIG_FILE = "modules.json", "config_sentence_transformers.json"
FILE_PATTERNS = [MODULES_FILE, _MODEL_CONFIG_FILE]
FILE_PATTERNS += ["*Pooling/config.json", "*_Dense/*", "*_LayerNorm/*"]
_MODES = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token"}
_ACTIVATIONS = {"tanh": "Tanh", "gelu": "GELU", "relu": "ReLU", "silu": "SiLU"}
_PROMPT_ROLES = {"query": "query", "passage": "passage", "document": "passage"}
_LAYER_NORM_EPSILON = 1e-5  # The LayerNorm module has no option for it.
# The internal and external layer names of each module that is part of the pooler.
_POOLER_LAYERS = {"Dense": ("pooler.dense", "linear"), "LayerNorm": ("pooler.norm", "norm")}


class _Module(BaseModel):
    type: str
    path: str


class _TransformerConfig(BaseModel):
    max_seq_length: PositiveInt | None = None


class _EncodeConfig(BaseModel):
    prompts: dict[str, str | None] = {}


def read_max_seq_length(directory: Path) -> int | None:
    """Return the `max_seq_length` of the model in `directory`, if it declares one."""
    path = directory / SENTENCE_CONFIG_FILE
    return parse_config(_TransformerConfig, read_optional_object(path), str(path)).max_seq_length


def read_pooling(directory: Path, model_config: ModelConfig) -> tuple[dict[str, Any], Tensors]:
    """Return the `ModelInfo` fields for the modules in `directory`, and any pooler's tensors."""
    path = directory / MODULES_FILE
    if not path.is_file():
        return {}, {}
    modules = parse_config(RootModel[list[_Module]], read_json(path), str(path)).root
    kinds = [module.type.rpartition(".")[2] for module in modules]
    paths = {kind: directory / module.path for kind, module in zip(kinds, modules, strict=True)}
    config = read_json(paths["Pooling"] / CONFIG_FILE) if "Pooling" in paths else {}
    modes = _parse_modes(config)
    encode_options = read_optional_object(directory / _MODEL_CONFIG_FILE)
    options = [key for key in ("default_prompt_name", "truncate_dim") if encode_options.get(key)]
    layers = kinds[2:-1] if kinds[-1:] == ["Normalize"] else kinds[2:]
    prompts = parse_config(
        _EncodeConfig, encode_options, str(directory / _MODEL_CONFIG_FILE)
    ).prompts
    prefixes = {role: prompts[name] for name, role in _PROMPT_ROLES.items() if prompts.get(name)}
    options += ["include_prompt false"] * bool(prefixes and config.get("include_prompt") is False)
    values = {"unit_vectors": "Normalize" in kinds, "prefixes": prefixes}
    if kinds[:2] == ["Transformer", "Pooling"] and not options:
        if not layers and modes in (["mean"], ["cls"]):
            return values | {"pooling": modes[0]}, {}
        is_pooler = modes == ["cls"] and layers == list(_describe_pooler(model_config))
        if is_pooler and (tensors := _read_pooler(paths, model_config)):
            return values | {"pooling": "pooler"}, tensors
    logger.warning(
        f"`embed` cannot pool as this model does, with {', '.join(kinds + modes + options)}"
    )
    return values | {"pooling": None}, {}


def can_express_pooling(info: ModelInfo) -> bool:
    """Whether Sentence Transformers' modules can compute the pooling of `info`."""
    return info.pooling in _MODES or bool(info.pooling and _describe_pooler(info.network))


def write_pooling(directory: Path, info: ModelInfo, tensors: Tensors, encoder_path: str) -> None:
    """Write the modules. `encoder_path` is the Transformers model's, relative to `directory`."""
    mode = "cls" if info.pooling == "pooler" else info.pooling
    configs: dict[str, dict[str, Any]] = {
        "Pooling": {"word_embedding_dimension": info.network.hidden_size}
        | {key: mode == name for name, key in _MODES.items()}
    }
    if info.pooling == "pooler":
        configs |= _describe_pooler(info.network)
    kinds = ["Transformer", *configs, *(["Normalize"] if info.unit_vectors else [])]
    paths = {kind: f"{index}_{kind}" if index else encoder_path for index, kind in enumerate(kinds)}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    write_json(directory / MODULES_FILE, modules)
    if info.prefixes:
        prompts = {name: info.prefixes.get(role, "") for name, role in _PROMPT_ROLES.items()}
        write_json(directory / _MODEL_CONFIG_FILE, {"prompts": prompts})
    length = {"max_seq_length": info.max_seq_len, "do_lower_case": False}
    write_json(directory / encoder_path / SENTENCE_CONFIG_FILE, length)
    for kind, config in configs.items():
        (directory / paths[kind]).mkdir()
        write_json(directory / paths[kind] / CONFIG_FILE, config)
        if kind in _POOLER_LAYERS:
            layer, module_layer = _POOLER_LAYERS[kind]
            weights = {f"{module_layer}.weight": np.ascontiguousarray(tensors[f"{layer}.weight"].T)}
            if info.network.bias or kind == "LayerNorm":
                zeros = np.zeros(info.network.hidden_size, np.float32)
                weights[f"{module_layer}.bias"] = tensors.get(f"{layer}.bias", zeros)
            write_tensors(directory / paths[kind] / WEIGHTS_FILE, weights, {"format": "pt"})


def _parse_modes(config: dict[str, Any]) -> list[str]:
    if modes := config.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else modes
    names = {key: name for name, key in _MODES.items()}
    keys = [key for key, is_set in config.items() if key.startswith("pooling_mode_") and is_set]
    return [names.get(key, key) for key in keys]


def _describe_pooler(model_config: ModelConfig) -> dict[str, dict[str, Any]]:
    """Return the configs of the modules that compute the model's pooler; empty if none can."""
    has_norm, size = model_config.pooler == "norm", model_config.hidden_size
    activation = _ACTIVATIONS.get(model_config.hidden_act if has_norm else model_config.pooler)
    if not activation or (has_norm and model_config.layer_norm_eps != _LAYER_NORM_EPSILON):
        return {}
    dense: dict[str, Any] = {"in_features": size, "out_features": size, "bias": model_config.bias}
    dense["activation_function"] = f"torch.nn.modules.activation.{activation}"
    return {"Dense": dense} | ({"LayerNorm": {"dimension": size}} if has_norm else {})


def _read_pooler(paths: dict[str, Path], model_config: ModelConfig) -> Tensors | None:
    """Return None if the modules differ from the model's pooler."""
    tensors: Tensors = {}
    for kind, expected in _describe_pooler(model_config).items():
        config = read_optional_object(paths[kind] / CONFIG_FILE)
        if config.get("use_residual") or any(config.get(key) != expected[key] for key in expected):
            return None
        layer, module_layer = _POOLER_LAYERS[kind]
        for name, tensor in read_weights(paths[kind]).items():
            if model_config.bias or not name.endswith(".bias"):
                tensor = np.ascontiguousarray(tensor.T, np.float32)
                tensors[layer + name.removeprefix(module_layer)] = tensor
            elif tensor.any():
                return None
    return tensors
