"""Loads training settings from a YAML file and flags, and serializes them."""

from pathlib import Path
from typing import Any

import yaml

from ernie_mt.config.legacy_ernie import IGNORED_SETTINGS
from ernie_mt.config.schema import ALIASES, TrainSettings
from ernie_mt.utils.errors import ConfigError, parse_config, summarize_error
from ernie_mt.utils.files import PathLike, check_nesting, make_nesting_error, read_text

_MAX_VALUES = 1_000_000
# The other YAML keys that each flag overrides, as they specify the same thing.
_OVERRIDDEN_KEYS = {
    "minutes": ["num_train_steps"],
    "model": ["ernie_config_path", "init_checkpoint"],
    "ernie_config_path": ["model"],
    "init_checkpoint": ["model"],
    "stage_fractions": ["stage_ends"],
    "stage_max_seq_len": ["max_seq_len"],
    "stage_mask_rate": ["mask_rate"],
    "stage_corpus_weights": ["corpus_weights"],
}


def load_settings(file: PathLike | None, flags: dict[str, Any]) -> TrainSettings:
    """Return the settings of the YAML `file`, if any, overridden by `flags`."""
    values = {}
    if file:
        file_settings = parse_config(TrainSettings, _read_yaml(Path(file)), str(file))
        values = file_settings.model_dump(exclude_unset=True)
    flags = _normalize_settings(flags)
    for flag in flags:
        for key in _OVERRIDDEN_KEYS.get(flag, []):
            values.pop(key, None)
    return parse_config(TrainSettings, values | flags, "settings")


def dump_settings(settings: TrainSettings) -> dict[str, Any]:
    """Return the JSON values that reproduce the run, on any machine and without deleting it."""
    excluded = {"overwrite", "threads", "verbose", "nproc", "use_cuda", "peak_tflops"}
    excluded.update(IGNORED_SETTINGS)
    return settings.model_dump(mode="json", exclude_none=True, exclude=excluded)


def _read_yaml(path: Path) -> Any:
    try:
        values = check_nesting(yaml.safe_load(read_text(path)), path, _MAX_VALUES) or {}
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: not valid YAML: {summarize_error(error, 1000)}") from None
    except RecursionError:
        raise make_nesting_error(path) from None
    return _normalize_settings(values) if isinstance(values, dict) else values


def _normalize_settings(values: dict[Any, Any]) -> dict[str, Any]:
    """Return `values` by canonical name, without unset ones, which shell scripts pass as empty."""
    names = {key: str(key).replace("-", "_") for key in values}
    return {
        ALIASES.get(names[key], names[key]): value
        for key, value in values.items()
        if value not in (None, "", [""])
    }
