"""Mimetic initialization: the attention patterns that a masked LM would otherwise learn first.

In even layers each head attends to a fixed relative position. In odd layers a token attends to
similar tokens and copies them. The LM head starts as the identity, so it predicts the copied token.
"""

from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from ernie_mt.config.model_config import ModelConfig

Weights = dict[str, np.ndarray]

HEAD_OFFSETS = (-1, 1, -2, 2)
# These were tuned on the tiny presets.
POSITION_SCALE = 0.7  # The norm of the position component, relative to a word embedding's.
CONTENT_SCALE = 0.5  # Of the random part of queries and keys.
POST_NORM_BRANCH_SCALE = 0.3  # Each post-norm block would otherwise weaken the position component.
ROTARY_PEAK_SCORE, LEARNED_PEAK_SCORE = 5.7, 9.6
LEARNED_FREQUENCY_RANGE = (2.5, 0.033)
MIN_ROTARY_FREQUENCY = 0.5  # Lower ones barely distinguish adjacent positions.


class PositionBasis(NamedTuple):
    """The subspace of the embeddings that encodes a token's position, independent of the token."""

    directions: np.ndarray  # [rank, hidden], orthonormal
    head_projection: np.ndarray  # [rank, head size]
    frequencies: np.ndarray  # [head size / 2], in radians per position
    peak_score: float  # The attention score at a head's offset.


def apply_mimetic_init(weights: Weights, config: ModelConfig) -> None:
    """Modify `weights`, the randomly initialized parameters by name, in place."""
    add_basis = _add_rotary_basis if config.positions == "rotary" else _add_learned_basis
    basis = add_basis(weights, config)
    for layer in range(config.num_hidden_layers):
        query, key, value, output = (
            weights[f"layers.{layer}.attention.{projection}.weight"]
            for projection in ("query", "key", "value", "output")
        )
        query *= CONTENT_SCALE
        key *= CONTENT_SCALE
        if layer % 2:
            key[:], output[:] = query, value.T
        else:
            offsets = list(islice(cycle(HEAD_OFFSETS), config.num_attention_heads))
            _set_position_projection(query, basis, offsets, config)
            _set_position_projection(key, basis, [0] * len(offsets), config)
        if config.block == "post_norm":
            output *= POST_NORM_BRANCH_SCALE
            weights[f"layers.{layer}.feed_forward.down.weight"] *= POST_NORM_BRANCH_SCALE
    if "lm_head.dense.weight" in weights:
        weights["lm_head.dense.weight"][:] = np.eye(config.hidden_size)


def _add_rotary_basis(weights: Weights, config: ModelConfig) -> PositionBasis:
    """Add one shared direction to all word embeddings. RoPE rotates it by position."""
    words, pair_count = weights["embeddings.word.weight"], config.head_size // 2
    signs = np.resize([1.0, -1.0], (1, config.hidden_size))  # Layer norm would remove a mean.
    words += POSITION_SCALE * words.std() * signs
    theta = config.local_rope_theta if config.windows[0] else config.rope_theta
    frequencies = theta ** (-np.arange(pair_count) / pair_count)
    is_high_frequency = np.pad(frequencies > MIN_ROTARY_FREQUENCY, (0, pair_count))[None]
    projection = is_high_frequency / np.linalg.norm(is_high_frequency)
    return PositionBasis(signs / np.linalg.norm(signs), projection, frequencies, ROTARY_PEAK_SCORE)


def _add_learned_basis(weights: Weights, config: ModelConfig) -> PositionBasis:
    """Reserve the embeddings' first `head_size` dimensions for sinusoids of the position."""
    head_size, hidden_size = config.head_size, config.hidden_size
    words, positions = weights["embeddings.word.weight"], weights["embeddings.position.weight"]
    amplitude = POSITION_SCALE * words.std() * (2 * hidden_size / head_size) ** 0.5
    for name, embedding in weights.items():
        if name.startswith("embeddings.") and embedding.ndim == 2:
            embedding[:, :head_size] = 0
            if embedding is not words:
                embedding *= 0.1
    frequencies = np.geomspace(*LEARNED_FREQUENCY_RANGE, head_size // 2)
    angles = np.outer(np.arange(len(positions)), frequencies)
    positions[:, :head_size] = amplitude * np.hstack([np.cos(angles), np.sin(angles)])
    directions = np.eye(head_size, hidden_size)
    return PositionBasis(directions, np.eye(head_size), frequencies, LEARNED_PEAK_SCORE)


def _set_position_projection(
    matrix: np.ndarray, basis: PositionBasis, offsets: list[int], config: ModelConfig
) -> None:
    """Make each head of a query or key `matrix` encode the token's position plus its offset."""

    def shift_projection(offset: int) -> np.ndarray:
        angles = basis.frequencies * offset
        cos, sin = np.diag(np.cos(angles)), np.diag(np.sin(angles))
        return basis.head_projection @ np.block([[cos, sin], [-sin, cos]])

    # Of the position component, after layer norm.
    squared_norm = config.hidden_size * POSITION_SCALE**2 / (1 + POSITION_SCALE**2)
    gain = (basis.peak_score * config.head_size**0.5 / squared_norm) ** 0.5
    target = gain * np.hstack([shift_projection(offset) for offset in offsets])
    matrix += basis.directions.T @ (target - basis.directions @ matrix)
