"""The FLOPs and the GPU memory of training a model, computed from its config."""

from collections import Counter
from math import prod

import numpy as np

from ernie_mt.checkpoint.parameters import compute_encoder_shapes, compute_lm_head_shapes
from ernie_mt.config.model_config import ModelConfig

ACTIVATION_BYTES = 44  # For each token, layer and hidden unit, in mixed precision.
BLOCK_INPUT_BYTES = 4  # The same with recompute, which keeps only each block's input.
LOGIT_BYTES = 6  # For each masked token and vocabulary entry.
PARAMETER_BYTES = 20  # The weight, its 16-bit copy, the gradient and the optimizer's state.
# A multiply-add is 2 FLOPs, and the backward pass has two products for each forward one.
_FLOPS_PER_MULTIPLY_ADD = 6


def estimate_memory_bytes(
    config: ModelConfig, batch_size: int, mask_rate: float, recompute: bool = False
) -> float:
    """Return the GPU memory that training on micro-batches of `batch_size` tokens needs."""
    shapes = compute_encoder_shapes(config) | compute_lm_head_shapes(config)
    layer_count = config.num_hidden_layers
    unit_bytes = ACTIVATION_BYTES * layer_count
    if recompute:
        unit_bytes = BLOCK_INPUT_BYTES * layer_count + ACTIVATION_BYTES
    token_bytes = unit_bytes * config.hidden_size + LOGIT_BYTES * config.vocab_size * mask_rate
    return PARAMETER_BYTES * sum(map(prod, shapes.values())) + token_bytes * batch_size


def count_flops(config: ModelConfig, lengths: np.ndarray, masked_count: float) -> float:
    """Return the matrix products' FLOPs in a forward and backward pass of the encoder and LM head.

    The count is the architecture's: every layer on every token, without padding or recompute.

    Args:
        lengths: [texts] the tokens in each text.
        masked_count: The number of tokens that the LM head predicts.
    """
    hidden, lengths = config.hidden_size, lengths.astype(float)
    feed_forward = (3 if config.feed_forward == "gated" else 2) * config.intermediate_size
    total = lengths.sum() * config.num_hidden_layers * (4 * hidden + feed_forward)
    for window, layer_count in Counter(config.windows).items():
        overhang = np.maximum(lengths - (window or np.inf), 0)
        attended_pairs = lengths**2 - overhang * (overhang - 1)
        total += 2 * layer_count * attended_pairs.sum()
    total += masked_count * (hidden + config.vocab_size)
    return float(_FLOPS_PER_MULTIPLY_ADD * hidden * total)
