"""Converts tensor names and layouts between ernie-mt and an external format."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

Tensors = dict[str, np.ndarray]

_SUFFIXES = (".weight", ".bias")


class WeightMap(NamedTuple):
    """The correspondence between internal and external tensors, for both directions.

    Attributes:
        layers: External layer names by internal name. "{}" stands for the block index, and "+"
            joins internal layers whose outputs are concatenated in one external layer.
        tensors: External tensor names by internal name, for tensors outside any layer.
        is_transposed: Whether external dense weights are [outputs, inputs].
        suffixes: The external weight and bias suffixes by layer type ("embedding", "dense" or
            "norm"), where they are not ".weight" and ".bias".
    """

    layers: Mapping[str, str]
    tensors: Mapping[str, str]
    is_transposed: bool
    suffixes: Mapping[str, tuple[str, str]] = {}

    def replace_layers(self, layers: Mapping[str, str]) -> Self:
        """Return a map with `layers`, and without other entries for their external names."""
        kept = {
            name: target for name, target in self.layers.items() if target not in layers.values()
        }
        return self._replace(layers=kept | dict(layers))

    def to_external(self, tensors: Tensors, block_count: int) -> Tensors:
        """Return the internal `tensors` that the map covers, in the external format."""
        external = {}
        for external_name, names in self.map_tensor_names(block_count).items():
            if names[0] in tensors:
                fused = np.concatenate([tensors[name] for name in names], axis=-1)
                external[external_name] = np.ascontiguousarray(
                    self._convert_layout(names[0], fused)
                )
        return external

    def from_external(self, external: Tensors, block_count: int) -> tuple[Tensors, list[str]]:
        """Return the `external` tensors as internal float32 tensors, and the unmapped names."""
        internal_names = self.map_tensor_names(block_count)
        tensors = {}
        for external_name in internal_names.keys() & external.keys():
            names = internal_names[external_name]
            fused = self._convert_layout(names[0], external[external_name])
            for name, part in zip(names, np.array_split(fused, len(names), axis=-1), strict=True):
                tensors[name] = np.ascontiguousarray(part, np.float32)
        return tensors, sorted(external.keys() - internal_names.keys())

    def map_tensor_names(self, block_count: int) -> dict[str, list[str]]:
        """Return, for each external tensor name, the internal tensors that it concatenates."""
        internal_names = {target: [name] for name, target in self.tensors.items()}
        for layer, target in self.layers.items():
            external_suffixes = self.suffixes.get(_classify_layer(layer), _SUFFIXES)
            for block in range(block_count if "{}" in layer else 1):
                for suffix, external_suffix in zip(_SUFFIXES, external_suffixes, strict=True):
                    names = [part.format(block) + suffix for part in layer.split("+")]
                    internal_names.setdefault(target.format(block) + external_suffix, names)
        return internal_names

    def _convert_layout(self, name: str, tensor: np.ndarray) -> np.ndarray:
        # The untied decoder is stored like an embedding, [outputs, inputs], unlike dense layers.
        is_decoder = name.startswith("lm_head.decoder")
        needs_transpose = _classify_layer(name) == "dense" and self.is_transposed != is_decoder
        return tensor.T if needs_transpose else tensor


def add_prefix(prefix: str, layers: Mapping[str, str]) -> dict[str, str]:
    """Return `layers` with `prefix` before each external name."""
    return {name: prefix + target for name, target in layers.items()}


def map_block_layers(prefix: str, layers: Mapping[str, str]) -> dict[str, str]:
    """Return `WeightMap.layers` entries for `layers`, whose names are relative to a block.

    `prefix` is the external name of a block, such as "encoder.layer.{}.".
    """
    return {
        "+".join(f"layers.{{}}.{part}" for part in name.split("+")): prefix + target
        for name, target in layers.items()
    }


def _classify_layer(name: str) -> str:
    if "norm" in name and "heads." not in name:  # A task's name may contain "norm".
        return "norm"
    return "embedding" if name.startswith("embeddings.") else "dense"
