"""Aggregates the metrics of many micro-batches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

from ernie_mt.batching.collator import MicroBatch
from ernie_mt.tasks import TaskGroup


class MetricAccumulator:
    """Weighted means of the micro-batches' metrics."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    @classmethod
    def merge(cls, parts: Iterable["MetricAccumulator"]) -> Self:
        """Return an accumulator of the micro-batches of all `parts`."""
        merged = cls()
        for part in parts:
            for name, total in part._sums.items():
                merged._sums[name] += total
                merged._weights[name] += part._weights[name]
        return merged

    @property
    def is_empty(self) -> bool:
        return not self._sums

    def add(
        self,
        batch: MicroBatch,
        metrics: Mapping[str, float],
        loss_factors: Mapping[str, float] | None = None,
    ) -> None:
        """Add `batch`'s `metrics`; each head's by its `loss_factors`, or else its label count."""
        self._add_value("loss", metrics["loss"], 1)
        task_name = batch.spec.task_name
        for term, count in batch.label_counts.items():
            weight = loss_factors[term] if loss_factors else count
            prefix = term.removesuffix("loss")
            for name, value in metrics.items():
                if name.startswith(prefix) and "/" not in name.removeprefix(prefix):
                    self._add_value(name, value, weight)
            # A task without a head reports masked LM's metrics.
            if term == "lm_loss" and f"{task_name}/loss" not in metrics:
                self._add_value(f"{task_name}/loss", metrics["lm_loss"], weight)
                self._add_value(f"{task_name}/acc", metrics["lm_acc"], weight)

    def compute_means(self) -> dict[str, float]:
        """Return the means by name. Without labels, a shared loss is 0 and a task is omitted."""
        means = {name: total / self._weights[name] for name, total in self._sums.items()}
        return {"loss": 0.0, "lm_loss": 0.0, "contrastive_loss": 0.0} | means

    def _add_value(self, name: str, value: float, weight: float) -> None:
        if weight:
            self._sums[name] += value * weight
            self._weights[name] += weight


class MajorityBaseline:
    """Each task's accuracy when predicting the most frequent class of each stratum."""

    def __init__(self, group: TaskGroup) -> None:
        self._heads = {group.names[task_id]: head for task_id, head in group.task_heads.items()}
        self._class_weights: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
        self._label_counts: Counter[str] = Counter()

    def add(self, batch: MicroBatch) -> None:
        """Count the classes of `batch`'s labels; for a task without a head, its masked tokens."""
        feeds, task_name = batch.feeds, batch.spec.task_name
        if task_name not in self._heads and (weight_sum := batch.label_counts.get("lm_loss")):
            weights = (feeds["mask_weight"].astype(float) * weight_sum).tolist()  # As in lm_acc.
            for token, weight in zip(feeds["mask_label"].tolist(), weights, strict=True):
                self._class_weights[task_name][0, token] += weight
            self._label_counts[task_name] += batch.masked
        for name, head in self._heads.items():
            if counts := head.count_classes(batch.examples, feeds):
                self._class_weights[name].update(counts)
                self._label_counts[name] += counts.total()

    def compute_metrics(self) -> dict[str, float]:
        """Return each task's `chance`, the baseline's accuracy, and `count`, its label count."""
        metrics: dict[str, float] = {}
        for name, weights in self._class_weights.items():
            majorities: dict[int, float] = defaultdict(float)
            for (stratum, _), weight in weights.items():
                majorities[stratum] = max(majorities[stratum], weight)
            metrics[f"{name}/chance"] = sum(majorities.values()) / weights.total()
            metrics[f"{name}/count"] = self._label_counts[name]
        return metrics
