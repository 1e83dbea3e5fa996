"""Checks for label leakage: a classifier on segment lengths alone, against a majority baseline.

python benchmarks/shortcuts.py CORPUS
"""

import random
import sys

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.corpus.documents import Documents, split_documents
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import Example, load_task_group

TASK_NAMES = ["sentence_distance", "sentence_order", "sentence_reordering", "ir_relevance"]
EXAMPLE_COUNT, MAX_SEGMENTS = 30_000, 4


def sample_examples(
    task_name: str, documents: Documents, max_seq_len: int, count: int
) -> list[Example]:
    """Sample `count` examples of the task."""
    [task] = load_task_group([{"task_name": task_name}]).tasks
    sampler = ExampleSampler(task, documents, max_seq_len, 0)
    return sampler.take_examples(count * max_seq_len, count, random.Random(0))


def compute_accuracies(train: list[Example], test: list[Example]) -> tuple[float, float]:
    """Return the test accuracy of the classifier, and of the majority label by segment count."""
    (train_x, train_y), (test_x, test_y) = extract_features(train), extract_features(test)
    model = ExtraTreesClassifier(50, min_samples_leaf=20, max_features=None, random_state=0)
    segment_counts = train_x[:, 0]
    majority_labels = {
        count: np.bincount(train_y[segment_counts == count]).argmax()
        for count in set(segment_counts)
    }
    baseline = np.mean([majority_labels.get(count) for count in test_x[:, 0]] == test_y)
    return model.fit(train_x, train_y).score(test_x, test_y), float(baseline)


def measure_leakage(
    task_name: str, corpus: Corpus, max_seq_len: int, count: int
) -> tuple[float, float]:
    """Return both accuracies, after fitting on half of the documents and testing on the rest."""
    halves = split_documents(corpus, np.arange(len(corpus) // 2))
    return compute_accuracies(
        *(sample_examples(task_name, half, max_seq_len, count) for half in halves)
    )


def extract_features(examples: list[Example]) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and the labels. The segment lengths determine the segment ids."""
    rows = []
    for example in examples:
        lengths = [stop - start for start, stop in example.segments]
        padded = lengths + [0] * (MAX_SEGMENTS - len(lengths))
        rows.append([len(lengths), sum(lengths), *padded, *np.diff(padded), *np.argsort(padded)])
    return np.array(rows), np.array([example.label for example in examples])


def main() -> None:
    corpus = Corpus(sys.argv[1])
    print("task                 length  classifier  baseline")
    for task_name in TASK_NAMES:
        for max_seq_len in (128, 512):
            accuracy, baseline = measure_leakage(task_name, corpus, max_seq_len, EXAMPLE_COUNT)
            print(f"{task_name:20} {max_seq_len:6} {accuracy:11.1%} {baseline:9.1%}")


if __name__ == "__main__":
    main()
