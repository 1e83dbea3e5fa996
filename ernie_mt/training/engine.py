"""One rank's model and optimizer, and the programs that make a step."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property

from ernie_mt.backend.session import Session
from ernie_mt.batching.collator import MicroBatch
from ernie_mt.distributed.collectives import CollectiveProgram
from ernie_mt.distributed.process_group import ProcessGroup, translate_rank_errors
from ernie_mt.graph.label_weighting import LabelWeighting
from ernie_mt.optim.update import Updater
from ernie_mt.run_config.configs import EngineConfig
from ernie_mt.training.accumulator import GradientAccumulator
from ernie_mt.training.negative_pool import NegativePool
from ernie_mt.utils.processes import RankInfo


class TrainEngine:
    """Builds the programs in `session`, by default a new one, and draws the initial weights.

    Several ranks that train retrieval need their `process_group`.

    Attributes:
        parameters: All of the model's, by their names in a model directory.
        is_sharded: Whether each rank holds the optimizer state of only some parameters.
    """

    def __init__(
        self,
        config: EngineConfig,
        rank_info: RankInfo | None = None,
        session: Session | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.rank_info = rank_info = rank_info or RankInfo()
        self.session = session = session or Session(config.runtime.threads, config.runtime.on_gpu)
        world_size = rank_info.world_size
        self.accumulator = accumulator = GradientAccumulator(session, config, world_size)
        self.label_weighting = LabelWeighting(
            session, config.feed_schema.task_group, accumulator.capacity, world_size
        )
        self.parameters, buffers = accumulator.model.parameters, accumulator.buffers
        self.is_sharded = config.runtime.shard_optimizer and world_size > 1
        segments = buffers.layout.segments
        owners = [buffers.layout.get_owner(index) for index in range(len(segments))]
        local_names = [
            name
            for owner, segment in zip(owners, segments, strict=True)
            if owner == rank_info.rank or not self.is_sharded
            for name in segment
        ]
        self.updater = Updater(session, config, buffers, local_names)
        self._broadcast = self._negative_pool = None
        if config.feed_schema.pooled_vector_size:
            process_group = process_group or ProcessGroup()
            assert process_group.rank_info.world_size == world_size
            self._negative_pool = NegativePool(
                session, accumulator, config.feed_schema, process_group
            )
        if self.is_sharded:
            self._broadcast = CollectiveProgram(session, buffers.weights, segments, owners)

    def train_step(self, batches: Sequence[MicroBatch], step: int, learning_rate: float) -> None:
        """Accumulate the gradients of this rank's `batches` of `step`, then update the weights."""
        accumulator, world_size = self.accumulator, self.rank_info.world_size
        batches = self.pool_negatives(batches)
        # On a GPU, the programs run when `merge_transfers` exits.
        has_deferred_collectives = world_size > 1 and self.session.on_gpu
        with (
            translate_rank_errors() if has_deferred_collectives else nullcontext(),
            self.session.merge_transfers(),
        ):
            if len(batches) * world_size > 1:  # Otherwise every factor is its initial 1.
                self.label_weighting.write_factors(batches, accumulator.next_row)
            for batch in batches[:-1]:
                accumulator.accumulate_batch(batch.feeds)
            accumulator.accumulate_batch(batches[-1].feeds, accumulator.can_all_reduce)
            self.update_weights(step, learning_rate, accumulator.can_all_reduce)

    def pool_negatives(self, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        """Return `batches` with the gradient of retrieval's loss over the step. A collective."""
        return self._negative_pool.add_gradients(batches) if self._negative_pool else batches

    def update_weights(self, step: int, learning_rate: float, is_reduced: bool = False) -> None:
        """Sum the gradients over threads, and over ranks unless `is_reduced`, and apply them."""
        self.accumulator.end_step()
        if self.rank_info.world_size > 1 and not is_reduced:
            self._all_reduce()
        self.updater.apply_update(step, learning_rate)
        if self._broadcast:
            self._broadcast()

    @cached_property
    def _all_reduce(self) -> CollectiveProgram:
        buffers = self.accumulator.buffers
        return CollectiveProgram(self.session, buffers.sums, buffers.sum_segments)

    def broadcast_weights(self) -> None:
        """Give every rank the main rank's parameters."""
        if self.rank_info.world_size > 1:
            weights = self.accumulator.buffers.weights
            CollectiveProgram(self.session, weights, [list(weights.views)], [0])()
