"""Parses the text of a lowered program into plain data, which needs no Paddle to be replayed."""

import json
import re
from typing import Any, NamedTuple

_OPERATOR = re.compile(
    r'\((?P<outputs>[^)]*)\) = "(?:builtin\.)?(?P<name>\w+)[^"]*" (?:\[id:\d+\] )?'
    r"\((?P<inputs>[^)]*)\) \{(?P<attributes>.*)\} : \((?P<input_types>.*)\) -> ?(?P<types>.*)"
)
_ATTRIBUTE = re.compile(r'(\w+):("[^"]*"|\[[^]]*\]|<[^>]*>|[^,]*)')
_UNUSED_ATTRIBUTES = {"op_name", "origin_id", "stop_gradient", "op_callstack", "struct_name"}


class Operator(NamedTuple):
    """An operator whose name ends with _ runs in place. An absent value is None."""

    name: str
    inputs: list[str | None]
    outputs: list[str | None]
    attributes: dict[str, Any]
    on_host: bool  # Whether a CPU kernel was selected.


def parse_program(text: str) -> list[Operator]:
    """Return the operators of `text`, which must have no control flow."""
    operators = []
    for line in text.strip().splitlines()[1:-1]:
        match = _OPERATOR.fullmatch(line.strip())
        if not match:
            raise ValueError(f"not an operator without blocks: {line[:200]}")
        attributes = {
            name: _parse_value(value)
            for name, value in _ATTRIBUTE.findall(match["attributes"])
            if name not in _UNUSED_ATTRIBUTES
        }
        on_host = attributes.pop("kernel_key", "").startswith("<backend:CPU")
        name = "unpack" if '"builtin.split"' in line else match["name"]
        inputs = _parse_values(match["inputs"], match["input_types"])
        outputs = _parse_values(match["outputs"], match["types"])
        operators.append(Operator(name, inputs, outputs, attributes, on_host))
    return operators


def _parse_values(names: str, types: str) -> list[str | None]:
    pairs = zip(names.split(", "), types.split(", "), strict=True) if names else []
    return [None if "NULL" in value_type else name for name, value_type in pairs]


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # A data type or a device.
        return text
