"""The base class of settings schemas, and their common field types."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from ernie_mt.utils.errors import ConfigError

_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4095


def wrap_in_list(value: Any) -> Any:
    """Return a scalar `value` as a one-element list, and any other unchanged."""
    return [value] if isinstance(value, str | os.PathLike | int | float) else value


def _parse_name_or_path(value: Any) -> Any:
    is_path = isinstance(value, os.PathLike) or (
        isinstance(value, str) and Path(value).stem != value
    )
    return str(resolve_path(value)) if is_path else value


def _parse_module_or_path(value: Any) -> Any:
    is_file_name = isinstance(value, str) and (value.endswith(".py") or "/" in value)
    return str(resolve_path(value)) if is_file_name or isinstance(value, os.PathLike) else value


def resolve_path(value: str | os.PathLike[str]) -> Path:
    """Return `value` as an absolute path. Raise ConfigError if it is text rather than a path."""
    text = os.fspath(value)
    encoded = text.encode(errors="replace")
    name_length = max(map(len, encoded.split(b"/")))
    is_too_long = name_length > _MAX_NAME_BYTES or len(encoded) > _MAX_PATH_BYTES
    if is_too_long or "\0" in text or ("\n" in text and not os.path.lexists(text)):
        raise ConfigError(
            f"expected a path, not the text {text[:40]!r}...; write texts to a file, one JSON "
            'object {"text": ...} per line, and give its path'
        )
    # Path.expanduser raises RuntimeError for an unknown user.
    return Path(os.path.expanduser(text)).resolve()  # noqa: PTH111


def resolve_model_source(source: str | os.PathLike[str]) -> Path:
    """Return an absolute path, unless `source` has the form of a Hugging Face name.

    The result is stored with a run and compared on resume, so it must not depend on unrelated
    files. `convert.hub` rejects mistyped local paths before it makes a request.
    """
    path, name = resolve_path(source), os.fspath(source)
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    return Path(name) if is_name and not Path(name.partition("/")[0]).exists() else path


def _parse_model_source(value: Any) -> Any:
    # Before conversion to Path, which drops the "./" that marks a local path.
    return resolve_model_source(value) if isinstance(value, str | os.PathLike) else value


ModelSource = Annotated[Path, BeforeValidator(_parse_model_source)]
AbsolutePath = Annotated[Path, AfterValidator(resolve_path)]
PathText = Annotated[AbsolutePath, PlainSerializer(str)]
Paths = Annotated[list[AbsolutePath], BeforeValidator(wrap_in_list), Field(min_length=1)]
Weights = Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(wrap_in_list)]
NameOrPath = Annotated[str, BeforeValidator(_parse_name_or_path)]
ModuleOrPath = Annotated[str, BeforeValidator(_parse_module_or_path)]


def declare_setting(
    default: Any,
    description: str,
    *,
    immutable_on_resume: bool = False,
    repeated: bool = False,
    ignored: bool = False,
    **constraints: Any,
) -> Any:
    """Return a field of a `Settings` schema.

    Args:
        default: Its value when unset, or `...` if it is required.
        description: Its text in `--help` and in docs/settings.md.
        immutable_on_resume: Resuming a run with a different value raises an error.
        repeated: The list takes one value per use of its flag, so positionals may follow it.
        ignored: It is accepted for compatibility, and has no effect.
        constraints: Pydantic's, such as `ge`.
    """
    marks: dict[str, Any] = {"immutable_on_resume": immutable_on_resume}
    marks |= {"repeated": repeated, "ignored": ignored}
    return Field(default, description=description, json_schema_extra=marks, **constraints)


class Settings(BaseModel):
    """A schema whose fields are flags, YAML keys and keyword arguments."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def select_settings[Subset: Settings](self, schema: type[Subset]) -> Subset:
        """Return only the settings of `schema`, which is a base class of this class."""
        return schema.model_validate(self.model_dump(include=set(schema.model_fields)))

    @classmethod
    def list_marked(cls, mark: Literal["immutable_on_resume", "repeated", "ignored"]) -> list[str]:
        """Return the names of the settings that were declared with `mark`."""
        extras = {name: field.json_schema_extra for name, field in cls.model_fields.items()}
        return [name for name, marks in extras.items() if isinstance(marks, dict) and marks[mark]]
