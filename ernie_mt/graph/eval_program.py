"""The program that computes a micro-batch's validation metrics."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import paddle

from ernie_mt.backend.session import Session
from ernie_mt.backend.session_pool import SessionPool
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.tiles import Feeds
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.graph.model import Model, build_model
from ernie_mt.nn.layers import ComputeConfig

Metrics = dict[str, float]


class EvalProgram:
    """Runs the model in float32 without dropout, on the weights in `session`."""

    def __init__(self, session: Session, config: ModelConfig, feed_schema: FeedSchema) -> None:
        self.session_pool = SessionPool(session)
        self._session, self._config, self._feed_schema = session, config, feed_schema

    @cached_property
    def model(self) -> Model:
        """Built on first use, so that training starts sooner."""
        with self._session.build_program():
            compute = ComputeConfig(self._session.on_gpu)
            model = build_model(self._config, self._feed_schema, False, compute=compute)
            self._metrics = paddle.stack(list(model.metrics.values()))
        return model

    def __call__(
        self, batches: Iterable[Feeds], task_name: str | None = None
    ) -> list[tuple[Metrics, list[np.ndarray]]]:
        """Return each micro-batch's metrics, and a list of `task_name`'s [rows, width] outputs.

        The list is empty without `task_name`.
        """
        model = self.model
        fetches = [self._metrics, *([model.outputs[task_name]] if task_name else [])]
        results = self.session_pool.map(
            lambda worker, feeds: worker.run_program(model.program, feeds, fetches), batches
        )
        return [
            (dict(zip(model.metrics, values.tolist(), strict=True)), outputs)
            for values, *outputs in results
        ]
