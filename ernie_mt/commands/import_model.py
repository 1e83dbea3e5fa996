"""`import`: converts an external model to a model directory."""

from pathlib import Path
from typing import Any

from ernie_mt.checkpoint.model_directory import write_model
from ernie_mt.config.fields import resolve_model_source
from ernie_mt.config.schema import ImportSettings
from ernie_mt.convert.importing import ImportedModel
from ernie_mt.outputs import OutputKind, claim_directory
from ernie_mt.utils.errors import OutputError, parse_config
from ernie_mt.utils.files import PathLike


def import_model(source: PathLike, out: PathLike, **settings: Any) -> dict[str, Any]:
    """Convert `source`, a directory or a Hugging Face name, to the model directory `out`.

    `settings` are the flags of `import`.

    Returns:
        `out`, the number of `parameters`, and the names of the newly initialized (`fresh`) and
        `unused` tensors; for a fine-tuned model, also the task of its `head`.
    """
    options = parse_config(ImportSettings, settings, "settings")
    path = resolve_model_source(source)
    inputs = [source, options.tokenizer, options.ernie_config_path]
    with claim_directory(Path(out), OutputKind.MODEL, options.overwrite, inputs):
        if Path(out).resolve() == path:
            raise OutputError(f"{out} is the source of this import; choose another --out")
        model = ImportedModel(path, options)
        write_model(Path(out), model.info, model.tokenizer, model.read_tensors())
    return {
        "out": str(out),
        "parameters": sum(tensor.size for tensor in model.read_tensors().values()),
        "fresh": model.initialized_names,
        "unused": model.unused_names,
    } | ({"head": model.info.task_names[0]} if model.info.labelled_tasks else {})
