"""Compares the summed kernel time of the GPU step, replayed in PyTorch, with Transformers'.

    python benchmarks/gpu_replay.py record steps.gz    # with Paddle and g++; needs no GPU
    python benchmarks/gpu_replay.py time steps.gz      # with a CUDA GPU; needs no Paddle

It is a proxy: the operators are those that Paddle would launch, but the kernels are PyTorch's, and
the time between kernels is not counted on either side. `time` unpickles the file, so it must be
one that you recorded.
"""

import argparse
import gzip
import json
import pickle
import runpy
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from gpu.interpreter import Interpreter, RecordedStep
from torch.profiler import ProfilerActivity, profile, record_function

ROUND_COUNT = 3
PEER_SCRIPT = Path(__file__).parents[1] / "ernie_mt" / "commands" / "peer_step.py"
_LABEL = "paddle."


def record_steps(path: Path) -> None:
    """Write each preset's step on one GPU, and the peer's workload, for each batch size."""
    from gpu.workload import record_step

    from ernie_mt.commands.peer_comparison import BATCH_SIZES, PRESETS, describe_peer_workload

    steps = {
        f"{preset} {size}": (
            record_step(preset, 1, batch_size=size, micro_batches=1),
            describe_peer_workload(preset, size),
        )
        for preset in PRESETS
        for size in BATCH_SIZES
    }
    path.write_bytes(gzip.compress(pickle.dumps(steps)))


def measure_kernels(run_step: Callable[[], Any], token_count: int) -> dict[str, Any]:
    """Return the summed kernel times of some steps, and the last one's by Paddle operator."""
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        run_step()
    milliseconds = []
    for _ in range(ROUND_COUNT):
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            run_step()
            torch.cuda.synchronize()
        events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        kernels = [event for event in events if not event.is_user_annotation]
        milliseconds.append(round(sum(event.device_time for event in kernels) / 1e3, 1))
    by_operator = Counter[str]()
    for event in profiler.events():
        if event.device_type.name == "CPU" and event.name.startswith(_LABEL):
            by_operator[event.name.removeprefix(_LABEL)] += event.device_time_total / 1e3
    return {
        "milliseconds": milliseconds,
        "tokens_per_second": round(1e3 * token_count / median(milliseconds)),
        "kernel_count": len(kernels),
        "peak_gigabytes": round(torch.cuda.max_memory_allocated() / 1e9, 1),
        "largest": {name: round(time, 1) for name, time in by_operator.most_common(20)},
    }


def measure_replay(step: RecordedStep) -> dict[str, Any]:
    def label_operator(op: Any, inputs: Any, run: Callable[[], Any]) -> Any:
        with record_function(_LABEL + op.name.rstrip("_")):
            return run()

    interpreter = Interpreter("cuda")
    interpreter.run_calls(step.setup_calls)
    interpreter.observer = label_operator
    report = measure_kernels(lambda: interpreter.run_calls(step.step_calls), step.token_count)
    if interpreter.read_variable("skipped_steps").item():
        raise ArithmeticError("a replayed step was not finite")
    return report


def time_steps(path: Path, sides: list[str] | None) -> None:
    """Print a line of JSON for each workload and each of `sides`, by default all."""
    torch.autograd.set_multithreading_enabled(False)  # Or its kernels would have no label.
    peer = runpy.run_path(str(PEER_SCRIPT))
    print(torch.cuda.get_device_name(), torch.__version__, peer["transformers"].__version__)
    for name, (step, workload) in pickle.loads(gzip.decompress(path.read_bytes())).items():
        for side in sides or ["replay", *peer["MODES"]]:
            torch.compiler.reset()
            if side == "replay":
                report = measure_replay(step)
            else:
                run_step = peer["build_step"](workload, side, "cuda")
                report = measure_kernels(run_step, workload["batch_size"])
                del run_step
            print(json.dumps({"workload": name, "side": side} | report), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "time"])
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--side", action="append", help="replay, or a mode of the peer; default: all"
    )
    arguments = parser.parse_args()
    if arguments.action == "record":
        record_steps(arguments.file)
    else:
        time_steps(arguments.file, arguments.side)
