"""Validation metrics: F1, correlations, ROC AUC and search ranks."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

# BIO, BIOES, BILOU and BMES tags.
_SPAN_TAG = re.compile(r"([BIMELSU])(?:[-_](.+))?")
_MAX_SCORES_PER_CHUNK = 1 << 24


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return float64 probabilities over the last axis of `logits`."""
    exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the float64 probability of each of `logits`."""
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def compute_macro_f1(targets: np.ndarray, predictions: np.ndarray) -> float:
    """Return the mean F1 over the classes that occur in [rows] `targets` or `predictions`."""
    occurrences = np.bincount(np.concatenate([targets, predictions]))
    true_positives = np.bincount(targets[targets == predictions], minlength=len(occurrences))
    return float(np.mean(2 * true_positives[occurrences > 0] / occurrences[occurrences > 0]))


def compute_matthews(targets: np.ndarray, predictions: np.ndarray) -> float:
    """Return the Matthews correlation of two [rows] arrays of classes; 0 if either is constant."""
    class_count = max(targets.max(), predictions.max()) + 1
    target_rates, predicted_rates = (
        np.bincount(classes, minlength=class_count) / len(classes)
        for classes in (targets, predictions)
    )
    covariance = np.mean(targets == predictions) - target_rates @ predicted_rates
    variances = (1 - target_rates @ target_rates) * (1 - predicted_rates @ predicted_rates)
    return float(covariance / np.sqrt(variances)) if variances else 0.0


def compute_roc_auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean ROC AUC of the columns of two [rows] or [rows, labels] arrays.

    Columns without both positives and negatives are excluded. If all are, the result is 0.5.
    """
    areas = []
    for mask, column in zip(np.atleast_2d(is_positive.T), np.atleast_2d(scores.T), strict=True):
        if 0 < (count := mask.sum()) < len(mask):
            areas.append((_compute_ranks(column)[mask].mean() - count / 2) / (len(mask) - count))
    return float(np.mean(areas or 0.5))


def is_span_tag(name: str) -> bool:
    """Whether `name` is O, or a tag of the BIO, BIOES, BILOU or BMES scheme."""
    return name == "O" or bool(_SPAN_TAG.fullmatch(name))


def compute_tag_f1(
    targets: np.ndarray, predictions: np.ndarray, sentences: np.ndarray, names: Sequence[str]
) -> float:
    """Return the entity F1 as CoNLL computes it or, if the tags mark no spans, the macro F1.

    The arrays are [words]: `targets` and `predictions` index `names`, and `sentences` has ids.
    """
    if not all(map(is_span_tag, names)):
        return compute_macro_f1(targets, predictions)
    matches = [_SPAN_TAG.fullmatch(name) for name in names]
    prefixes = np.array([match[1] if match else "O" for match in matches])
    types = np.array([match[2] or "" if match else "" for match in matches])
    expected, actual = (
        _extract_entities(prefixes[tags], types[tags], sentences) for tags in (targets, predictions)
    )
    return 2 * len(expected & actual) / max(len(expected) + len(actual), 1)


def _extract_entities(
    prefixes: np.ndarray, types: np.ndarray, sentences: np.ndarray
) -> set[tuple[int, int, str]]:
    """Return each entity's first word, last word and type."""
    continues = np.isin(prefixes[:-1], [*"BIM"]) & np.isin(prefixes[1:], [*"IMEL"])
    continues &= (types[:-1] == types[1:]) & (sentences[:-1] == sentences[1:])
    starts = np.flatnonzero((prefixes != "O") & np.r_[True, ~continues])
    ends = np.flatnonzero((prefixes != "O") & np.r_[~continues, True])
    return set(zip(starts.tolist(), ends.tolist(), types[starts].tolist(), strict=True))


def compute_pearson(targets: np.ndarray, predictions: np.ndarray) -> float:
    """Return the correlation of two [rows] arrays, or 0 if either is constant."""
    is_defined = np.ptp(targets) and np.ptp(predictions)
    return float(np.corrcoef(targets, predictions)[0, 1]) if is_defined else 0.0


def compute_spearman(targets: np.ndarray, predictions: np.ndarray) -> float:
    """Return the rank correlation of two [rows] arrays. Ties get their mean rank."""
    return compute_pearson(_compute_ranks(targets), _compute_ranks(predictions))


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return [rows] ranks from 0.5 up. Ties get their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[inverse]


def compute_search_ranks(
    queries: np.ndarray, passages: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return [queries] ranks of the target passages, from 1. A target is last among its ties.

    `queries` and `passages` are [count, hidden], and [queries] `targets` index `passages`.
    """
    chunks, chunk_size = [], max(_MAX_SCORES_PER_CHUNK // len(passages), 1)
    for start in range(0, len(queries), chunk_size):
        scores = queries[start : start + chunk_size] @ passages.T
        target_scores = np.take_along_axis(scores, targets[start : start + chunk_size, None], 1)
        chunks.append(len(passages) - (scores < target_scores).sum(axis=1))
    return np.concatenate(chunks)


def compute_ndcg(
    target_ranks: np.ndarray, query_ids: np.ndarray, passage_ids: np.ndarray, cutoff: int
) -> float:
    """Return the mean nDCG of the distinct queries. Each of the [rows] is a relevant passage."""
    rows = np.unique(np.column_stack([query_ids, passage_ids]), axis=0, return_index=True)[1]
    groups = np.unique(query_ids[rows], return_inverse=True)[1]
    gains = np.bincount(groups, (target_ranks[rows] <= cutoff) / np.log2(1 + target_ranks[rows]))
    ideal_gains = np.cumsum(1 / np.log2(2 + np.arange(cutoff)))
    return float(np.mean(gains / ideal_gains[np.bincount(groups).clip(max=cutoff) - 1]))


def compute_group_ranks(
    is_relevant: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return the rank, from 1, of each group's best relevant row, which is last among its ties.

    The arrays are [rows]. A group whose rows are all relevant, or all irrelevant, has no rank.
    """
    group_ids = np.unique(groups, return_inverse=True)[1]
    best_scores = np.full(group_ids.max() + 1, -np.inf)
    np.maximum.at(best_scores, group_ids[is_relevant], scores[is_relevant])
    outranks = ~is_relevant & (scores >= best_scores[group_ids])
    relevant_counts = np.bincount(group_ids, is_relevant)
    is_ranked = (relevant_counts > 0) & (relevant_counts < np.bincount(group_ids))
    return 1 + np.bincount(group_ids, outranks)[is_ranked]


def assign_unique_ids(texts: Iterable[np.ndarray]) -> np.ndarray:
    """Return [texts] ids in order of first occurrence. Equal token sequences share an id."""
    ids: dict[bytes, int] = {}
    return np.array([ids.setdefault(tokens.tobytes(), len(ids)) for tokens in texts])
