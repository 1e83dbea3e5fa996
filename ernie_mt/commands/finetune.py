"""`finetune`: `train`, with a group of one task that reads the user's labelled rows."""

from typing import Any

from ernie_mt.checkpoint.run_directory import RunDirectory
from ernie_mt.commands import train as train_command
from ernie_mt.commands.evaluate import select_task_metrics
from ernie_mt.config.downstream import FinetuneSettings
from ernie_mt.config.loading import load_settings
from ernie_mt.corpus.in_memory import write_in_memory_data
from ernie_mt.outputs.claims import reject_own_inputs
from ernie_mt.run_config.schema_inference import infer_task_name
from ernie_mt.tasks.base import TASK_REGISTRY
from ernie_mt.utils.errors import parse_config
from ernie_mt.utils.files import PathLike

TABLE_OPTIONS = set(FinetuneSettings.model_fields) - {"train", "valid", "out", "task"}


def finetune(model: PathLike, train: Any, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Fine-tune `model`, and leave the model that validated best in `out`.

    Args:
        model: A model directory, a checkpoint, a run directory, or anything that `import` takes.
        train: A labelled file's path, or its rows in memory. `valid` takes the same.
        settings: `finetune`'s flags, and any other keyword of `train`.

    Returns:
        The `task`, the metrics of the best validation, and `best_step`, `step`, `out` and `model`.
    """
    flags = {key: settings.pop(key) for key in FinetuneSettings.model_fields if key in settings}
    flags |= {"train": train, "out": out}
    callbacks = settings.pop("callbacks", ())
    encoding = load_settings(None, settings).encoding
    with write_in_memory_data({name: flags.get(name) for name in ("train", "valid")}) as paths:
        options = parse_config(FinetuneSettings, flags | paths, "settings")
        run_directory = RunDirectory(options.out)
        reject_own_inputs([run_directory.settings], [model])
        table_options = options.model_dump(include=TABLE_OPTIONS, exclude_none=True)
        name = options.task or infer_task_name(options.train, encoding, table_options)
        options = options.model_copy(update=run_directory.store_inputs(paths))

    entry = {
        "task_name": name,
        "table": str(options.train),
        "lm_weight": 0,
        "options": table_options,
    }
    entry |= {"valid_table": str(options.valid)} if options.valid else {}
    settings.setdefault("keep_best", f"{name}/{get_main_metric(name)}")
    settings.setdefault("keep_checkpoints", 1)
    settings.update(init_checkpoint=model, task_group_json=[entry], out=options.out)
    result = train_command.train(callbacks=callbacks, **settings)
    summary = {
        key: value for key, value in result.items() if key in ("best_step", "step", "out", "model")
    }
    return {"task": name} | select_task_metrics(result, name) | summary


def get_main_metric(task_name: str) -> str:
    """Return the metric of the labelled task `task_name` that selects its best model."""
    head_class = TASK_REGISTRY[task_name].head_class
    assert head_class
    return head_class.metric_names[0]
