"""Scans a corpus for documents that are similar to a set of query documents."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ernie_mt.corpus.store.shingles import (
    SKETCH_SIZE,
    Shingles,
    TokenizedText,
    concatenate_ranges,
    hash_shingles,
    iterate_document_ranges,
    iterate_shingles,
    load_sketches,
)

# A shingle of more queries than this is boilerplate. It yields no pairs, which bounds their number.
MAX_QUERIES_PER_SHINGLE = 32
MIN_SEGMENT_SIMILARITY = 0.7
_MIN_SKETCH_HITS = 3
_BITMAP_SHIFT = 8


class Matches(NamedTuple):
    """Parallel arrays with one entry for each similar pair."""

    queries: np.ndarray  # Indices into `ShingleIndex.documents`.
    documents: np.ndarray
    similarities: np.ndarray  # Jaccard, of the sets of shingles.

    def select_rows(self, selection: np.ndarray) -> "Matches":
        """Return the rows that the mask or indices `selection` select."""
        return Matches(*(column[selection] for column in self))


def concatenate_matches(batches: list[Matches]) -> Matches:
    """Return the pairs of all `batches`, of which there may be none."""
    empty = Matches(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
    return Matches(*map(np.concatenate, zip(empty, *batches, strict=True)))


def collect_shingles(text: TokenizedText, documents: np.ndarray) -> Shingles:
    """Return each document's distinct shingles, sorted by hash rather than by owner."""
    keys, offset = [], 0
    for batch, (hashes, owners) in iterate_shingles(text, documents):
        keys.append(_encode_keys(Shingles(hashes, owners + offset)))
        offset += len(batch)
    return _decode_distinct_keys(np.concatenate(keys))


class ShingleIndex:
    """An inverted index from shingles to the query `documents` of `text`."""

    def __init__(
        self, text: TokenizedText, documents: np.ndarray, ignored: np.ndarray | None = None
    ) -> None:
        """The shingle hashes in `ignored` are removed from every document before comparison."""
        self.text, self.documents, self._ignored = text, documents, ignored
        shingles = self._remove_ignored(collect_shingles(text, documents))
        self._postings = shingles.owners
        self._hashes, self._counts = np.unique(shingles.hashes, return_counts=True)
        self._starts = self._counts.cumsum() - self._counts
        boilerplate = shingles.select_rows(
            np.repeat(self._counts > MAX_QUERIES_PER_SHINGLE, self._counts)
        )
        self._boilerplate_keys = _encode_keys(boilerplate)
        self._sizes = np.bincount(shingles.owners, minlength=len(documents))
        self._boilerplate_sizes = np.bincount(boilerplate.owners, minlength=len(documents))
        self.is_mostly_boilerplate = 2 * self._boilerplate_sizes >= self._sizes
        self.is_active = self._sizes > 0  # A caller may clear entries during a scan.
        self._bitmap = np.zeros(1 << 32 - _BITMAP_SHIFT, bool)
        self._bitmap[self._hashes >> _BITMAP_SHIFT] = True

    def scan_corpus(self, text: TokenizedText, threshold: float) -> Iterator[Matches]:
        """Yield the pairs with a similarity of at least `threshold`, except exact copies.

        Pairs that share nothing but boilerplate are missed.
        """
        for documents in iterate_document_ranges(text):
            if not self.is_active.any():
                return
            if self._ignored is None:  # A sketch may consist of ignored shingles alone.
                documents = self._filter_by_sketch(text, documents)
            for batch, shingles in iterate_shingles(text, documents):
                distinct = self._remove_ignored(_decode_distinct_keys(_encode_keys(shingles)))
                matches = self._match_batch(batch, distinct, threshold)
                query_hashes = self.text.hashes[self.documents[matches.queries]]
                matches = matches.select_rows(text.hashes[matches.documents] != query_hashes)
                if text.has_records and self.text.has_records and len(matches.queries):
                    matches = matches.select_rows(self._compare_segments(text, matches))
                yield matches
                if not self.is_active.any():
                    return

    def _remove_ignored(self, shingles: Shingles) -> Shingles:
        if self._ignored is None:
            return shingles
        return shingles.select_rows(~np.isin(shingles.hashes, self._ignored))

    def _filter_by_sketch(self, text: TokenizedText, documents: np.ndarray) -> np.ndarray:
        """Keep the documents that may share _MIN_SKETCH_HITS of their sketch with one query."""
        sketches = load_sketches(text, documents)
        rows = np.flatnonzero(self._bitmap[sketches >> _BITMAP_SHIFT].sum(1) >= _MIN_SKETCH_HITS)
        samples = Shingles(sketches[rows].ravel(), np.repeat(np.arange(len(rows)), SKETCH_SIZE))
        owners, _, shared, boilerplate = self._count_shared(samples)
        boilerplate_sizes = np.bincount(boilerplate.owners, minlength=len(rows))
        is_kept = boilerplate_sizes >= _MIN_SKETCH_HITS
        is_kept[owners[shared + boilerplate_sizes[owners] >= _MIN_SKETCH_HITS]] = True
        return documents[rows[is_kept]]

    def _match_batch(self, batch: np.ndarray, shingles: Shingles, threshold: float) -> Matches:
        owners, queries, shared, boilerplate = self._count_shared(shingles)
        totals = np.bincount(shingles.owners)[owners] + self._sizes[queries]
        # Shared boilerplate is counted only for the pairs that it could lift to `threshold`.
        sizes = np.bincount(boilerplate.owners, minlength=len(batch))
        upper_bounds = shared + np.minimum(sizes[owners], self._boilerplate_sizes[queries])
        counts = sizes[owners] * (upper_bounds / (totals - upper_bounds) >= threshold)
        hashes = boilerplate.hashes[boilerplate.owners.argsort()]
        hashes = hashes[concatenate_ranges((sizes.cumsum() - sizes)[owners], counts)]
        pairs = np.repeat(np.arange(len(owners)), counts)
        present, _ = _search_sorted(
            self._boilerplate_keys, _encode_keys(Shingles(hashes, queries[pairs]))
        )
        shared += np.bincount(pairs[present], minlength=len(owners))
        matches = Matches(queries, batch[owners], shared / (totals - shared))
        return matches.select_rows(matches.similarities >= threshold)

    def _count_shared(
        self, shingles: Shingles
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Shingles]:
        """Return owner, query and shared shingle count by pair, and the uncounted boilerplate."""
        hits = shingles.select_rows(self._bitmap[shingles.hashes >> _BITMAP_SHIFT])
        present, slots = _search_sorted(self._hashes, hits.hashes)
        hits, is_boilerplate = (
            hits.select_rows(present),
            self._counts[slots] > MAX_QUERIES_PER_SHINGLE,
        )
        counts = self._counts[slots] * ~is_boilerplate
        queries = self._postings[concatenate_ranges(self._starts[slots], counts)]
        keys = np.repeat(hits.owners, counts) * len(self.documents) + queries
        pairs, shared = np.unique(keys[self.is_active[queries]], return_counts=True)
        owners, queries = np.divmod(pairs, len(self.documents))
        return owners, queries, shared, hits.select_rows(is_boilerplate)

    def _compare_segments(self, text: TokenizedText, matches: Matches) -> np.ndarray:
        """Return whether all segments of each pair are similar, so a shared premise is no match."""
        query_records = _collect_segments(self.text, self.documents[matches.queries])
        records = _collect_segments(text, matches.documents)
        return np.array(
            [
                len(query) == len(record)
                and all(
                    len(left & right) >= MIN_SEGMENT_SIMILARITY * len(left | right)
                    for left, right in zip(query, record, strict=True)
                )
                for query, record in zip(query_records, records, strict=True)
            ]
        )


def _search_sorted(table: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the `values` in the sorted `table`, return their indices in each of the two."""
    slots = table.searchsorted(values)
    present = np.flatnonzero(table.take(slots, mode="clip") == values)
    return present, slots[present]


def _collect_segments(text: TokenizedText, records: np.ndarray) -> list[list[set[int]]]:
    """Return the shingles of each segment of each record."""
    distinct, inverse = np.unique(records, return_inverse=True)
    counts = text.documents[distinct + 1] - text.documents[distinct]
    segments = concatenate_ranges(text.documents[distinct], counts)
    hashes, owners = hash_shingles(text, text.sentences[segments], text.sentences[segments + 1])
    sets = [set(part.tolist()) for part in np.split(hashes, np.flatnonzero(np.diff(owners)) + 1)]
    by_record = [sets[end - size : end] for end, size in zip(counts.cumsum(), counts, strict=True)]
    return [by_record[index] for index in inverse]


def _encode_keys(shingles: Shingles) -> np.ndarray:
    return shingles.hashes.astype(np.uint64) << 32 | shingles.owners.astype(np.uint64)


def _decode_distinct_keys(keys: np.ndarray) -> Shingles:
    keys.sort()
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    return Shingles((keys >> 32).astype(np.uint32), keys.astype(np.uint32).astype(np.int64))
