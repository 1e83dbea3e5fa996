"""Chooses the validation documents, and the near-duplicates to exclude from training.

docs/held_out.md states the rules.
"""

from typing import NamedTuple

import numpy as np

from ernie_mt.corpus.store.shingles import TokenizedText
from ernie_mt.corpus.store.similarity import (
    MIN_SEGMENT_SIMILARITY,
    Matches,
    ShingleIndex,
    collect_shingles,
    concatenate_matches,
)

MAX_CANDIDATES = 500
MIN_SIMILARITY = 0.5
MIN_TEMPLATE_SIMILARITY = 0.25  # With the template's shingles removed.
HIGH_SIMILARITY = 0.8
SMALL_GROUP_SIZE = 4
MAX_GROUP_SIZE = 1000
MAX_NEAR_DUPLICATES = 10_000  # Of a corpus's own validation documents.
_TEMPLATE_SAMPLE_SIZE = 1000
_SCAN_SIZE = 1 << 20

Group = dict[int, float]  # A query's similar documents, each with its similarity.


class Split(NamedTuple):
    """Sorted document indices."""

    validation: np.ndarray
    held_out: np.ndarray  # `validation` and its near-duplicates.


def select_candidates(hashes: np.ndarray) -> np.ndarray:
    """Return the 5% of distinct documents with the lowest hashes, with all their copies.

    Models record only whether these were held out, so validation must remain a subset of them.
    """
    starts = range(0, len(hashes), _SCAN_SIZE)
    lowest = hashes[:0]
    for start in starts:
        lowest = np.union1d(lowest, hashes[start : start + _SCAN_SIZE])[: 20 * MAX_CANDIDATES]
    # Two where the corpus can spare them: a pair task needs a second document.
    count = max(len(lowest) // 20, min(len(lowest) // 4, 2))
    if count == 0:
        return np.zeros(0, np.int64)
    limit = lowest[count]
    return np.concatenate(
        [start + np.flatnonzero(hashes[start : start + _SCAN_SIZE] < limit) for start in starts]
    )


def compute_split(text: TokenizedText, candidates: np.ndarray) -> Split:
    """Choose validation documents among `candidates`, none with a near-duplicate in training."""
    if not len(candidates):
        return Split(candidates, candidates)
    if text.has_records:  # Omitting some labelled rows would bias the metrics.
        near_duplicates = find_near_duplicates(text, text, candidates)
    elif split := _split_by_groups(text, candidates):
        return split
    else:
        matches = _match_within_template(text, text, _drop_copies(text, candidates))
        near_duplicates = np.array(matches, np.int64)
    limit = max(len(text.hashes) // 2 - len(candidates), 0)
    near_duplicates = near_duplicates[~np.isin(near_duplicates, candidates)][:limit]
    return Split(candidates, np.union1d(candidates, near_duplicates))


def find_near_duplicates(
    text: TokenizedText, query_text: TokenizedText, queries: np.ndarray
) -> np.ndarray:
    """Return the documents of `text` that nearly duplicate `queries`, the most similar first."""
    queries = _drop_copies(query_text, queries)
    groups, limit = _find_groups(text, query_text, queries), len(text.hashes) // 3
    similarities: Group = {}
    templated = set(queries.tolist())
    for query, group in groups.items():
        added_count = sum(document not in similarities for document in group)
        if len(group) <= SMALL_GROUP_SIZE or len(similarities) + added_count <= limit:
            similarities |= group
            templated.remove(query)
    documents = sorted(similarities, key=similarities.__getitem__, reverse=True)
    if templated:
        documents += _match_within_template(text, query_text, np.array(sorted(templated)))[:limit]
    return np.array(list(dict.fromkeys(documents)), np.int64)


def _split_by_groups(text: TokenizedText, candidates: np.ndarray) -> Split | None:
    """Hold out whole groups, smallest first. Return None if the corpus is one template."""
    queries = _drop_copies(text, candidates)
    document_count = len(text.hashes)
    groups = _find_groups(text, text, queries)
    groups = {query: group for query, group in groups.items() if len(group) <= document_count // 3}
    validation: list[int] = []
    near_duplicates: set[int] = set()
    for query, group in _drop_chains(text, groups).items():
        limit = document_count // (3 if len(validation) < 2 else 5)
        added = group.keys() - near_duplicates
        if not added or len(near_duplicates) + len(added) <= min(limit, MAX_NEAR_DUPLICATES):
            validation.append(query)
            near_duplicates |= added
    if len(validation) < (2 if len(queries) > 2 else 1):
        return None
    copies = candidates[np.isin(text.hashes[candidates], text.hashes[np.array(validation)])]
    return Split(copies, np.union1d(copies, np.fromiter(near_duplicates, np.int64)))


def _drop_chains(text: TokenizedText, groups: dict[int, Group]) -> dict[int, Group]:
    """Drop each group with a distant document that is also similar to one outside the group."""
    distant = {
        query: [document for document, similarity in group.items() if similarity < HIGH_SIMILARITY]
        for query, group in groups.items()
    }
    neighbours = sorted(set().union(*distant.values()))[:MAX_NEAR_DUPLICATES]
    if not neighbours:
        return groups
    neighbour_groups = _find_groups(text, text, np.array(neighbours))

    def is_closed(query: int) -> bool:
        return all(
            neighbour in neighbour_groups
            and all(
                other in groups[query] or text.hashes.item(other) == text.hashes.item(query)
                for other in neighbour_groups[neighbour]
            )
            for neighbour in distant[query]
        )

    return {query: group for query, group in groups.items() if is_closed(query)}


def _find_groups(
    text: TokenizedText, query_text: TokenizedText, queries: np.ndarray
) -> dict[int, Group]:
    """Return each query's group, smallest first, omitting boilerplate and oversized groups."""
    index = ShingleIndex(query_text, queries)
    index.is_active &= ~index.is_mostly_boilerplate
    has_records = text.has_records or query_text.has_records
    threshold = MIN_SEGMENT_SIMILARITY if has_records else MIN_SIMILARITY
    groups: list[Group] = [{} for _ in queries]
    for matches in index.scan_corpus(text, threshold):
        for query, document, similarity in zip(*map(np.ndarray.tolist, matches), strict=True):
            groups[query][document] = similarity
            if len(groups[query]) > MAX_GROUP_SIZE:
                index.is_active[query] = False
    order = sorted(np.flatnonzero(index.is_active).tolist(), key=lambda query: len(groups[query]))
    return {queries.item(query): groups[query] for query in order}


def _match_within_template(
    text: TokenizedText, query_text: TokenizedText, queries: np.ndarray
) -> list[int]:
    """Return the documents that share the queries' rare shingles, the most similar first."""
    size = min(len(text.hashes), _TEMPLATE_SAMPLE_SIZE)
    # Unlike a stride, a multiplicative hash does not alias with a periodic document order.
    sample = _drop_copies(text, np.unique(np.arange(size) * 2_654_435_761 % len(text.hashes)))
    hashes, counts = np.unique(collect_shingles(text, sample).hashes, return_counts=True)
    index = ShingleIndex(query_text, queries, hashes[counts > np.clip(len(sample) // 3, 2, 10)])
    nearest = concatenate_matches([])
    for matches in index.scan_corpus(text, MIN_TEMPLATE_SIMILARITY):
        nearest = _keep_nearest(concatenate_matches([nearest, matches]))
    documents = nearest.documents[np.argsort(-nearest.similarities, kind="stable")]
    return list(dict.fromkeys(documents.tolist()))


def _keep_nearest(matches: Matches) -> Matches:
    """Keep each query's SMALL_GROUP_SIZE best matches, and those of HIGH_SIMILARITY."""
    matches = matches.select_rows(np.lexsort((-matches.similarities, matches.queries)))
    match_ranks = np.arange(len(matches.queries)) - matches.queries.searchsorted(matches.queries)
    limits = np.where(matches.similarities >= HIGH_SIMILARITY, MAX_GROUP_SIZE, SMALL_GROUP_SIZE)
    return matches.select_rows(match_ranks < limits)


def _drop_copies(text: TokenizedText, documents: np.ndarray) -> np.ndarray:
    return np.sort(documents[np.unique(text.hashes[documents], return_index=True)[1]])
