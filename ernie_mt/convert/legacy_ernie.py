"""Reads the checkpoints of ERNIE's original code, which have one file for each variable."""

import re
import struct
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ernie_mt.checkpoint.parameters import LM_BIAS
from ernie_mt.config.model_config import ModelConfig, load_model_config
from ernie_mt.convert.architectures.bert import map_bert_blocks
from ernie_mt.convert.weight_files import read_weight_file
from ernie_mt.convert.weight_map import Tensors, WeightMap
from ernie_mt.utils.errors import ConfigError

_OPTIMIZER_VARIABLE = re.compile(r".*_(moment\d|beta\d_pow_acc)_\d+|@.*|.*\.master|loss_scaling.*")
_SUFFIXES = {"embedding": ("", ".none"), "dense": (".w_0", ".b_0"), "norm": ("_scale", "_bias")}
_HEADER = struct.Struct("<IQIi")  # Version, LoD levels, tensor version, description size.
_DTYPES = {4: "<f2", 5: "<f4", 6: "<f8"}


def find_variable_directory(directory: Path) -> Path | None:
    """Return `directory` or its `params/`, whichever holds a legacy checkpoint, or None."""
    candidates = (directory, directory / "params")
    return next((path for path in candidates if (path / "word_embedding").is_file()), None)


def read_legacy_checkpoint(
    directory: Path, config_path: Path | None
) -> tuple[ModelConfig, WeightMap, Tensors]:
    """Return the config, weight map and external tensors of the variables in `directory`.

    `config_path` defaults to the `ernie_config.json` in `directory` or its parent.
    """
    candidates = [path / "ernie_config.json" for path in (directory, directory.parent)]
    config_path = config_path or next(filter(Path.is_file, candidates), None)
    if not config_path:
        raise ConfigError(f"{directory} has no ernie_config.json; give --ernie_config_path")
    is_tied = not (directory / "mask_lm_out_fc.w_0").exists()
    config = load_model_config(config_path).model_copy(update={"weight_sharing": is_tied})
    paths = filter(Path.is_file, directory.iterdir())
    names = [path.name for path in paths if not _OPTIMIZER_VARIABLE.fullmatch(path.name)]
    encoder_names = _build_weight_map([]).map_tensor_names(config.num_hidden_layers)
    weight_map = _build_weight_map(
        [
            name.removesuffix("_fc.w_0")
            for name in set(names) - encoder_names.keys()
            if name.endswith("_fc.w_0") and not name.startswith("encoder_layer")
        ]
    )
    # An unmapped variable is not read; its placeholder gets it reported as unused.
    tensors = {
        name: np.zeros(0) for name in names if not name.endswith((".json", ".txt", ".model"))
    }
    for name in weight_map.map_tensor_names(config.num_hidden_layers).keys() & names:
        tensors |= read_weight_file(directory / name, _read_variable)
    return config, weight_map, tensors


def _build_weight_map(task_names: Collection[str]) -> WeightMap:
    blocks = map_bert_blocks(
        "encoder_layer_{}_",
        *(f"multi_head_att_{part}_fc" for part in ("query", "key", "value", "output")),
        *("post_att_layer_norm", "ffn_fc_0", "ffn_fc_1", "post_ffn_layer_norm"),
    )
    layers = blocks | {
        "embeddings.word": "word_embedding",
        "embeddings.position": "pos_embedding",
        "embeddings.segment": "sent_embedding",
        "embeddings.task": "task_embedding",
        **{f"heads.{name}": f"{name}_fc" for name in task_names},
        "embeddings.norm": "pre_encoder_layer_norm",
        "pooler.dense": "pooled_fc",
        "lm_head.dense": "mask_lm_trans_fc",
        "lm_head.norm": "mask_lm_trans_layer_norm",
        "lm_head.decoder": "mask_lm_out_fc",
    }
    return WeightMap(layers, {LM_BIAS: "mask_lm_out_fc.b_0"}, False, _SUFFIXES)


def _read_variable(path: Path) -> Tensors:
    """Decode a header, a description with the dtype and shape, and the values."""
    data = path.read_bytes()
    version, lod_levels, _, description_size = _HEADER.unpack_from(data)
    if version or lod_levels:
        raise ValueError("it is not a dense tensor")
    # The description is a protocol buffer of varints: a tag and the dtype, then tags and sizes.
    offset, varints, value, shift = _HEADER.size + description_size, [], 0, 0
    for byte in data[_HEADER.size : offset]:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            varints.append(value)
            value = shift = 0
    dtype_code, *shape = varints[1::2]
    return {path.name: np.frombuffer(data, _DTYPES[dtype_code], offset=offset).reshape(shape)}
