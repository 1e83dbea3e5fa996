"""`train`: as a single process, as one rank of a job, or as the parent of local ranks."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ernie_mt.backend import gpu
from ernie_mt.backend.ops import show_paddle_log
from ernie_mt.backend.session import use_static_mode
from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.commands.evaluate import evaluate_initial_model
from ernie_mt.config.loading import load_settings
from ernie_mt.config.schema import TrainSettings
from ernie_mt.corpus.in_memory import write_in_memory_corpora
from ernie_mt.distributed.launcher import launch_local_ranks
from ernie_mt.distributed.nodes import NodeConfig
from ernie_mt.distributed.process_group import open_process_group
from ernie_mt.distributed.rank import enter_rank
from ernie_mt.outputs.claims import reject_own_inputs
from ernie_mt.run_config import defaults
from ernie_mt.run_config.inputs import prepare_corpora
from ernie_mt.training.callback import Callback
from ernie_mt.training.callbacks.step_timer import StepTimerStart
from ernie_mt.training.setup import open_trainer
from ernie_mt.training.trainer import Trainer
from ernie_mt.utils.errors import ConfigError
from ernie_mt.utils.files import PathLike
from ernie_mt.utils.plugins import load_plugins
from ernie_mt.utils.processes import RankInfo


def train(
    run_file: PathLike | None = None, *, callbacks: Sequence[Callback] = (), **settings: Any
) -> dict[str, Any]:
    """Start a run, or resume the one in `out`.

    Args:
        run_file: A YAML file of settings.
        callbacks: They run after the built-in ones, in this process.
        settings: `train`'s flags, which override the file. `corpus` and `valid_corpus` may also be
            texts or records in memory.

    Returns:
        The last metrics (of validation if there is any; with `keep_best`, the best), and the
        `step`, the run directory as `out`, and the path of the `model`.
    """
    with enter_rank() as rank_info, ExitStack() as stack:
        paths = stack.enter_context(write_in_memory_corpora(settings))
        requested = load_settings(run_file, settings | paths)
        stack.enter_context(show_paddle_log(requested.verbose))
        load_plugins(requested.plugin)
        on_gpu = gpu.resolve_use_gpu(requested.use_cuda)
        _check_request(requested, callbacks, rank_info)
        if requested.do_test:
            return evaluate_initial_model(requested)

        run_directory = RunDirectory(defaults.resolve_output_directory(requested))
        if run_file and (requested.overwrite or not run_directory.list_checkpoints()):
            reject_own_inputs([run_directory.settings], [run_file])
        if paths:
            requested = load_settings(run_file, settings | run_directory.store_inputs(paths))
        nproc, node = requested.nproc or 1, NodeConfig.from_environment()
        if nproc > 1 or node:
            flags = requested.model_dump(mode="json", exclude_unset=True, exclude={"nproc"})
            if not node:  # Several nodes would contend for the run's lock.
                flags |= _prepare_for_ranks(requested, run_directory)
            flags["out"] = str(run_directory.path)
            return launch_local_ranks("train", flags, nproc, node)
        process_group = stack.enter_context(open_process_group(rank_info, on_gpu))
        if process_group.watchdog:
            callbacks = [*callbacks, StepTimerStart(process_group.watchdog)]
        stack.enter_context(use_static_mode())
        with open_trainer(requested, run_directory, process_group, callbacks) as trainer:
            trainer.fit()
            return _build_result(trainer)


def _check_request(
    settings: TrainSettings, callbacks: Sequence[Callback], rank_info: RankInfo
) -> None:
    if settings.overwrite and os.environ.get("ERNIE_MT_RESTARTS"):
        raise ConfigError("with --overwrite, every restart would delete the run; drop it")
    for callback in callbacks if isinstance(callbacks, Sequence) else [None]:
        if not isinstance(callback, Callback):
            raise ConfigError("callbacks must be a list of instances of ernie_mt.Callback")
        try:  # Now, rather than at the first checkpoint.
            json.dumps(callback.state_dict())
        except TypeError as error:
            raise ConfigError(f"state_dict of {type(callback).__name__}: {error}") from None
    if (settings.nproc or 1) == 1:
        return
    if rank_info.world_size > 1:
        raise ConfigError("the launcher has started the ranks already; drop --nproc")
    if callbacks:
        raise ConfigError(
            "callbacks cannot reach the processes that nproc starts; drop nproc, and start your "
            "script with fleetrun"
        )


def _prepare_for_ranks(settings: TrainSettings, run_directory: RunDirectory) -> dict[str, Any]:
    """Prepare the data here, so that no rank waits for it, and return further flags for them."""
    with run_directory.lock():
        if settings.overwrite or not run_directory.list_checkpoints():
            run_directory.find_checkpoint_to_resume(settings)
            defaults.resolve_micro_batches(settings, RankInfo(world_size=settings.nproc or 1))
            on_gpu = gpu.resolve_use_gpu(settings.use_cuda)
            corpora = prepare_corpora(settings, run_directory.prepared, on_gpu)
            has_tokenizer = settings.tokenizer or settings.init_checkpoint
            if not has_tokenizer and all(corpus.source for corpus in corpora):
                return {"tokenizer": str(corpora[0].directory)}  # Or rank 0 would train it again.
    return {}


def _build_result(trainer: Trainer) -> dict[str, Any]:
    state, out = trainer.state, str(trainer.run_directory.path)
    if state.best:
        return state.best | {
            "step": state.step,
            "out": out,
            "model": out,
            "best_step": state.best["step"],
        }
    # A callback can stop the run between two validations, whose metrics describe other weights.
    records = (state.latest.get(split, {}) for split in ("valid", "train"))
    metrics = next((record for record in records if record.get("step") == state.step), {})
    return metrics | {"step": state.step, "out": out, "model": str(trainer.last_checkpoint)}
