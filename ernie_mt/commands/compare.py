"""`compare`: fine-tunes several models on the same tasks and seeds, and tabulates the metrics."""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ernie_mt.commands.evaluate import get_reported_name
from ernie_mt.commands.finetune import TABLE_OPTIONS, finetune, get_main_metric
from ernie_mt.config.downstream import CompareSettings, FinetuneSettings
from ernie_mt.config.fields import resolve_model_source, wrap_in_list
from ernie_mt.config.loading import dump_settings, load_settings
from ernie_mt.convert.importing import open_any_model
from ernie_mt.run_config.schema_inference import infer_task_name
from ernie_mt.run_config.task_directory import read_task_flags
from ernie_mt.utils.errors import ConfigError, parse_config
from ernie_mt.utils.files import PathLike

logger = logging.getLogger(__name__)

MEAN = "mean"


class _Task(NamedTuple):
    name: str
    metric: str
    flags: dict[str, Any]  # For `finetune`.
    fingerprint: str  # Of the flags that affect the result.


def compare(
    models: PathLike | Sequence[PathLike], tasks: PathLike | Sequence[PathLike], **settings: Any
) -> dict[str, Any]:
    """Fine-tune each of `models` on each directory of `tasks`, once per seed. Earlier runs resume.

    Args:
        settings: `seeds`, `out`, and the flags of `finetune` that apply to every task.

    Returns:
        In `models`, each model's validation metric by task, averaged over the seeds, and their
        `mean`; in `spreads`, the standard deviations of those over the seeds; each task's metric
        name in `metrics`; the `seeds`; and each run's directory and metric in `runs`.
    """
    flags = {key: settings.pop(key) for key in CompareSettings.model_fields if key in settings}
    options = parse_config(CompareSettings, flags | {"tasks": tasks}, "settings")
    if reserved := settings.keys() & {"seed", "keep_best", "train", "valid"}:
        raise ConfigError(f"compare sets {min(reserved)} for each run; see --seeds and --tasks")
    names = list(map(str, wrap_in_list(models)))
    task_names = [directory.name for directory in options.tasks]
    for kind, keys in (
        ("model", names),
        ("seed", options.seeds),
        ("column", [*task_names, MEAN]),
    ):
        if repeated := [value for value, count in Counter[Any](keys).items() if count > 1]:
            raise ConfigError(f"the {kind} {repeated[0]} is repeated; remove or rename one")
    resolved_tasks = [_resolve_task(directory, settings) for directory in options.tasks]
    # The digest keeps a model's runs apart from those of an earlier model at the same path.
    digests = [open_any_model(name).compute_digest() for name in names]

    runs: list[dict[str, Any]] = []
    # Every task and model runs once before any repeats, so that an error surfaces early.
    grid = list(product(options.seeds, resolved_tasks, zip(names, digests, strict=True)))
    for seed, task, (name, digest) in grid:
        logger.info(f"Run {len(runs) + 1} of {len(grid)}: {name} on {task.name}, seed {seed}")
        directory = (
            options.out / task.name / _format_group_name(name, digest, task) / f"seed_{seed}"
        )
        value = finetune(name, out=directory, seed=seed, **task.flags)[task.metric]
        run = {"model": name, "task": task.name, "seed": seed}
        runs.append(run | {task.metric: value, "out": str(directory)})

    metrics = {task.name: task.metric for task in resolved_tasks}
    values = np.reshape(
        [run[metrics[run["task"]]] for run in runs], (len(options.seeds), len(metrics), len(names))
    )
    values = np.concatenate([values, values.mean(axis=1, keepdims=True)], axis=1)
    spreads = values.std(axis=0, ddof=1) if len(values) > 1 else np.full(values.shape[1:], None)

    def build_table(cells: np.ndarray) -> dict[str, dict[str, Any]]:
        rows = (dict(zip([*metrics, MEAN], row, strict=True)) for row in cells.T.tolist())
        return dict(zip(names, rows, strict=True))

    tables = {"models": build_table(values.mean(axis=0)), "spreads": build_table(spreads)}
    return tables | {"metrics": metrics, "seeds": options.seeds, "runs": runs}


def _resolve_task(directory: Path, settings: dict[str, Any]) -> _Task:
    """Validate the flags of the task in `directory`, which `settings` override."""
    flags = read_task_flags(directory) | settings
    file_flags = {key: flags[key] for key in FinetuneSettings.model_fields if key in flags}
    options = parse_config(FinetuneSettings, file_flags | {"out": directory}, str(directory))
    training = load_settings(None, {key: flags[key] for key in flags.keys() - file_flags.keys()})
    table_options = options.model_dump(include=TABLE_OPTIONS, exclude_none=True)
    task = options.task or infer_task_name(options.train, training.encoding, table_options)
    requested = {
        key: value
        for key, value in dump_settings(training).items()
        if key in training.model_fields_set
    }
    # Without micro_batches, the rank count sets the size of a step.
    rank_count = None if training.micro_batches else training.nproc
    files = [str(options.train), str(options.valid)]
    fingerprint = json.dumps(
        [task, files, table_options, requested, rank_count or 1], sort_keys=True
    )
    metric = get_reported_name(get_main_metric(task))
    return _Task(directory.name, metric, flags | {"task": task}, fingerprint)


def _format_group_name(model: str, digest: str, task: _Task) -> str:
    """A run keeps the flags that a later command omits, so other flags get another directory."""
    source = resolve_model_source(model)
    key = hashlib.sha256(ascii([str(source), digest, task.fingerprint]).encode()).hexdigest()
    return f"{re.sub(r'[^\w.-]', '_', source.name)[:40]}-{key[:10]}"
