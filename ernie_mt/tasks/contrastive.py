"""Data augmentation: the second view of each example in the contrastive loss."""

import numpy as np

from ernie_mt.tasks.masking import limit_word_length
from ernie_mt.tokenization.tokenizer import Tokenizer

AUGMENTED_WORD_FRACTION = 0.1
_UNCHANGED, _DELETE, _REPLACE = range(3)


def augment_views(
    ids: np.ndarray,
    starts_word: np.ndarray,
    example: np.ndarray,
    tokenizer: Tokenizer,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Leave each example unchanged, or delete or replace a tenth of its words.

    Returns:
        The augmented ids, and a mask of those that are kept. All arrays are [tokens].
    """
    word = np.cumsum(limit_word_length(starts_word)) - 1
    selected = (rng.random(word[-1] + 1) < AUGMENTED_WORD_FRACTION)[word] & tokenizer.is_ordinary[
        ids
    ]
    action = rng.choice([_UNCHANGED, _DELETE, _REPLACE], example[-1] + 1)[example]
    replaced = selected & (action == _REPLACE)
    view = ids.copy()
    view[replaced] = rng.choice(tokenizer.ordinary_ids, np.count_nonzero(replaced))
    return view, ~(selected & (action == _DELETE))
