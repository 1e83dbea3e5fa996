"""`doctor`: checks this machine's fast paths against the plain one, for a bug report."""

import platform
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import paddle

from ernie_mt.backend import gpu
from ernie_mt.backend.ops import show_paddle_log
from ernie_mt.backend.session import use_static_mode
from ernie_mt.commands.peer_comparison import BATCH_SIZES, PRESETS, compare_with_peer
from ernie_mt.commands.synthetic_run import create_synthetic_inputs
from ernie_mt.config.schema import DoctorSettings, TrainSettings
from ernie_mt.distributed.checks import ELEMENT_COUNT, find_overlap_error, measure_collectives
from ernie_mt.distributed.collectives import OVERLAPPED_ALL_REDUCE
from ernie_mt.distributed.launcher import launch_local_ranks
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.distributed.rank import enter_rank
from ernie_mt.run_config.builders import build_engine_config, build_runtime_config
from ernie_mt.run_config.configs import EngineConfig
from ernie_mt.run_config.inputs import RunInputs
from ernie_mt.training.comparison import TOLERANCES, GradientComparison
from ernie_mt.training.runtime import enable_optimizations, list_kernels, resolve_precision
from ernie_mt.training.timing import measure_step_seconds
from ernie_mt.utils.errors import ConfigError, parse_config, summarize_error
from ernie_mt.utils.processes import count_compute_cores

MODEL = "modern-mini"
_PACKAGES = ("ernie-mt", "numpy", "tokenizers")


def doctor(**settings: Any) -> dict[str, Any]:
    """Return versions, each check's outcome and speeds; `ok` is false if any check fails.

    Args:
        settings: `doctor`'s flags.
    """
    options = parse_config(DoctorSettings, settings, "settings")
    on_gpu = gpu.resolve_use_gpu(options.use_cuda)
    if options.compare_with and (not on_gpu or (options.nproc or 1) > 1):
        raise ConfigError("--compare_with needs a GPU, and runs without --nproc")
    if options.nproc and options.nproc > 1:
        return launch_local_ranks("doctor", options.model_dump(exclude={"nproc"}), options.nproc)
    with enter_rank() as rank_info, TemporaryDirectory() as directory:
        process_group = ProcessGroup(rank_info, on_gpu)
        with use_static_mode(), show_paddle_log(options.verbose):
            report = _describe_machine(on_gpu)
            report["ranks"] = f"{rank_info.world_size} on {rank_info.node_count} node(s)"
            flags = TrainSettings(model=MODEL, task_group_json="mlm", batch_size=2048)
            inputs = create_synthetic_inputs(flags, Path(directory))
            checks, throughputs = _check_fast_paths(inputs, on_gpu)
            for preset, size in product(PRESETS, BATCH_SIZES) if options.compare_with else ():
                compare = partial(
                    compare_with_peer, str(options.compare_with), preset, size, on_gpu
                )
                checks[f"{preset} at {size:,} tokens"] = _run_check(compare)
            if rank_info.world_size > 1:
                checks["collectives"] = _run_check(
                    partial(_check_collectives, process_group, on_gpu)
                )
            checks_by_rank = process_group.all_gather(checks)
    failures = {
        f"rank {rank} {name}": outcome
        for rank, outcomes in enumerate(checks_by_rank)
        for name, outcome in outcomes.items()
        if not outcome.startswith("ok")
    }
    others = {name: outcome for name, outcome in failures.items() if not name.startswith("rank 0 ")}
    return report | checks | others | throughputs | {"ok": not failures}


def _describe_machine(on_gpu: bool) -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    return {name: version(name) for name in _PACKAGES} | {
        "paddle": f"{paddle.__version__}, CUDA {paddle.version.cuda()}",
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": f"{processor}, {count_compute_cores(None)} core(s) a rank",
        "gpu": gpu.get_device_name() if on_gpu else "none in use",
    }


def _check_fast_paths(inputs: RunInputs, on_gpu: bool) -> tuple[dict[str, str], dict[str, str]]:
    """Return each path's outcome, and the speeds of those that pass."""
    half_precision = resolve_precision(on_gpu, use_amp=True)
    plain, half = (
        build_engine_config(inputs, build_runtime_config(inputs.settings, on_gpu, precision))
        for precision in ("float32", half_precision)
    )
    configs = {
        "packed attention": plain,
        "recompute": replace(plain, runtime=replace(plain.runtime, recompute=True)),
    }
    if half_precision != "float32":
        configs[half_precision] = half
    kernels = list_kernels(half) if on_gpu else []
    configs |= {name: enable_optimizations(half, [name]) for name in kernels}

    get_comparison = cache(partial(GradientComparison, plain, inputs.data.train, padded=True))
    checks, throughputs = {}, {}
    for name, config in configs.items():
        checks[name] = _run_check(partial(_compare_gradients, get_comparison, config))
        if checks[name].startswith("ok") and not config.runtime.recompute:
            seconds = measure_step_seconds(config, inputs.data.train, micro_batches=1)
            throughput = config.feed_schema.batch_size / seconds
            throughputs[f"speed with {name}"] = f"{throughput:,.0f} tokens/s a rank on {MODEL}"
    return checks, throughputs


def _run_check(check: Callable[[], str]) -> str:
    try:
        return check()
    except Exception as failure:  # Any failure belongs in the report.
        return f"FAILED: {type(failure).__name__}: {summarize_error(failure, 500)}"


def _compare_gradients(
    get_comparison: Callable[[], GradientComparison], config: EngineConfig
) -> str:
    error, limit = get_comparison().measure_error(config), TOLERANCES[config.runtime.precision]
    return f"{'ok' if error <= limit else 'FAILED'}: differs by {error:.1e}; {limit:g} is allowed"


def _check_collectives(process_group: ProcessGroup, on_gpu: bool) -> str:
    seconds = measure_collectives(process_group, on_gpu)
    if on_gpu and (reason := find_overlap_error(process_group, on_gpu)):
        return f"FAILED: {OVERLAPPED_ALL_REDUCE} {reason}"
    return f"ok: summed {4 * ELEMENT_COUNT / 1e6:.0f} MB in {seconds:.3f} s"
