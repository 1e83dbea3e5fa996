"""Validation metrics, against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import matthews_corrcoef, roc_auc_score

from ernie_mt.tasks import metrics


@pytest.mark.parametrize(("class_count", "predicted_count"), [(2, 2), (5, 5), (3, 5), (3, 1)])
def test_matthews_matches_scikit_learn(class_count, predicted_count):
    rng = np.random.default_rng(0)
    targets = rng.integers(class_count, size=99)
    predictions = (targets + rng.binomial(3, 0.2, 99)) % predicted_count
    expected = matthews_corrcoef(targets, predictions)
    assert metrics.compute_matthews(targets, predictions) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(99,), (99, 4)])
def test_roc_auc_with_ties_matches_scikit_learn(shape):
    rng = np.random.default_rng(0)
    targets = rng.random(shape) < 0.3
    scores = targets + rng.integers(4, size=shape)
    assert metrics.compute_roc_auc(targets, scores) == pytest.approx(roc_auc_score(targets, scores))


def test_roc_auc_excludes_labels_with_one_class():
    targets, scores = np.array([[1, 0], [0, 0]], bool), np.array([[2, 1], [1, 2]])
    assert metrics.compute_roc_auc(targets, scores) == 1
    assert metrics.compute_roc_auc(targets[:, 1], scores[:, 1]) == 0.5
