"""Compares a config's loss and gradients on one micro-batch with those of the plain CPU path."""

from dataclasses import replace

import numpy as np

from ernie_mt.backend.memory import open_temporary_session
from ernie_mt.backend.session import Session
from ernie_mt.batching.loader import DataLoader, TaskMixtures
from ernie_mt.run_config.configs import EngineConfig, RuntimeConfig
from ernie_mt.training.accumulator import GradientAccumulator

type Tensors = dict[str, np.ndarray]

# Relative errors. docs/gpu.md gives the measured rounding errors and faults on either side.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05, "float16": 0.01}
# A windowed, a global and a strided layer. In a wide window, one wrong key would resemble rounding.
_WINDOWS = (2, None, None)
_MAX_SEQ_LEN = 512
_LOSS_SCALE = 128.0
_ATTENTION_DROPOUT = 0.5


class GradientComparison:
    """The reference for variants of `config`: three of its layers in float32, on a CPU.

    Args:
        padded: Whether the reference has fixed shapes, and so other attention plans.
    """

    def __init__(self, config: EngineConfig, mixtures: TaskMixtures, padded: bool = False) -> None:
        self._mixtures = mixtures
        self._weights: Tensors = {}
        schema = config.feed_schema
        schema = replace(schema, flash=False, fixed_shapes=padded or schema.fixed_shapes)
        runtime = RuntimeConfig(config.runtime.threads)
        self._expected = self._compute_gradients(
            replace(config, feed_schema=schema, runtime=runtime)
        )

    def measure_error(self, config: EngineConfig) -> float:
        """Return the worst relative error of the loss or a gradient, without dropout."""
        expected, actual = self._expected, self._compute_gradients(config)
        norms = {name: np.linalg.norm(value) for name, value in expected.items()}
        floor = 0.01 * max(norm for name, norm in norms.items() if name != "loss")
        errors = [
            np.linalg.norm(actual[name] - expected[name]) / (norms[name] + floor) for name in norms
        ]
        return float(np.max(errors))

    def measure_dropout_error(self, config: EngineConfig) -> float:
        """Return how far attention's backward pass is from using the forward pass's dropout mask.

        For a fixed mask, scaling a channel of the values equals scaling that input of the output
        layer. The loss has the same derivative by both factors, and only the first needs the mask.
        """
        gradients = self._compute_gradients(config, _ATTENTION_DROPOUT)
        prefix = "layers.0.attention."
        terms = {
            name.removeprefix(prefix): gradients[name] * weight
            for name, weight in self._weights.items()
            if name.startswith(prefix)
        }
        by_values = terms["value.weight"].sum(axis=0) + terms.get("value.bias", 0)
        by_output = terms["output.weight"].sum(axis=1)
        return float(np.linalg.norm(by_values - by_output) / np.linalg.norm(by_output))

    def _compute_gradients(self, config: EngineConfig, attention_dropout: float = 0.0) -> Tensors:
        config = _shrink_config(config, attention_dropout)
        with open_temporary_session(config.runtime.threads, config.runtime.on_gpu) as session:
            return self._run_batch(session, config)

    def _run_batch(self, session: Session, config: EngineConfig) -> Tensors:
        accumulator = GradientAccumulator(session, config)
        parameters = accumulator.model.parameters
        if not self._weights:
            # ReZero's gains and new heads are zero, which would hide every error upstream of them.
            rng = np.random.default_rng(0)
            self._weights = {
                name: weight if weight.any() else rng.normal(0, 0.1, weight.shape)
                for name, weight in session.read_variables(parameters).items()
            }
        session.write_variables(parameters, self._weights, "the comparison")
        [batch] = DataLoader(self._mixtures, config.feed_schema, config.seed).get_batches(1)
        accumulator.accumulate_batch(batch.feeds)
        scale = _LOSS_SCALE if config.runtime.loss_scaling else 1.0
        gradients = {name: value / scale for name, value in accumulator.read_gradients().items()}
        return gradients | {"loss": np.array(accumulator.read_metrics()[0]["loss"])}


def _shrink_config(config: EngineConfig, attention_dropout: float) -> EngineConfig:
    """Return three layers on a small micro-batch, which a CPU computes in seconds."""
    windows, schema, runtime = _WINDOWS, config.feed_schema, config.runtime
    updates = {"num_hidden_layers": len(windows), "attention_windows": windows}
    updates |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": attention_dropout}
    if runtime.loss_scaling:
        scaling = replace(runtime.loss_scaling, initial_scale=_LOSS_SCALE)
        runtime = replace(runtime, loss_scaling=scaling)
    max_seq_len = min(schema.max_seq_len, _MAX_SEQ_LEN)
    batch_size = min(schema.batch_size, 4 * _MAX_SEQ_LEN)
    schema = replace(schema, windows=windows, max_seq_len=max_seq_len, batch_size=batch_size)
    model = config.model.model_copy(update=updates)
    return EngineConfig(model, schema, config.optimizer, runtime, config.seed, micro_batches=1)
