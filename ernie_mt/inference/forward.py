"""Runs a stored model over packed texts, without dropout or gradients."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.backend import gpu
from ernie_mt.backend.ops import Value
from ernie_mt.backend.session import Session, use_static_mode
from ernie_mt.backend.session_pool import SessionPool
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.tiles import Feeds
from ernie_mt.checkpoint.model_directory import PretrainedModel
from ernie_mt.checkpoint.parameters import has_trained_lm_head
from ernie_mt.graph.model import build_encoder, declare_feeds
from ernie_mt.nn.dropout import Dropout
from ernie_mt.nn.heads import HeadContext
from ernie_mt.nn.layers import ComputeConfig, GraphBuilder
from ernie_mt.tasks import load_task_group
from ernie_mt.utils.iteration import batch_by_size

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 16_384

# Builds [rows, width] outputs from the [rows, hidden] final states at the requested positions.
OutputFunction = Callable[[HeadContext, Value], Value]


class EncodedText(NamedTuple):
    """One input sequence."""

    ids: Sequence[int]  # [CLS] and [SEP] included.
    segment_ids: Sequence[int]
    output_positions: Sequence[int]


class InferenceRunner:
    """Builds one program for each output function. The programs share the model's weights."""

    def __init__(self, model: PretrainedModel, threads: int | None) -> None:
        self._path, self._config = model.path, model.info.network
        self._unloaded = model.read_tensors()
        self.tensor_names = set(self._unloaded)
        self.has_trained_lm_head = has_trained_lm_head(self._unloaded)
        max_length = self._config.max_position_embeddings
        self._feed_schema = FeedSchema.from_config(
            self._config, load_task_group("mlm"), max_length, max_length, mask_rate=0.0
        )
        with use_static_mode():
            self._session = Session(threads, gpu.resolve_use_gpu(None))
            self._session_pool = SessionPool(self._session)
        self._get_program = cache(self._build_program)

    def __call__(
        self,
        build_outputs: OutputFunction,
        texts: Sequence[EncodedText],
        task_id: int,
        reduce: Callable[[np.ndarray], Any],
    ) -> list[Any]:
        """Return, for each of `texts`, `reduce` of its [output_positions, width] outputs."""
        results: dict[int, Any] = {}
        # Texts of similar length share a batch, so that attention needs little padding.
        order = sorted(range(len(texts)), key=lambda index: len(texts[index].ids))
        batch_size = GPU_BATCH_TOKENS if self._session.on_gpu else CPU_BATCH_TOKENS

        def run_batch(worker: Session, indices: list[int]) -> None:
            batch = [texts[index] for index in indices]
            [values] = worker.run_program(program, self._build_feeds(batch, task_id), [outputs])
            stops = np.cumsum([len(text.output_positions) for text in batch])
            results.update(zip(indices, map(reduce, np.split(values, stops[:-1])), strict=True))

        with use_static_mode():
            program, outputs = self._get_program(build_outputs)
            batches = batch_by_size(order, lambda index: len(texts[index].ids), batch_size)
            self._session_pool.map(run_batch, batches)
        return [results[index] for index in range(len(texts))]

    def _build_feeds(self, texts: list[EncodedText], task_id: int) -> Feeds:
        ids, segment_ids, positions = (np.concatenate(part) for part in zip(*texts, strict=True))
        lengths = np.array([len(text.ids) for text in texts])
        output_counts = [len(text.output_positions) for text in texts]
        feeds = {
            "src_ids": ids,
            "sent_ids": segment_ids,
            "task_ids": np.full(len(ids), task_id),
            "mask_pos": positions + np.repeat(np.cumsum(lengths) - lengths, output_counts),
        }
        return self._feed_schema.complete_feeds(feeds, lengths)

    def _build_program(self, build_outputs: OutputFunction) -> tuple[Any, Value]:
        with self._session.build_program() as (program, _):
            builder = GraphBuilder(self._config, 0, Dropout(), ComputeConfig(self._session.on_gpu))
            states, _ = build_encoder(builder, declare_feeds(self._feed_schema), self._feed_schema)
            outputs = build_outputs(HeadContext(builder), states["mask_pos"])
        loaded = self.tensor_names - self._unloaded.keys()
        new = {name: value for name, value in builder.parameters.items() if name not in loaded}
        self._session.write_variables(new, self._unloaded, self._path)
        self._unloaded = {name: value for name, value in self._unloaded.items() if name not in new}
        return program, outputs
