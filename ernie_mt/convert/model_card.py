"""Writes the README.md of an export: what the model was trained on, how, and its metrics."""

import logging
import textwrap
from pathlib import Path
from typing import Any

import yaml

from ernie_mt.checkpoint.model_directory import (
    ModelDirectory,
    PretrainedModel,
    TrainingState,
    list_trained_checkpoints,
)
from ernie_mt.tasks.spec import PATH_KEYS
from ernie_mt.utils.errors import InputError

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
_PIPELINE_TAGS = {
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "Model": "feature-extraction",
}
_DATA_SETTINGS = ("corpus", "corpus_weights", "valid_corpus", "train_filelist", "valid_filelist")
_SETTINGS = (
    *("init_checkpoint", "model", "optimizer", "learning_rate", "lr_scheduler", "warmup_steps"),
    *("weight_decay", "batch_size", "in_tokens", "micro_batches", "max_seq_len", "mask_rate"),
    *("dropout", "freeze", "num_train_steps", "seed"),
)


def format_model_card(model: PretrainedModel, library: str, class_name: str | None) -> str:
    """Return the card of `model`, which `library` loads as `class_name`. It names no directory."""
    try:
        state, metrics = _read_training_record(model)
    except InputError as error:  # The weights have their own checksum.
        logger.warning(f"The model card has no record of the training: {error}")
        state, metrics = None, {}
    settings, config = state.settings if state else {}, model.info.network
    metadata: dict[str, Any] = {"library_name": library, "tags": ["ernie-mt"]}
    for suffix, tag in _PIPELINE_TAGS.items():
        if (class_name or "").endswith(suffix):
            metadata["pipeline_tag"] = tag
    source = settings.get("init_checkpoint") if isinstance(model, ModelDirectory) else model.path
    if source and not Path(source).is_absolute():  # A Hugging Face name.
        metadata["base_model"] = str(source)
    data = {key: settings[key] for key in _DATA_SETTINGS if key in settings}
    sections = {
        "Data": data | {"tasks": model.info.task_group} if state else None,
        "Settings": {key: settings[key] for key in _SETTINGS if key in settings},
        "Validation metrics": metrics,
        "Prefixes": model.info.prefixes,
    }
    lines = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {class_name or 'Text encoder'}",
        f"A text encoder with {config.num_hidden_layers} layers of size {config.hidden_size} and a "
        f"vocabulary of {config.vocab_size:,}, for up to {model.info.max_seq_len:,} tokens. "
        + ("ernie-mt trained it." if state else "No record of its training is stored with it."),
    ]
    for title, values in sections.items():
        if values:
            text = yaml.safe_dump(_strip_directories(values), allow_unicode=True, sort_keys=False)
            lines += [f"## {title}", textwrap.indent(text.rstrip(), "    ")]
    return "\n\n".join(lines) + "\n"


def _read_training_record(model: PretrainedModel) -> tuple[TrainingState | None, dict[str, Any]]:
    """Return the state of `model`'s run, and the validation of these very weights, if any."""
    if not isinstance(model, ModelDirectory):
        return None, {}
    if model.is_checkpoint:
        state = model.training_state
        metrics = state.latest.get("valid", {})
        return state, metrics if metrics.get("step") == state.step else {}
    if checkpoints := list_trained_checkpoints(model.path):  # The run's best model.
        state = ModelDirectory(checkpoints[-1]).training_state
        return state, state.best
    return None, {}


def _strip_directories(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _strip_directories(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_strip_directories(item, key) for item in value]
    is_path = key in {*PATH_KEYS, "init_checkpoint", "passages"} and isinstance(value, str)
    return Path(value).name if is_path and Path(value).is_absolute() else value
