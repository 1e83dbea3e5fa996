"""The errors that users see."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ValidationError


class InputError(ValueError):
    """An error that the user can fix. Its message names the location, the cause and the fix."""


class ConfigError(InputError):
    """An invalid flag, argument, settings file, task group or model config."""


class DataError(InputError):
    """A text or labelled file that is unreadable, ambiguous or unsuitable for its task."""


class ModelError(InputError):
    """A model that is missing or unsupported, or that lacks what the command needs."""


class TokenizerError(InputError):
    """A tokenizer that is invalid or unsupported, or that does not match the model or corpus."""


class CorruptFileError(InputError):
    """A stored corpus, checkpoint or model that is damaged or incomplete."""


class OutputError(InputError):
    """An `--out` that is locked, full, or holds something that must not be replaced."""


class ResumeError(InputError):
    """A request that conflicts with the run that is stored in `--out`."""


class PluginError(InputError):
    """A plugin that fails to load, or whose task, head or reader breaks its contract."""


class DivergenceError(InputError):
    """A loss, gradient or weight that is not finite."""


class OutOfMemoryError(InputError):
    """A micro-batch that does not fit in the memory of the host or the GPU."""


class JobError(RuntimeError):
    """A rank died or was lost. The input is not the cause, so a restart may succeed."""


class Stopped(SystemExit):
    """A signal ended the run. Uncaught, it exits with the status that shells expect."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
        self.code = 128 + signal


def format_error(error: Exception) -> str:
    """Return the one-line message for `error`."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def summarize_error(error: BaseException, max_length: int = 300) -> str:
    """Return the start of a library's message, on one line."""
    return " ".join(str(error).split())[:max_length]


def suggest_closest(name: str, choices: Iterable[str]) -> str:
    """Return a clause that names the choice closest to `name`, or else all `choices`."""
    choices = sorted(choices)
    closest = get_close_matches(name, choices, n=1)
    return f"did you mean {closest[0]}?" if closest else f"choose from {', '.join(choices)}"


def parse_config[Schema: BaseModel](schema: type[Schema], values: Any, location: str) -> Schema:
    """Return `values` as a `schema`, or raise a ConfigError that starts with `location`."""
    try:
        return schema.model_validate(values)
    except ValidationError as validation_error:
        # A misspelt key also leaves the correct one missing; the misspelling is the cause.
        errors = validation_error.errors()
        error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "extra_forbidden":
            message = f"unknown key {key}; {suggest_closest(key, schema.model_fields)}"
        elif error["type"] == "missing":
            message = f"{key} is missing"
        elif error["type"] == "value_error":
            message = str(error["ctx"]["error"])
        elif key:
            message = f"{key} is {error['input']!r}: {error['msg']}"
        else:
            message = "expected keys with values"
        raise ConfigError(f"{location}: {message}") from None
