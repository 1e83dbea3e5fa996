"""Computes validation metrics. Examples and masks depend only on the data and `max_seq_len`."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ernie_mt.backend.session import Session
from ernie_mt.batching.collator import MicroBatch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import TaskMixtures, build_next_batch
from ernie_mt.batching.prefetch import prefetch
from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.batching.schedule import get_min_batch_size
from ernie_mt.checkpoint.model_directory import ModelInfo
from ernie_mt.corpus.documents import Mixture
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.graph.eval_program import EvalProgram, Metrics
from ernie_mt.tasks import Example, Task, TaskHead, TaskSpec, load_task_group
from ernie_mt.tasks.group import build_task
from ernie_mt.tasks.heads.base import compute_total_loss
from ernie_mt.tasks.retrieval import RetrievalHead
from ernie_mt.training.metrics import MajorityBaseline, MetricAccumulator
from ernie_mt.training.passage_collection import PassageCollection
from ernie_mt.utils.errors import PluginError
from ernie_mt.utils.files import DEFAULT_ENCODING
from ernie_mt.utils.iteration import batch_by_size

logger = logging.getLogger(__name__)

SEED = 0
MASK_RATE = 0.15
MIN_BATCH_SIZE = 2048
PLAIN_MLM = TaskSpec(task_name="mlm", prob=1.0)
_PLAIN_MASKING = {"lm_weight": 1.0, "whole_word_prob": 0.0, "whole_span_prob": 0.0}


class EvalPass(NamedTuple):
    """One task's pass over its validation data."""

    task: Task
    task_id: int
    mixture: Mixture

    @property
    def scored_head(self) -> TaskHead | None:
        """The task's head, if this pass computes its `metric_names`."""
        head = self.task.head
        return head if head and head.metric_names and not self.task.spec.lm_weight else None


class Evaluator:
    """Validates the model whose weights are in `session`. Calling it is a collective.

    Args:
        mixtures: The validation data of the tasks to validate, by name.
        text: The data for `lm_loss`. If it is empty, a task's records are used.
        max_tokens: For each task. A labelled file is always read in full.
        encoding: Of retrieval's passage collection.

    Attributes:
        has_data: Whether there is enough data to validate on.
    """

    def __init__(
        self,
        session: Session,
        info: ModelInfo,
        mixtures: TaskMixtures,
        text: Mixture,
        max_tokens: int,
        encoding: str = DEFAULT_ENCODING,
        fixed_shapes: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.max_tokens, self.process_group = max_tokens, process_group or ProcessGroup()
        self.group = group = load_task_group(info.task_group)
        batch_size = max(
            MIN_BATCH_SIZE, 4 * info.max_seq_len, get_min_batch_size(group, info.max_seq_len)
        )
        self.feed_schema = FeedSchema.from_config(
            info.network, group, info.max_seq_len, batch_size, MASK_RATE, fixed_shapes
        )
        self.eval_program = EvalProgram(session, info.network, self.feed_schema)

        passes = [
            EvalPass(_build_validation_task(task, i), i, mixtures.get(group.names[i], []))
            for i, task in group.sampled_tasks.items()
        ]
        for task, _, mixture in passes:
            for documents, _ in mixture:
                self.feed_schema.check_corpus(documents.corpus)
                task.check(documents)
        self._collections = {
            task_id: PassageCollection(
                task.head,
                mixture[0].documents.corpus.tokenizer,
                encoding,
                self.eval_program,
                self.feed_schema,
                self.process_group,
            )
            for task, task_id, mixture in passes
            if isinstance(task.head, RetrievalHead) and task.options.passages and mixture
        }
        self.lm_pass = EvalPass(build_task(PLAIN_MLM), info.task_id, text)
        if not text:
            task, task_id, mixture = max(
                passes, key=lambda item: (bool(item.mixture), item.task_id == info.task_id)
            )
            spec = task.spec.model_copy(update=_PLAIN_MASKING | {"contrastive": False})
            self.lm_pass = EvalPass(build_task(spec, task_id), task_id, mixture)
        first_batch = next(self._iterate_batches(self.lm_pass), None)
        self.has_data = first_batch is not None and (first_batch.masked > 0 or not group.has_lm)

        self.passes = []
        for eval_pass in passes if self.has_data else []:
            if next(self._iterate_batches(eval_pass), None):
                self.passes.append(eval_pass)
            elif (name := eval_pass.task.spec.task_name) in mixtures:
                logger.warning(
                    f"{name} is not validated: its held-out data must have {eval_pass.task.needs}"
                )

    def __call__(self) -> Metrics:
        """Return the losses, each head's metrics, and the majority baselines."""
        accumulators, baseline = [], MajorityBaseline(self.group)
        lm_metrics: Metrics = {}
        head_metrics: Metrics = {}
        total_loss = contrastive_loss = contrastive_weight = 0.0
        for eval_pass in self.passes:
            accumulator, metrics = self._run_pass(eval_pass, baseline)
            accumulators.append(accumulator)
            head_metrics |= metrics
            means = self._compute_means(eval_pass, accumulator)
            if self._is_lm_pass(eval_pass):
                lm_metrics = means
            weight = self.group.task_weights[eval_pass.task_id]
            total_loss += weight * means["loss"]
            contrastive_loss += weight * means["contrastive_loss"]
            contrastive_weight += weight * eval_pass.task.spec.contrastive
        if self.group.has_lm and not lm_metrics:
            accumulator, _ = self._run_pass(self.lm_pass, MajorityBaseline(self.group))
            lm_metrics = self._compute_means(self.lm_pass, accumulator)
        means = MetricAccumulator.merge(accumulators).compute_means()
        return {
            "loss": total_loss if self.passes else lm_metrics.get("loss", 0.0),
            **{name: lm_metrics[name] for name in ("lm_loss", "lm_acc") if self.group.has_lm},
            "contrastive_loss": contrastive_loss / (contrastive_weight or 1),
            **{name: value for name, value in means.items() if "/" in name},
            **head_metrics,
            **baseline.compute_metrics(),
        }

    @property
    def lm_token_count(self) -> int:
        """The size of the data that `lm_loss` is measured on."""
        return sum(documents.token_count for documents, _ in self.lm_pass.mixture)

    def list_metric_names(self) -> list[str]:
        """Return the names of the metrics by which checkpoints can be ranked."""
        names = ["loss", *["lm_loss", "lm_acc"] * self.group.has_lm]
        tasks = [eval_pass.task.spec.task_name for eval_pass in self.passes]
        tasks += [self.group.names[task_id] for task_id in self.group.auxiliary_ids]
        names += [
            name for name in self.eval_program.model.metrics if name.partition("/")[0] in tasks
        ]
        for head in filter(None, (eval_pass.scored_head for eval_pass in self.passes)):
            names += [head.prefix + name for name in head.metric_names]
        return names

    def _is_lm_pass(self, eval_pass: EvalPass) -> bool:
        """Whether its examples and masks are those of `lm_pass`, which then need not run."""
        spec = eval_pass.task.spec.model_copy(update={"prob": 1.0, "stages": None})
        return (spec, *eval_pass[1:]) == (self.lm_pass.task.spec, *self.lm_pass[1:])

    def _run_pass(
        self, eval_pass: EvalPass, baseline: MajorityBaseline
    ) -> tuple[MetricAccumulator, Metrics]:
        """Return the graph's metrics and the head's. Ranks run the micro-batches round-robin."""
        accumulator, rank_info = MetricAccumulator(), self.process_group.rank_info
        head, task_name = eval_pass.scored_head, eval_pass.task.spec.task_name
        results: list[tuple[Sequence[Example], np.ndarray]] = []
        worker_count = rank_info.world_size * len(self.eval_program.session_pool)
        chunks = batch_by_size(self._iterate_batches(eval_pass), lambda _: 1, worker_count)
        for batches in prefetch(chunks):
            for batch in batches:
                baseline.add(batch)
            local_batches = batches[rank_info.rank :: rank_info.world_size]
            fetched = self.eval_program(
                (batch.feeds for batch in local_batches), task_name if head else None
            )
            for batch, (metrics, outputs) in zip(local_batches, fetched, strict=True):
                accumulator.add(batch, metrics)
                if head:
                    rows = head.select_output_rows(batch.examples, batch.feeds)
                    results.append((batch.examples, head.reduce_outputs(outputs[0][rows])))
        gathered = self.process_group.all_gather((accumulator, results))
        accumulator = MetricAccumulator.merge(part for part, _ in gathered)
        if not head:
            return accumulator, {}
        results = [result for _, part in gathered for result in part]
        compute_metrics = head.compute_metrics
        if isinstance(head, RetrievalHead) and (collection := self._collections.get(head.task_id)):
            search = collection.count_better_passages
            compute_metrics = partial(head.compute_metrics, search_collection=search)
        head_metrics = compute_metrics(
            [example for examples, _ in results for example in examples],
            np.concatenate([predictions for _, predictions in results]),
            eval_pass.mixture[0].documents if len(eval_pass.mixture) == 1 else None,
        )
        metrics = {head.prefix + name: float(value) for name, value in head_metrics.items()}
        for name in head.metric_names:
            if head.prefix + name not in metrics | self.eval_program.model.metrics:
                raise PluginError(f"the head of {task_name} lists {name}, but does not compute it")
        return accumulator, metrics

    def _compute_means(self, eval_pass: EvalPass, accumulator: MetricAccumulator) -> Metrics:
        """The total loss is formed from the means, as each term has its own label count."""
        means = accumulator.compute_means()
        weights = defaultdict(lambda: 1.0, lm_weight=eval_pass.task.spec.lm_weight)
        loss, _ = compute_total_loss(self.group.heads, defaultdict(float, means), weights)
        return means | {"loss": loss}

    def _iterate_batches(self, eval_pass: EvalPass) -> Iterator[MicroBatch]:
        (task, task_id, mixture), schema = eval_pass, self.feed_schema
        for documents, weight in mixture:
            sampler = ExampleSampler(
                task,
                documents,
                schema.max_seq_len,
                SEED,
                one_epoch=True,
                separator_count=schema.separator_count,
            )
            rng = random.Random(SEED)
            token_budget = self.max_tokens * weight / sum(source.weight for source in mixture)
            if task.head and task.head.metric_names and task.spec.table:
                token_budget = math.inf
            while token_budget > 0 and (
                batch := build_next_batch(sampler, task_id, schema, rng, self.group.auxiliary_ids)
            ):
                token_budget -= batch.tokens
                yield batch


def _build_validation_task(task: Task, task_id: int) -> Task:
    """A head with `metric_names` is validated on unmasked text, which is what `predict` gets."""
    if not (task.head and task.head.metric_names):
        return task
    return build_task(task.spec.model_copy(update={"lm_weight": 0.0, "loss_weight": 1.0}), task_id)
