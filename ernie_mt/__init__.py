"""ERNIE-style multi-task pretraining of text encoders on PaddlePaddle's static graph."""

from importlib import import_module
from typing import Any

from ernie_mt.utils.console import configure_logging

# Resolved on first use, so that importing the package (and `--help`) does not import Paddle.
_MODULE_BY_NAME = {
    "InputError": "utils.errors",
    "ConfigError": "utils.errors",
    "DataError": "utils.errors",
    "ModelError": "utils.errors",
    "TokenizerError": "utils.errors",
    "CorruptFileError": "utils.errors",
    "OutputError": "utils.errors",
    "ResumeError": "utils.errors",
    "PluginError": "utils.errors",
    "DivergenceError": "utils.errors",
    "OutOfMemoryError": "utils.errors",
    "Stopped": "utils.errors",
    "train_tokenizer": "commands.prepare",
    "prepare": "commands.prepare",
    "train": "commands.train",
    "finetune": "commands.finetune",
    "compare": "commands.compare",
    "inspect": "commands.inspect",
    "evaluate": "commands.evaluate",
    "import_model": "commands.import_model",
    "export": "commands.export",
    "vocab_add": "commands.vocab_add",
    "vocab_suggest": "commands.vocab_suggest",
    "vocab_prune": "commands.vocab_prune",
    "doctor": "commands.doctor",
    "load": "inference.trained_model",
    "TrainedModel": "inference.trained_model",
    "Callback": "training.callback",
    "Trainer": "training.trainer",
}
_PACKAGES = ("corpus", "tasks", "batching", "graph")

__all__ = [*_MODULE_BY_NAME, *_PACKAGES]

configure_logging()


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"ernie_mt.{_MODULE_BY_NAME[name]}"), name)
    if name in _PACKAGES:
        return import_module(f"ernie_mt.{name}")
    raise AttributeError(f"module 'ernie_mt' has no attribute {name!r}")
