"""Selects and corrupts the tokens that masked LM predicts, for a whole micro-batch at once."""

import numpy as np

from ernie_mt.corpus.documents import MAX_WORD_TOKENS
from ernie_mt.tasks.packed import PackedTokens
from ernie_mt.tokenization.tokenizer import Tokenizer

MASK_TOKEN_PROB, RANDOM_TOKEN_PROB = 0.8, 0.1  # The other selected tokens stay unchanged.


def mask_tokens(
    ids: np.ndarray,
    units: np.ndarray,
    mask_rate: float,
    tokenizer: Tokenizer,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Select up to `mask_rate` of the ordinary tokens, and corrupt them.

    Args:
        ids: [tokens] token ids.
        units: [tokens] mask unit ids. The tokens of a unit are selected and corrupted together.

    Returns:
        The [tokens] ids after masking, and the [masked] sorted positions of the selected tokens.
    """
    maskable = np.flatnonzero(tokenizer.is_ordinary[ids])
    _, unit_index, sizes = np.unique(units[maskable], return_inverse=True, return_counts=True)
    is_selected = np.zeros(len(sizes), bool)
    budget = round(mask_rate * len(maskable))
    order = rng.permutation(len(sizes))
    # Units that exceed the remaining budget are skipped, and smaller ones fill it.
    while len(order := order[sizes[order] <= budget]):
        count = np.count_nonzero(np.cumsum(sizes[order]) <= budget)
        is_selected[order[:count]] = True
        budget -= int(sizes[order[:count]].sum())
        order = order[count:]

    positions = maskable[is_selected[unit_index]]
    # One uniform draw per unit selects its mask action.
    draws = rng.random(len(sizes))[unit_index[is_selected[unit_index]]]
    masked_input_ids = ids.copy()
    masked_input_ids[positions[draws < MASK_TOKEN_PROB]] = tokenizer.mask_id
    replaced = positions[(draws >= MASK_TOKEN_PROB) & (draws < MASK_TOKEN_PROB + RANDOM_TOKEN_PROB)]
    masked_input_ids[replaced] = rng.choice(tokenizer.ordinary_ids, len(replaced))
    return masked_input_ids, positions


def compute_mask_units(
    tokens: PackedTokens, word_prob: float | np.ndarray, span_prob: float, rng: np.random.Generator
) -> np.ndarray:
    """Return [tokens] mask unit ids, where a unit is a token, a word or a span.

    Args:
        word_prob: The probability that an example's words are units; a scalar or [examples].
        span_prob: The probability that an example's spans are units.
    """
    span_draws, word_draws = rng.random((2, tokens.example[-1] + 1))
    by_span = (span_draws < span_prob)[tokens.example]
    by_word = (word_draws < word_prob)[tokens.example]
    starts_unit = limit_word_length(tokens.starts_word) | ~by_word
    return np.cumsum(starts_unit & ~(by_span & tokens.continues_span))


def limit_word_length(starts_word: np.ndarray) -> np.ndarray:
    """Return the [tokens] booleans `starts_word`, with words split every MAX_WORD_TOKENS tokens.

    In a script without spaces, a word could otherwise have any length.
    """
    index = np.arange(len(starts_word))
    return (index - np.maximum.accumulate(index * starts_word)) % MAX_WORD_TOKENS == 0
