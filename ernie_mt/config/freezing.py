"""Selects the parameters that `--freeze` names."""

import re
from collections.abc import Collection, Sequence
from itertools import chain

from ernie_mt.utils.errors import ConfigError, suggest_closest

# Beside these, a part is one or more whole components from the start of a tensor's name.
_ALIASES = {
    "embeddings": ("embeddings", "embedding_projection"),
    "encoder": ("embeddings", "embedding_projection", "layers", "final_norm"),
}
_LAYER_RANGE = re.compile(r"layers\.(\d{1,3})-(\d{1,3})")


def is_frozen(name: str, parts: Sequence[str]) -> bool:
    """Whether any of `parts` includes the parameter `name`."""
    prefixes = (prefix for part in parts for prefix in _ALIASES.get(part) or _expand_range(part))
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def check_frozen_parts(
    parts: Sequence[str], names: Collection[str], new_token_ids: Collection[int]
) -> None:
    """Raise a ConfigError unless each of `parts` exists, and what the run must train is left."""
    for part in chain.from_iterable(map(_expand_range, parts)):
        if not any(is_frozen(name, [part]) for name in names):
            choices = {".".join(name.split(".")[: 1 + name.startswith("layers")]) for name in names}
            suggestion = suggest_closest(part, {"encoder", *choices})
            raise ConfigError(f"--freeze {part} is not a part of this model; {suggestion}")
    if all(is_frozen(name, parts) for name in names):
        raise ConfigError(f"--freeze {' '.join(parts)} leaves no parameter to train")
    vocabulary_names = ("embeddings.word.weight", "lm_head.decoder.weight", "lm_head.bias")
    if new_token_ids and any(is_frozen(name, parts) for name in vocabulary_names):
        raise ConfigError("--new_rows_steps trains the vocabulary's rows, which --freeze includes")


def _expand_range(part: str) -> list[str]:
    match = _LAYER_RANGE.fullmatch(part)
    indices = range(int(match[1]), int(match[2]) + 1) if match else ()
    return [f"layers.{index}" for index in indices] or [part]
