"""The training loop. Logging, validation and checkpointing are callbacks."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from itertools import accumulate
from pathlib import Path
from typing import Any

from ernie_mt.batching.collator import MicroBatch
from ernie_mt.batching.loader import DataLoader
from ernie_mt.batching.workers import iterate_batches
from ernie_mt.checkpoint.model_directory import ModelInfo, TrainingState
from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.distributed.process_group import ProcessGroup
from ernie_mt.optim.check import UpdateStatus
from ernie_mt.optim.schedule import compute_learning_rate
from ernie_mt.run_config.configs import RunConfig
from ernie_mt.training.callback import Callback
from ernie_mt.training.checkpointing import Checkpoint, CheckpointWriter
from ernie_mt.training.engine import TrainEngine
from ernie_mt.training.evaluator import Evaluator
from ernie_mt.training.monitor import StepMonitor, StepStats
from ernie_mt.utils.errors import DivergenceError, Stopped
from ernie_mt.utils.processes import capture_stop_signals

logger = logging.getLogger(__name__)


class Trainer:
    """One rank's part of a run. Methods that are collectives must be called on all ranks.

    Attributes:
        state: The step, the running totals, and the latest and best metrics.
        stats: The result of `synchronize` if it was called in the current step, else None.
        last_checkpoint: The newest complete checkpoint that the run can resume from.
        saved_state: The state in the newest complete checkpoint.
        last_save_time: The monotonic time at which training, or the last save, began.
    """

    def __init__(
        self, config: RunConfig, process_group: ProcessGroup, callbacks: Sequence[Callback]
    ) -> None:
        self.config, self.process_group = config, process_group
        self.run_directory = RunDirectory(config.output_directory)
        self.callbacks = _name_callbacks(callbacks)
        rank_info, data, schema = process_group.rank_info, config.data, config.engine.feed_schema
        self.engine = TrainEngine(config.engine, rank_info, process_group=process_group)
        self.monitor = StepMonitor(self.engine, process_group, config)
        # A checkpoint records, and is validated at, the longest length that it has trained on.
        lengths = list(accumulate((stage.max_seq_len for stage in data.stages), max))
        infos = {n: config.model_info.model_copy(update={"max_seq_len": n}) for n in lengths}
        self._stage_infos = [infos[length] for length in lengths]
        self._evaluators = {
            info.max_seq_len: Evaluator(
                self.engine.session,
                info,
                data.valid,
                data.valid_text,
                config.evaluation.max_tokens,
                config.evaluation.encoding,
                schema.fixed_shapes,
                process_group,
            )
            for info in infos.values()
        }
        self._writer = CheckpointWriter(self.engine, process_group, config.tokenizer)
        shard_count = config.engine.micro_batches
        local_shards = range(rank_info.rank, shard_count, rank_info.world_size)
        self.loader = DataLoader(
            data.train,
            schema,
            config.engine.seed,
            shard_count,
            data.stage_ends,
            local_shards,
            data.stages,
            data.batch_schedule,
        )
        self.stats: StepStats | None = None
        self.last_checkpoint: Path | None = config.resume_from
        self.saved_state, self.last_save_time = config.initial_state, time.monotonic()
        self._is_save_requested = self._is_stop_requested = False
        self._non_finite_count = 0
        self.load_state_dict(config.initial_state.model_dump())

    def fit(self) -> None:
        """Train until the last step or a `request_stop`.

        Raises:
            Stopped: After SIGTERM or SIGINT, once the step is saved.
        """
        with ExitStack() as stack:
            for callback in self.callbacks.values():
                stack.callback(callback.close)
            stack.callback(self._writer.close)
            self.last_save_time = time.monotonic()
            self._non_finite_count = self.engine.updater.read_status().non_finite_steps
            self._call_hook("on_train_begin")
            if any(self.process_group.all_gather(self._is_save_requested)):
                self.save_checkpoint()
                self._poll_checkpoint(should_wait=True)
            if not self.config.is_finished:
                self._run_steps()
            self._call_hook("on_train_end")

    def train_step(self, batches: list[MicroBatch]) -> None:
        """Take the next step on this rank's `batches`, without waiting for the device."""
        self.state.step += 1
        self.stats = None
        self.engine.train_step(batches, self.state.step, self.learning_rate)
        self.monitor.record_step(batches)

    def _run_steps(self) -> None:
        data = self.config.data
        steps = range(self.state.step + 1, self.config.scheduler.total_steps + 1)
        step_data = iterate_batches(self.loader, steps, data.loader_workers, data.plugins)
        with closing(step_data), capture_stop_signals() as signals:
            self.monitor.restart_clock()
            for batches, shard_states in self.monitor.measure_wait(step_data):
                self._shard_states = shard_states
                self.train_step(batches)
                if self.monitor.is_sync_due:
                    self.synchronize()
                self._call_hook("on_step_end")
                if self._handle_requests(signals):
                    break

    def _handle_requests(self, signals: list[int]) -> bool:
        """Save if any rank has requested it, and return whether to stop.

        Several ranks learn of a request when they next synchronize.
        """
        requests = (self._is_save_requested, self._is_stop_requested, max(signals, default=0))
        if any(requests) and self.process_group.rank_info.world_size == 1:
            self.synchronize()
        if not self.stats:
            return False
        should_save, should_stop, signal = map(
            max, zip(*self.process_group.all_gather(requests), strict=True)
        )
        if should_save or should_stop or signal:
            self.save_checkpoint()
        self._poll_checkpoint(should_wait=bool(should_stop or signal or self.is_last_step))
        if signal and not (should_stop or self.is_last_step):
            raise Stopped(f"Stopped; the same command resumes from {self.last_checkpoint}", signal)
        self.monitor.restart_clock()
        return should_stop

    @property
    def learning_rate(self) -> float:
        """That of the current step."""
        return compute_learning_rate(self.config.scheduler, self.state.step)

    @property
    def evaluator(self) -> Evaluator:
        """That of the current step."""
        return self._evaluators[self.get_model_info(self.state.step).max_seq_len]

    @property
    def is_last_step(self) -> bool:
        return self.state.step == self.config.scheduler.total_steps

    @property
    def is_main_process(self) -> bool:
        return self.process_group.rank_info.is_main_process

    def get_model_info(self, step: int) -> ModelInfo:
        """Return the `config.json` of the checkpoint of `step`."""
        return self._stage_infos[self.loader.get_stage_index(step)]

    def is_due(self, interval: int) -> bool:
        """Whether the current step is a multiple of `interval`, or the last."""
        return self.state.step % interval == 0 or self.is_last_step

    def request_save(self) -> None:
        """Save a checkpoint once the step's callbacks have run. Any rank may call it."""
        self._is_save_requested = True

    def request_stop(self) -> None:
        """Save and end the run once the step's callbacks have run. Any rank may call it."""
        self._is_stop_requested = True

    def synchronize(self) -> StepStats:
        """Wait for the device and all ranks, and update the totals. A collective, once a step."""
        if not self.stats:
            self.stats = stats = self.monitor.synchronize()
            self._report_non_finite_steps(stats.update_status)
            self.state.tokens += stats.tokens
            self.state.seconds += stats.seconds
            self.state.data_wait_seconds += stats.data_wait_seconds
        return self.stats

    def _report_non_finite_steps(self, status: UpdateStatus) -> None:
        limit = self.config.engine.runtime.max_non_finite_steps
        if status.diverged_at:
            reason = f"the loss or gradient is not finite twice in a row, or in over {limit} steps"
            raise self._make_divergence_error(status.diverged_at, reason)
        if status.non_finite_steps > self._non_finite_count:
            logger.warning(
                f"Skipped a step whose loss or gradient is not finite; by step {self.state.step:,} "
                f"there were {status.non_finite_steps}, and --max_non_finite_steps is {limit}"
            )
        self._non_finite_count = status.non_finite_steps

    def log_metrics(self, split: str, metrics: dict[str, float]) -> dict[str, Any]:
        """Pass `metrics`, with the step and the totals, to the callbacks; return that record."""
        state = self.state
        record: dict[str, Any] = {"step": state.step, "split": split}
        if self.config.data.stage_ends:
            record["stage"] = self.loader.get_stage_index(state.step) + 1
        state.latest[split] = record | metrics | {"tokens": state.tokens, "seconds": state.seconds}
        self._call_hook("on_log", dict(state.latest[split]))
        return dict(state.latest[split])

    def evaluate(self) -> dict[str, Any]:
        """Validate, and return the logged record; empty without validation data. A collective."""
        if not self.evaluator.has_data:
            return {}
        if self._has_stepped:
            self.synchronize()
        metrics = self.evaluator()
        if not all(map(math.isfinite, metrics.values())):
            raise self._make_divergence_error(self.state.step, "the validation loss is not finite")
        record = self.log_metrics("valid", metrics)
        self._call_hook("on_evaluate", record)
        return record

    def save_checkpoint(self) -> None:
        """Start writing the current step's checkpoint, once the previous one is complete.

        A collective; callbacks use `request_save`.
        """
        self._poll_checkpoint(should_wait=True)
        # A copy, as training and the callbacks go on while it is written.
        step, state = self.state.step, TrainingState(**deepcopy(self.state_dict()))
        checkpoint = Checkpoint(self.run_directory.get_checkpoint_path(step), state)
        if not self._writer.start_save(checkpoint, self.get_model_info(step)):
            raise self._make_divergence_error(step, "the weights overflowed")
        self.state.lanes, self._is_save_requested = state.lanes, False
        self.last_save_time = time.monotonic()

    def _poll_checkpoint(self, should_wait: bool) -> None:
        """Call `on_save` if the checkpoint in progress is complete. A collective."""
        if should_wait and self.process_group.watchdog:  # Every save begins with such a wait.
            self.process_group.watchdog.pause_step_timer()
        if checkpoint := self._writer.poll_save(should_wait):
            path, self.saved_state = checkpoint
            # A run at step 0 starts again.
            self.last_checkpoint = path if self.saved_state.step else None
            self._call_hook("on_save", path)

    def state_dict(self) -> dict[str, Any]:
        """Return all state except the tensors, as `TrainingState`'s keys. A collective."""
        by_rank = self.process_group.all_gather(self._shard_states)
        shards = {index: shard for rank_shards in by_rank for index, shard in rank_shards.items()}
        callbacks = {name: callback.state_dict() for name, callback in self.callbacks.items()}
        return self.state.model_dump() | {
            "lanes": [shards[index] for index in sorted(shards)],
            # The state of a callback that this attempt lacks is kept for the next one.
            "callbacks": self.state.callbacks
            | {name: state for name, state in callbacks.items() if state},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state_dict`, which any number of ranks may have produced."""
        self.state = TrainingState(**state)
        if self.state.lanes:
            self.loader.load_state_dict(dict(enumerate(self.state.lanes)))
        # The loader runs ahead of the steps, so each step brings the state to save after it.
        self._shard_states = self.loader.state_dict()
        for name in self.callbacks.keys() & self.state.callbacks.keys():
            self.callbacks[name].load_state_dict(self.state.callbacks[name])

    @property
    def _has_stepped(self) -> bool:
        return self.state.step > self.config.initial_state.step

    def _call_hook(self, name: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, name)(self, *arguments)

    def _make_divergence_error(self, step: int, reason: str) -> DivergenceError:
        """A collective, which completes the checkpoint in progress."""
        self._poll_checkpoint(should_wait=True)
        checkpoint = self.last_checkpoint
        status = f"{checkpoint} is intact" if checkpoint else "no checkpoint was saved"
        return DivergenceError(
            f"training stopped at step {step}: {reason}; {status}. Run the command again with a "
            f"--learning_rate below {self.config.scheduler.learning_rate:g}"
        )


def _name_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """The keys of their stored state: the class's name, numbered from its second use."""
    named, counts = {}, Counter[str]()
    for callback in callbacks:
        name = type(callback).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}.{counts[name]}"] = callback
    return named
