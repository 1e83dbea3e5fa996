"""Loads plugins, and keeps registries of their tasks and readers."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

from ernie_mt.utils.errors import ConfigError, PluginError, suggest_closest


class Registry[Entry: Callable](dict[str, Entry]):
    """Classes or functions by name. `kind`, such as "task", describes them in error messages."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def register_entry(self, name: str, entry: Entry) -> Entry:
        """Register and return `entry`. Raise a PluginError if another definition has `name`."""
        existing = self.get(name, entry)
        # The same definition again is a plugin loaded twice, or a notebook cell run twice.
        if (existing.__module__, existing.__qualname__) != (entry.__module__, entry.__qualname__):
            raise PluginError(f"a {self.kind} named {name} is already registered; rename yours")
        self[name] = entry
        return entry

    def __missing__(self, name: str) -> Entry:
        suggestion = f"{suggest_closest(name, self)} " if self else ""
        raise ConfigError(
            f"no {self.kind} is registered as {name}; {suggestion}(a custom one needs --plugin)"
        )


def load_plugins(plugins: Iterable[str] | None) -> None:
    """Run each absolute file path or module name. This runs code, so never pass stored values."""
    for plugin in plugins or []:
        try:
            if Path(plugin).is_absolute():
                _run_file(Path(plugin))
            else:
                importlib.import_module(plugin)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == plugin]
            raise PluginError(
                f"--plugin {plugin}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
            ) from error


def _run_file(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(f"ernie_mt_plugin_{path.stem}", path)
    if not spec or not spec.loader:
        raise ValueError("expected a .py file or a module's name")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
