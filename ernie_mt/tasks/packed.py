"""A micro-batch's concatenated examples, as tasks receive them."""

from typing import NamedTuple

import numpy as np

from ernie_mt.tokenization.boundaries import CAPITALISED, CONTINUES_SPAN, WORD_START


class PackedTokens(NamedTuple):
    """The tokens before masking. Every field and property is [tokens]."""

    ids: np.ndarray
    flags: np.ndarray
    segment: np.ndarray  # The segment's index in its example.
    example: np.ndarray  # The example's index in the micro-batch.
    source: np.ndarray  # The token's index in the corpus; -1 for [CLS] and [SEP].

    @property
    def starts_word(self) -> np.ndarray:
        return self.flags & WORD_START > 0

    @property
    def capitalised(self) -> np.ndarray:
        return self.flags & CAPITALISED > 0

    @property
    def continues_span(self) -> np.ndarray:
        return self.flags & CONTINUES_SPAN > 0

    @property
    def position(self) -> np.ndarray:
        """The token's index in its example; [CLS] is at 0."""
        return np.arange(len(self.ids)) - self.example.searchsorted(self.example)
