"""Hashes the shingles (runs of consecutive words) of tokenized documents."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ernie_mt.tokenization.boundaries import WORD_START

# Stored sketches depend on these four constants: changing one requires a new format_version.
SHINGLE_WORDS = 3
SKETCH_SIZE = 8
MAX_COMPARED_TOKENS = 1 << 16  # A longer document is represented by its beginning.
_HASH_BASE = 0x9E3779B1
_BATCH_SIZE = 1 << 16  # In tokens, and in documents.


class TokenizedText(NamedTuple):
    """The arrays of a corpus that near-duplicate detection reads, under `Corpus`'s names."""

    tokens: np.ndarray
    flags: np.ndarray
    sentences: np.ndarray
    documents: np.ndarray
    hashes: np.ndarray
    sketches: np.ndarray  # Empty if none are stored.
    has_records: bool
    release_pages: Callable[[], None]  # Keeps a scan's resident memory constant.

    def get_spans(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop token of each document."""
        first, last = self.documents[documents], self.documents[documents + 1]
        return self.sentences[first], self.sentences[last]


class Shingles(NamedTuple):
    """Parallel arrays with one entry for each shingle."""

    hashes: np.ndarray  # [shingles] uint32
    owners: np.ndarray  # [shingles] the index of each one's span or document

    def select_rows(self, selection: np.ndarray) -> "Shingles":
        """Return the rows that the mask or indices `selection` select."""
        return Shingles(self.hashes[selection], self.owners[selection])


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the integers of each range(start, start + length), [sum(lengths)]."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def hash_shingles(text: TokenizedText, starts: np.ndarray, stops: np.ndarray) -> Shingles:
    """Hash the shingles of token spans. A span of under SHINGLE_WORDS words is one shingle."""
    lengths = np.minimum(stops - starts, MAX_COMPARED_TOKENS)
    is_contiguous = (starts[1:] == (starts + lengths)[:-1]).all()
    source = (
        slice(starts[0], starts[-1] + lengths[-1])
        if is_contiguous
        else concatenate_ranges(starts, lengths)
    )
    tokens, is_word_start = text.tokens[source], text.flags[source] & WORD_START > 0
    span_ends = lengths.cumsum()
    is_word_start[span_ends - lengths] = True
    word_edges = np.flatnonzero(np.append(is_word_start, True))
    last_words = word_edges.searchsorted(span_ends)
    word_counts = np.diff(last_words, prepend=0)
    shingle_counts = np.maximum(word_counts - SHINGLE_WORDS + 1, 1)
    first_words = concatenate_ranges(last_words - word_counts, shingle_counts)
    owners = np.repeat(np.arange(len(starts)), shingle_counts)
    first = word_edges[first_words]
    last = word_edges[np.minimum(first_words + SHINGLE_WORDS, last_words[owners])]

    # A polynomial hash modulo 2^32, from prefix sums.
    powers, inverse_powers = (
        np.full(len(tokens), base, np.uint32).cumprod(dtype=np.uint32)
        for base in (_HASH_BASE, pow(_HASH_BASE, -1, 1 << 32))
    )
    sums = np.zeros(len(tokens) + 1, np.uint32)
    np.cumsum((tokens + np.uint32(1)) * powers, dtype=np.uint32, out=sums[1:])
    hashes = (sums[last] - sums[first]) * inverse_powers[first] * np.uint32(_HASH_BASE)
    return Shingles(hashes, owners)


def iterate_shingles(
    text: TokenizedText, documents: np.ndarray
) -> Iterator[tuple[np.ndarray, Shingles]]:
    """Yield consecutive batches of `documents`, each with its shingles."""
    if not len(documents):
        return
    starts, stops = text.get_spans(documents)
    batch_ids = np.minimum(stops - starts, MAX_COMPARED_TOKENS).cumsum() // _BATCH_SIZE
    for batch in np.split(np.arange(len(documents)), np.flatnonzero(np.diff(batch_ids)) + 1):
        yield documents[batch], hash_shingles(text, starts[batch], stops[batch])
        text.release_pages()


def iterate_document_ranges(text: TokenizedText) -> Iterator[np.ndarray]:
    """Yield the indices of all documents of `text`, in consecutive batches."""
    for start in range(0, len(text.hashes), _BATCH_SIZE):
        yield np.arange(start, min(start + _BATCH_SIZE, len(text.hashes)))
        text.release_pages()


def compute_sketches(text: TokenizedText, documents: np.ndarray) -> np.ndarray:
    """Return [documents, SKETCH_SIZE] hashes of evenly spaced shingles."""
    fractions, sketches = (np.arange(SKETCH_SIZE) + 0.5) / SKETCH_SIZE, []
    for _, shingles in iterate_shingles(text, documents):
        counts = np.bincount(shingles.owners)[:, None]
        first = counts.cumsum(axis=0) - counts
        sketches.append(shingles.hashes[first + (counts * fractions).astype(np.int64)])
    return np.concatenate(sketches)


def load_sketches(text: TokenizedText, documents: np.ndarray) -> np.ndarray:
    """Read the sketches of consecutive `documents`, or compute them if none are stored."""
    if not len(text.sketches):
        return compute_sketches(text, documents)
    stored = text.sketches[documents[0] * SKETCH_SIZE : (documents[-1] + 1) * SKETCH_SIZE]
    return stored.reshape(-1, SKETCH_SIZE)
