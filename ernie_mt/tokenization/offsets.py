"""Maps character offsets between a user's text and its normalized form."""

import unicodedata
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ernie_mt.tokenization.document import normalize_text


class NormalizedText:
    """`raw` as it is tokenized. A span that ends within a composed character is widened to it.

    Attributes:
        text: `raw`, stripped and normalized.
    """

    def __init__(self, raw: str) -> None:
        self.raw, self.text = raw, normalize_text(raw.strip())

    def map_from_raw(self, start: int, stop: int) -> tuple[int, int]:
        """Return the span of `text` that corresponds to `raw[start:stop]`."""
        return _map_span(start, stop, *self._boundaries)

    def slice_raw(self, start: int, stop: int) -> str:
        """Return the substring of `raw` that corresponds to `text[start:stop]`."""
        return self.raw[slice(*_map_span(start, stop, *self._boundaries[::-1]))]

    @cached_property
    def _boundaries(self) -> tuple[np.ndarray, np.ndarray]:
        """The offsets in `raw` and in `text` between which characters normalize independently."""
        stripped, indent = self.raw.strip(), len(self.raw) - len(self.raw.lstrip())
        if stripped == self.text:
            offsets = np.arange(len(stripped) + 1)
            return offsets + indent, offsets
        sequences = list(_split_combining_sequences(stripped))
        raw_offsets = np.cumsum([indent, *map(len, sequences)])
        return raw_offsets, np.cumsum([0, *map(len, map(normalize_text, sequences))])


def _map_span(start: int, stop: int, source: np.ndarray, target: np.ndarray) -> tuple[int, int]:
    indices = [source.searchsorted(start, "right") - 1, source.searchsorted(stop)]
    first, last = target.take(indices, mode="clip").tolist()
    return first, last


def _split_combining_sequences(text: str) -> Iterator[str]:
    start = 0
    for index, character in enumerate(text[1:], 1):
        if not unicodedata.combining(unicodedata.normalize("NFD", character)[0]):
            sequence = text[start:index]
            separately = normalize_text(sequence) + normalize_text(character)
            if normalize_text(sequence + character) == separately:
                yield sequence
                start = index
    yield text[start:]
