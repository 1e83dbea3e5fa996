"""Schemas of `TrainedModel`'s keyword arguments, with the constraints of the matching flags."""

from typing import Any

from pydantic import PositiveInt, create_model

from ernie_mt.config.downstream import AnswerSettings, EmbedSettings, PredictSettings
from ernie_mt.config.fields import Settings


def _select_fields(schema: type[Settings], *names: str) -> type[Settings]:
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in schema.model_fields.items()
        if name in names
    }
    return create_model(schema.__name__, __base__=Settings, **fields)


LoadOptions = _select_fields(EmbedSettings, "threads")
EmbedOptions = _select_fields(EmbedSettings, "pooling", "max_seq_len", "role")
_PredictFlags: Any = _select_fields(
    PredictSettings, "head", "max_seq_len", *AnswerSettings.model_fields
)


class PredictOptions(_PredictFlags):
    """The arguments of `TrainedModel.predict`."""

    probabilities: bool = False


class FillOptions(Settings):
    """The arguments of `TrainedModel.fill`."""

    text: str
    top: PositiveInt
