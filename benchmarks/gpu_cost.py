"""Estimates a preset's default step on 8 H100s, from its lowered programs. It needs no GPU.

    python benchmarks/gpu_cost.py modern-base [--json]

It needs g++ and the `peers` extra. `gpu/cost.py` has the assumptions.
"""

import argparse
import json
from typing import Any

from gpu.cost import CostModel
from gpu.interpreter import Interpreter, RecordedStep
from gpu.workload import record_step


def estimate_step(step: RecordedStep, gpu_count: int) -> dict[str, Any]:
    """Return the counts and the estimated speed of one GPU."""
    interpreter, model = Interpreter("meta"), CostModel(gpu_count)
    interpreter.run_calls(step.setup_calls)
    interpreter.observer = model
    interpreter.run_calls(step.step_calls)
    model.add_blocking_copies(step.transfer_count)
    largest = model.seconds_by_operator.most_common(16)
    return {
        "tokens_per_gpu": step.token_count,
        "operator_count": step.operator_count,
        "blocking_copy_count": model.blocking_copy_count,
        "gigabytes_moved": round(model.byte_count / 1e9, 1),
        "estimated_tokens_per_second": round(step.token_count / model.seconds),
        "estimated_milliseconds": {name: round(1e3 * seconds, 1) for name, seconds in largest},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("preset")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--gpu_count", type=int, default=8)
    parser.add_argument("--rank", type=int, default=0, help="whose optimizer shard to count")
    parser.add_argument("--task_group_json", default="mlm")
    parser.add_argument("--batch_size", type=int, help="tokens in one micro-batch on each GPU")
    arguments = parser.parse_args()
    flags = {"task_group_json": arguments.task_group_json}
    if arguments.batch_size:
        flags |= {"batch_size": arguments.batch_size, "micro_batches": arguments.gpu_count}
    step = record_step(arguments.preset, arguments.gpu_count, arguments.rank, **flags)
    report = estimate_step(step, arguments.gpu_count)
    print(json.dumps(report) if arguments.json else json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
