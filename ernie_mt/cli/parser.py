"""An argument parser that derives its flags from settings schemas."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ernie_mt.config.fields import Settings
from ernie_mt.config.schema import ALIASES
from ernie_mt.utils.errors import ConfigError, suggest_closest


class Parser(argparse.ArgumentParser):
    """Accepts `-` or `_` within flag names, and raises a ConfigError for invalid arguments."""

    def __init__(self, **options: Any) -> None:
        # An omitted flag is absent from the result, so the library treats it as unset.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        self.flags = {"--help"}

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        if names[0].startswith("--"):
            self.flags.update(names)
        return action

    def add_settings(self, schema: type[Settings], names: Sequence[str] = ()) -> None:
        """Add a flag for each field of `schema`, or only for the fields in `names`."""
        repeated = schema.list_marked("repeated")
        for name in names or schema.model_fields:
            field = schema.model_fields[name]
            aliases = [f"--{alias}" for alias, target in ALIASES.items() if target == name]
            options: dict[str, Any] = {"required": field.is_required(), "metavar": "X"}
            if bool in (field.annotation, *get_args(field.annotation)):
                options |= {"nargs": "?", "const": True, "metavar": "BOOL"}
            elif name in repeated:
                options |= {"action": "append"}
            elif _is_list(field.annotation):
                options |= {"nargs": "+", "action": "extend"}
                options |= {"metavar": "PATH"} if name.endswith("corpus") else {}
            help_text = describe_setting(field).replace("%", "%%")
            self.add_argument(f"--{name}", *aliases, help=help_text, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if args is not None and "--json" in self.flags:  # Only a subcommand's parser has --json.
            args = list(args)
            flags_end = args.index("--") if "--" in args else len(args)
            for index, argument in enumerate(args[:flags_end]):
                flag, equals, value = argument.partition("=")
                if flag.startswith("--") and " " not in flag:
                    flag = "--" + flag[2:].replace("-", "_")
                    if flag not in self.flags:
                        raise ConfigError(
                            f"unknown flag {flag}; {suggest_closest(flag, self.flags)}"
                        )
                    args[index] = flag + equals + value
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `{self.prog} --help`")


def _is_list(annotation: Any) -> bool:
    """Whether `annotation` allows a list of scalars; a flag cannot pass a list of dicts."""
    if get_origin(annotation) is list:
        return get_origin(get_args(annotation)[0]) is not dict
    return any(map(_is_list, get_args(annotation)))


def describe_setting(field: FieldInfo) -> str:
    """Return the choices, description and default of `field`, for --help and docs/settings.md."""
    text = field.description or ""
    annotations = (field.annotation, *get_args(field.annotation))
    arguments = (argument for annotation in annotations for argument in get_args(annotation))
    if choices := [argument for argument in arguments if isinstance(argument, str)]:
        text = f"{', '.join(choices)}: {text}"
    if not field.is_required() and field.default is not None and field.default is not False:
        text += f"; default: {field.default}"
    return text
