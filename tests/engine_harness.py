"""A small model with random weights, and micro-batches to run it on."""

import random
from dataclasses import replace

import numpy as np
from helpers import ALL_TASKS, NO_DROPOUT

from ernie_mt.backend.session import Session, use_static_mode
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import build_next_batch
from ernie_mt.batching.sampler import ExampleSampler
from ernie_mt.config.model_config import load_model_config
from ernie_mt.config.schema import TrainSettings
from ernie_mt.corpus.documents import Documents
from ernie_mt.distributed.collectives import OVERLAPPED_ALL_REDUCE
from ernie_mt.nn.layers import ComputeConfig
from ernie_mt.run_config.builders import build_optimizer_config, build_runtime_config
from ernie_mt.run_config.configs import EngineConfig
from ernie_mt.tasks import load_task_group
from ernie_mt.training.engine import TrainEngine


def create_session(threads, on_gpu):
    """With `on_gpu`, it sends its feeds as to a GPU, but to the CPU."""
    session = Session(threads)
    session.on_gpu = on_gpu
    return session


class EngineHarness:
    """Without a `session` it runs on the CPU, also when `compute` selects a GPU's operators."""

    def __init__(
        self,
        model_config,
        corpus,
        tasks=ALL_TASKS,
        fixed_shapes=False,
        compute=None,
        dropout=False,
        threads=1,
        new_tokens=(),
        session=None,
        flash=False,
        weight_noise=0.15,
        rank_info=None,
        process_group=None,
        **flags,
    ):
        self.corpus, self.group = corpus, load_task_group(tasks)
        config = load_model_config(model_config | ({} if dropout else NO_DROPOUT))
        self.config = config.grow_embeddings(self.group.max_segments, len(self.group))
        schema = FeedSchema.from_config(self.config, self.group, 64, 512, 0.2, fixed_shapes)
        self.feed_schema = replace(schema, flash=flash)
        settings, compute = TrainSettings(**flags), compute or ComputeConfig()
        runtime = build_runtime_config(settings, compute.native_operators, compute.precision)
        optimizations = compute.optimizations | {OVERLAPPED_ALL_REDUCE}
        engine_config = EngineConfig(
            self.config,
            self.feed_schema,
            build_optimizer_config(settings, new_tokens),
            replace(runtime, recompute=compute.recompute, optimizations=optimizations),
            settings.seed,
            settings.micro_batches or 1,
            tuple(settings.freeze or ()),
        )
        self.feed_schema = engine_config.feed_schema
        with use_static_mode():
            self.session = session or create_session(threads, compute.native_operators)
            self.engine = TrainEngine(engine_config, rank_info, self.session, process_group)
        # Initial zeros and ones would hide a misplaced bias, norm or gain.
        rng, weights = np.random.default_rng(0), self.read_weights()
        self.set_weights(
            {
                name: weight + rng.normal(0, weight_noise, weight.shape)
                for name, weight in weights.items()
            }
        )

    def read_weights(self):
        return self.session.read_variables(self.engine.parameters)

    def set_weights(self, weights):
        self.session.write_variables(self.engine.parameters, weights, "test")

    def build_batch(self, task_id, seed=0, token_limit=None):
        task, count = self.group.tasks[task_id], self.config.separator_count
        sampler = ExampleSampler(task, Documents(self.corpus), 64, seed, separator_count=count)
        if token_limit:
            take = sampler.take_examples
            sampler.take_examples = lambda tokens, *arguments: take(
                min(tokens, token_limit), *arguments
            )
        rng = random.Random(seed)
        return build_next_batch(sampler, task_id, self.feed_schema, rng, self.group.auxiliary_ids)

    def accumulate_batch(self, batch):
        with use_static_mode():
            self.engine.accumulator.accumulate_batch(batch.feeds)
        return self.engine.accumulator.read_metrics()[0]

    def update_weights(self, step, learning_rate):
        with use_static_mode():
            self.engine.update_weights(step, learning_rate)
        return self.engine.updater.read_status()

    def train_step(self, batches, step=1, learning_rate=0.0):
        with use_static_mode():
            self.engine.train_step(batches, step, learning_rate)

    def compute_losses_and_gradients(self, batch):
        losses = self.accumulate_batch(batch)
        with use_static_mode():
            gradients = self.engine.accumulator.read_gradients()
        self.update_weights(1, learning_rate=0.0)
        return losses, gradients


def assert_same_gradients(actual, expected):
    """To 1e-4 of each tensor's own scale; the floor is for those that are zero in theory."""
    assert actual.keys() == expected.keys()
    largest = max(np.abs(gradient).max() for gradient in expected.values())
    for name, gradient in expected.items():
        tolerance = 1e-4 * np.abs(gradient).max() + 1e-6 * largest
        np.testing.assert_allclose(actual[name], gradient, rtol=0, atol=tolerance, err_msg=name)
