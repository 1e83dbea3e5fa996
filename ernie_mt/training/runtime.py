"""Selects a run's device, precision and GPU kernels, and checks them against the plain path."""

import logging
from collections.abc import Collection
from dataclasses import replace

from ernie_mt.backend import gpu, ops
from ernie_mt.batching.loader import TaskMixtures
from ernie_mt.distributed.checks import find_overlap_error
from ernie_mt.distributed.collectives import OVERLAPPED_ALL_REDUCE
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.nn.layers import FUSED_LINEAR, FUSED_ROPE
from ernie_mt.run_config.builders import build_engine_config, build_runtime_config
from ernie_mt.run_config.configs import EngineConfig, RunConfig
from ernie_mt.run_config.inputs import RunInputs
from ernie_mt.training.comparison import TOLERANCES, GradientComparison
from ernie_mt.utils.errors import ConfigError, summarize_error

logger = logging.getLogger(__name__)

FLASH_ATTENTION = "flash_attention"


def resolve_engine_config(inputs: RunInputs) -> EngineConfig:
    """Return the config for this machine, with each GPU kernel that passes its check."""
    settings = inputs.settings
    on_gpu = gpu.resolve_use_gpu(settings.use_cuda)
    precision = resolve_precision(on_gpu, settings.use_amp, settings.precision)
    config = build_engine_config(inputs, build_runtime_config(settings, on_gpu, precision))
    if not on_gpu:
        return config
    disabled = {*(settings.disable_optimizations or ())}
    disabled |= set() if settings.flash_attention else {FLASH_ATTENTION}
    names = [name for name in list_kernels(config) if name not in disabled]
    return select_kernels(config, inputs.data.train, names)


def select_all_reduce(config: RunConfig, process_group: ProcessGroup) -> RunConfig:
    """Return `config` with the overlapped all-reduce, if GPUs pass its check. A collective."""
    is_disabled = OVERLAPPED_ALL_REDUCE in config.recorded_settings.get("disable_optimizations", ())
    if is_disabled or not config.engine.runtime.on_gpu or process_group.rank_info.world_size == 1:
        return config
    if reason := find_overlap_error(process_group, on_gpu=True):
        logger.warning(f"Not using {OVERLAPPED_ALL_REDUCE}, as it {reason}")
        return config
    return replace(config, engine=enable_optimizations(config.engine, [OVERLAPPED_ALL_REDUCE]))


def resolve_precision(on_gpu: bool, use_amp: bool | None, requested: str | None = None) -> str:
    """Return `requested`, or the best precision for `use_amp`, which defaults to `on_gpu`."""
    available = ["bfloat16"] * (gpu.has_bfloat16() if on_gpu else ops.has_cpu_bfloat16())
    available += ["float16"] * on_gpu + ["float32"]
    if requested:
        if requested not in available:
            raise ConfigError(f"this device lacks {requested}; it has {', '.join(available)}")
        return requested
    if use_amp and len(available) == 1:
        logger.warning("This processor has no half precision, so --use_amp trains in float32")
    return available[0] if (on_gpu if use_amp is None else use_amp) else "float32"


def list_kernels(config: EngineConfig) -> list[str]:
    """Return the GPU-only kernels that the model of `config` has a use for."""
    return [FLASH_ATTENTION, FUSED_LINEAR, *[FUSED_ROPE] * (config.model.positions == "rotary")]


def enable_optimizations(config: EngineConfig, names: Collection[str]) -> EngineConfig:
    """Return `config` with the kernels or other optimizations `names` added."""
    schema, runtime = config.feed_schema, config.runtime
    schema = replace(schema, flash=schema.flash or FLASH_ATTENTION in names)
    optimizations = runtime.optimizations | {*names} - {FLASH_ATTENTION}
    return replace(
        config, feed_schema=schema, runtime=replace(runtime, optimizations=optimizations)
    )


def select_kernels(config: EngineConfig, mixtures: TaskMixtures, names: list[str]) -> EngineConfig:
    """Return `config` with those of the kernels `names` that agree with the plain path.

    Raises:
        ConfigError: The device disagrees with the CPU even without them.
    """
    if FLASH_ATTENTION in names and (reason := _find_flash_obstacle(config)):
        logger.warning(f"Not using {FLASH_ATTENTION}, as it {reason}")
        names = [name for name in names if name != FLASH_ATTENTION]
    comparison = GradientComparison(config, mixtures)
    if not find_error(comparison, enable_optimizations(config, names)):
        return enable_optimizations(config, names)
    if reason := find_error(comparison, config):
        raise ConfigError(
            f"compared with a CPU, {config.runtime.precision} on this GPU {reason}; try "
            "--precision float32, and report the output of `ernie-mt doctor`"
        )
    for name in names:
        if reason := find_error(comparison, candidate := enable_optimizations(config, [name])):
            logger.warning(f"Not using {name}, as it {reason}")
        else:
            config = candidate
    return config


def find_error(comparison: GradientComparison, config: EngineConfig) -> str | None:
    """Return how `config` fails `comparison`, or None."""
    try:
        errors = [comparison.measure_error(config)]
        if config.feed_schema.flash and config.model.attention_probs_dropout_prob:
            errors.append(comparison.measure_dropout_error(config))
    except Exception as failure:  # Paddle raises whichever type its C++ error maps to.
        return f"failed: {summarize_error(failure)}"
    limit = TOLERANCES[config.runtime.precision]
    return next((f"differs by {error:.1%}" for error in errors if not error <= limit), None)


def _find_flash_obstacle(config: EngineConfig) -> str | None:
    if config.runtime.precision == "float32":
        return "needs half precision"
    if config.model.relative_position_buckets:
        return "does not support a relative position bias"
    if config.feed_schema.fixed_shapes:
        return "does not support padding"
    if not gpu.supports_head_size(config.model.head_size):
        return f"does not support heads of size {config.model.head_size}"
    return None
