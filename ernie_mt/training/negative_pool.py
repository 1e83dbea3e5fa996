"""Computes retrieval's loss over all micro-batches and ranks of a step, before its backward pass.

A first forward pass gives every text's vector. The loss's gradient by those vectors then becomes a
feed of each micro-batch, so only one micro-batch's activations exist at a time.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import paddle

from ernie_mt.backend.ops import Value
from ernie_mt.backend.session import Session
from ernie_mt.batching.collator import MicroBatch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.nn.losses import compute_contrastive_loss
from ernie_mt.tasks.heads.pair import QUERY, build_pair_masks, list_roles
from ernie_mt.training.accumulator import GradientAccumulator

MAX_SCORES_PER_CHUNK = 1 << 22


class EncodedBatch(NamedTuple):
    """The texts of one micro-batch. `key` is its rank, and its index on that rank."""

    key: tuple[int, int]
    task_name: str
    vectors: np.ndarray  # [texts, hidden]
    hashes: np.ndarray  # [texts]
    roles: np.ndarray  # [texts]


class NegativePool:
    """Fills the feeds `pair_gradient` and `pair_loss` of `feed_schema`."""

    def __init__(
        self,
        session: Session,
        accumulator: GradientAccumulator,
        feed_schema: FeedSchema,
        process_group: ProcessGroup,
    ) -> None:
        self._session, self._accumulator = session, accumulator
        self._all_gather, self._rank = process_group.all_gather, process_group.rank_info.rank
        self._vector_size = feed_schema.pooled_vector_size
        group = feed_schema.task_group
        self._temperatures = {group.names[i]: group.tasks[i].temperature for i in group.pair_tasks}
        self._get_program = cache(self._build_program)

    def add_gradients(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """Return this rank's `batches` of a step with those feeds. This is a collective."""
        local = [
            self._encode_batch(batch, index)
            for index, batch in enumerate(batches)
            if batch.spec.task_name in self._temperatures
        ]
        # In the order of the data shards, so that the sums do not depend on the world size.
        gathered = sorted(
            (part for parts in self._all_gather(local) for part in parts),
            key=lambda part: part.key[::-1],
        )
        results = list(batches)
        for task_name in dict.fromkeys(part.task_name for part in local):
            parts = [part for part in gathered if part.task_name == task_name]
            loss, gradients = self._compute_loss(parts, self._temperatures[task_name])
            pair_count = sum(np.sum(part.roles == QUERY) for part in parts)
            for ((rank, index), *_), gradient in zip(parts, gradients, strict=True):
                if rank == self._rank:
                    # The label weighting multiplies by the micro-batch's fraction of the pairs.
                    scale = pair_count / len(batches[index].examples)
                    results[index] = _set_feeds(batches[index], loss, gradient * scale)
        return results

    def _encode_batch(self, batch: MicroBatch, index: int) -> EncodedBatch:
        task_name, roles = batch.spec.task_name, list_roles(batch.examples)
        vectors = self._accumulator.compute_outputs(batch.feeds, task_name)[: len(roles)]
        hashes = batch.feeds["pair_hashes"][: len(roles)]
        return EncodedBatch((self._rank, index), task_name, vectors, hashes, roles)

    def _compute_loss(
        self, parts: list[EncodedBatch], temperature: float
    ) -> tuple[float, list[np.ndarray]]:
        """Return the loss, and its [texts, hidden] gradient for each of `parts`."""
        vectors, hashes, roles = map(
            np.concatenate, zip(*(part[2:] for part in parts), strict=True)
        )
        program, fetches = self._get_program(temperature)
        loss, gradient = 0.0, np.zeros_like(vectors)
        chunk_size = max(MAX_SCORES_PER_CHUNK // len(roles), 1)
        for start in range(0, len(roles), chunk_size):
            rows = slice(start, start + chunk_size)
            candidates, positives = build_pair_masks(hashes, roles, rows)
            feeds = {
                "pooled_vectors": vectors,
                "pooled_rows": np.arange(len(roles))[rows],
                "pooled_candidates": candidates.astype(np.float32),
                "pooled_positives": positives.astype(np.float32),
            }
            chunk_loss, chunk_gradient = self._session.run_program(program, feeds, fetches)
            weight = float(positives.sum() / (2 * np.sum(roles == QUERY)))
            loss, gradient = loss + weight * chunk_loss.item(), gradient + weight * chunk_gradient
        return loss, np.split(
            gradient, np.cumsum([len(part.roles) for part in parts[:-1]], dtype=int)
        )

    def _build_program(self, temperature: float) -> tuple[paddle.static.Program, list[Value]]:
        with self._session.build_program() as (program, _):
            vectors = paddle.static.data("pooled_vectors", [-1, self._vector_size], "float32")
            vectors.stop_gradient = False
            rows = paddle.static.data("pooled_rows", [-1], "int64")
            candidates = paddle.static.data("pooled_candidates", [-1, -1], "float32")
            positives = paddle.static.data("pooled_positives", [-1, -1], "float32")
            loss = compute_contrastive_loss(vectors, candidates, positives, temperature, rows)
            return program, [loss, *paddle.static.gradients(loss, vectors)]


def _set_feeds(batch: MicroBatch, loss: float, gradient: np.ndarray) -> MicroBatch:
    feeds = {name: np.zeros_like(batch.feeds[name]) for name in ("pair_loss", "pair_gradient")}
    feeds["pair_loss"][0], feeds["pair_gradient"][: len(gradient)] = loss, gradient
    return batch._replace(feeds=batch.feeds | feeds)
