"""Records a preset's GPU step, with the settings that `train` would choose on H100s."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ernie_mt.backend.session import use_static_mode
from ernie_mt.batching.loader import DataLoader
from ernie_mt.commands.peer_comparison import VOCAB_SIZE
from ernie_mt.commands.synthetic_run import create_synthetic_inputs
from ernie_mt.config.gpus import GpuSpec
from ernie_mt.distributed.collectives import OVERLAPPED_ALL_REDUCE
from ernie_mt.run_config.builders import build_engine_config, build_runtime_config
from ernie_mt.run_config.defaults import resolve_gpu_settings
from ernie_mt.training.engine import TrainEngine
from ernie_mt.training.runtime import enable_optimizations, list_kernels
from ernie_mt.utils.processes import RankInfo
from gpu.interpreter import RecordedStep
from gpu.session import ReplaySession

H100_MEMORY_BYTES = 80 * 2**30
LEARNING_RATE = 1e-4


def record_step(preset: str, gpu_count: int, rank: int = 0, **flags: Any) -> RecordedStep:
    """Return `rank`'s second step, with every optimization. `flags` are settings of `train`."""
    task_group = flags.pop("task_group_json", "mlm")
    gpus = GpuSpec(H100_MEMORY_BYTES, gpu_count)
    settings = resolve_gpu_settings(preset, gpus, vocab_size=VOCAB_SIZE, **flags)
    with TemporaryDirectory() as directory, use_static_mode():
        settings = settings.model_copy(update={"task_group_json": task_group})
        inputs = create_synthetic_inputs(settings, Path(directory), VOCAB_SIZE)
        runtime = build_runtime_config(settings, True, settings.precision or "bfloat16")
        config = build_engine_config(inputs, runtime)
        config = enable_optimizations(config, [*list_kernels(config), OVERLAPPED_ALL_REDUCE])

        session = ReplaySession()
        engine = TrainEngine(config, RankInfo(rank, gpu_count), session)
        shards = range(rank, config.micro_batches, gpu_count)
        loader = DataLoader(
            inputs.data.train, config.feed_schema, 0, config.micro_batches, (), shards
        )
        batches = loader.get_batches(1)
        engine.train_step(batches, 1, LEARNING_RATE)
        setup_calls, session.calls = session.calls, []
        session.operator_count = session.transfer_count = 0
        engine.train_step(batches, 2, LEARNING_RATE)
    token_count = sum(batch.tokens for batch in batches)
    counts = (token_count, session.operator_count, session.transfer_count)
    return RecordedStep(setup_calls, session.calls, *counts)
