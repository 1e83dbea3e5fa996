"""Measures the start-up check's error with correct and with faulty kernels, by replay on a CPU.

python benchmarks/gpu_tolerance.py modern-tiny modern-base ernie-tiny ernie-base
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from gpu import faults, flash
from gpu.interpreter import Interpreter
from gpu.kernels import KERNELS
from gpu.session import ReplaySession

from ernie_mt.backend import memory
from ernie_mt.backend.session import Session, use_static_mode
from ernie_mt.commands.synthetic_run import create_synthetic_inputs
from ernie_mt.config.schema import TrainSettings
from ernie_mt.run_config.builders import build_engine_config, build_runtime_config
from ernie_mt.training import comparison
from ernie_mt.training.runtime import enable_optimizations, list_kernels


def create_session(threads: int | None, on_gpu: bool) -> Session:
    return ReplaySession(Interpreter("cpu")) if on_gpu else Session(threads)


def measure_errors(preset: str, directory: Path) -> dict[str, float]:
    settings = TrainSettings(model=preset, task_group_json="mlm")
    inputs = create_synthetic_inputs(settings, directory)
    configs = {}
    for precision in ("float16", "bfloat16"):
        config = build_engine_config(inputs, build_runtime_config(inputs.settings, True, precision))
        configs[precision] = enable_optimizations(config, list_kernels(config))
    check = comparison.GradientComparison(config, inputs.data.train)
    errors = {precision: check.measure_error(config) for precision, config in configs.items()}
    config = configs["bfloat16"]
    with patch.object(flash.AttentionPattern, "mask", property(faults.get_widened_mask)):
        errors["mask off by one"] = check.measure_error(config)
    if config.model.attention_probs_dropout_prob:
        errors["dropout"] = check.measure_dropout_error(config)
        with patch.dict(KERNELS, flashmask_attention_grad=faults.run_backward_with_other_seed):
            errors["dropout with another mask"] = check.measure_dropout_error(config)
    return errors


if __name__ == "__main__":
    for preset in sys.argv[1:]:
        with (
            TemporaryDirectory() as directory,
            use_static_mode(),
            patch.object(memory, "Session", create_session),
        ):
            errors = measure_errors(preset, Path(directory))
        print(preset, ", ".join(f"{name} {error:.2%}" for name, error in errors.items()))
