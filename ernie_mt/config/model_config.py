"""The config of the encoder, which expresses every supported architecture."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ernie_mt.utils.errors import ConfigError, parse_config
from ernie_mt.utils.files import PathLike, read_json

MAX_LAYERS, MAX_PARAMETERS = 256, 20_000_000_000

PositiveInt = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, lt=1)]

# Keys of ERNIE's later scripts, each with the values that the encoder supports.
_SUPPORTED_VALUES: dict[str, list[Any]] = {
    "pre_encoder_cmd": ["nd", "n"],
    "preprocess_cmd": [""],
    "postprocess_cmd": ["dan", "an"],
    "param_share": ["normal", None],
    "emb_mapping_in": [False],
    "n_layer_per_block": [1],
    # Keys of Google's BERT and of Transformers.
    "directionality": ["bidi"],
    "pooler_type": ["first_token_transform"],
    "position_embedding_type": ["absolute"],
    "is_decoder": [False],
    "add_cross_attention": [False],
    "tie_word_embeddings": [True],
}
# Keys of Google's BERT and of Transformers that do not affect the encoder.
_IGNORED_KEYS = {
    *("pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
    *("pooler_size_per_head", "architectures", "transformers_version", "_name_or_path"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "use_cache"),
    *("classifier_dropout", "gradient_checkpointing", "output_past"),
}
_RENAMED_KEYS = {"sent_type_vocab_size": "type_vocab_size", "epsilon": "layer_norm_eps"}
# Another architecture's keys may have other meanings, so only its adapter may read them.
_USER_MODEL_TYPES = (None, "bert", "ernie", "modernbert")


class ModelConfig(BaseModel):
    """The architecture and sizes. The defaults are ERNIE's; docs/training.md lists the keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model_type: str | None = None  # Selects the `ArchitectureAdapter` for an export.
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: int = Field(ge=1, le=MAX_LAYERS)
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt
    embedding_size: PositiveInt | None = None  # If set, a linear layer projects it to hidden_size.
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: int = Field(2, ge=0)  # 0: no segment embedding.
    task_type_vocab_size: int = Field(0, ge=0)  # 0: no task embedding.
    block: Literal["post_norm", "pre_norm", "rezero"] = "post_norm"
    positions: Literal["learned", "rotary"] = "learned"
    relative_position_buckets: Literal[0, 32] = 0  # 0: no relative attention bias.
    separator_count: Literal[1, 2] = 1  # The [SEP] tokens between two segments.
    rope_theta: float = Field(10_000.0, gt=0)
    local_rope_theta: float = Field(10_000.0, gt=0)  # For sliding-window layers.
    attention_windows: list[PositiveInt | None] | None = None
    feed_forward: Literal["plain", "gated"] = "plain"
    hidden_act: Literal["gelu", "gelu_tanh", "relu", "silu"] = "gelu"
    pooler: Literal["tanh", "relu", "gelu", "norm"] = "tanh"
    bias: bool = True
    weight_sharing: bool = True
    layer_norm_eps: float = Field(1e-5, gt=0)
    hidden_dropout_prob: Probability = 0.1
    attention_probs_dropout_prob: Probability = 0.1
    initializer: Literal["normal", "fan_in", "primed"] = "normal"
    initializer_range: float = Field(0.02, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _convert_legacy_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        values = {key: value for key, value in data.items() if key not in _IGNORED_KEYS}
        for legacy_key, key in _RENAMED_KEYS.items():
            if legacy_key in values:
                values[key] = values.pop(legacy_key)
        if (use_task_id := values.pop("use_task_id", None)) is not None:
            task_count = values.get("task_type_vocab_size") or 1
            values["task_type_vocab_size"] = task_count if use_task_id else 0
        if values.get("hidden_act") == "gelu.approximate":
            values["hidden_act"] = "gelu_tanh"
        hidden_size = values.get("hidden_size")
        supported = _SUPPORTED_VALUES | {"emb_size": [hidden_size]}
        actual = {key: values.pop(key) for key in supported if key in values}
        errors = [
            f"{key} {value!r}" for key, value in actual.items() if value not in supported[key]
        ]
        if errors:
            raise ValueError(f"a model with {' or '.join(errors)} is not supported")
        for key in ("pre_encoder_cmd", "postprocess_cmd"):  # "d" stands for dropout.
            if "d" not in actual.get(key, "d") and values.get("hidden_dropout_prob") != 0:
                raise ValueError(f"{key} {actual[key]!r} is supported only without hidden dropout")
        if isinstance(hidden_size, int):
            values.setdefault("intermediate_size", 4 * hidden_size)
        return values

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError("rotary positions need hidden_size / num_attention_heads to be even")
        can_prime = self.num_attention_heads > 1 and self.head_size % 2 == 0
        if self.initializer == "primed" and self.positions == "learned" and not can_prime:
            raise ValueError(
                "initializer primed with learned positions needs two or more heads of an even size"
            )
        if self.initializer == "primed" and self.embedding_size:
            raise ValueError("initializer primed does not support embedding_size")
        row_count = self.vocab_size + self.type_vocab_size + self.task_type_vocab_size
        row_count += self.max_position_embeddings * (self.positions == "learned")
        row_count += self.num_hidden_layers * (4 * self.hidden_size + 2 * self.intermediate_size)
        if row_count * self.hidden_size > MAX_PARAMETERS:
            raise ValueError(f"the model has over {MAX_PARAMETERS:,} parameters; check its sizes")
        if len(self.windows) != self.num_hidden_layers:
            raise ValueError("attention_windows needs one entry for each of num_hidden_layers")
        return self

    @property
    def head_size(self) -> int:
        """The dimension of one attention head."""
        return self.hidden_size // self.num_attention_heads

    @property
    def embedding_width(self) -> int:
        """The dimension of the embeddings, and of the masked-LM head's last layer."""
        return self.embedding_size or self.hidden_size

    @property
    def windows(self) -> list[int | None]:
        """For each layer, the attention window on each side, or None for global attention."""
        return self.attention_windows or [None] * self.num_hidden_layers

    def grow_embeddings(self, segment_count: int, task_count: int) -> Self:
        """Return a config whose segment and task embeddings, where present, have enough rows."""
        required = {"type_vocab_size": segment_count, "task_type_vocab_size": task_count}
        sizes = {key: getattr(self, key) for key in required}
        return self.model_copy(
            update={key: max(size, required[key]) for key, size in sizes.items() if size}
        )

    def check_length(self, length: int, name: str) -> None:
        """Raise a ConfigError that starts with `name` if `length` exceeds the positions."""
        if length > self.max_position_embeddings:
            raise ConfigError(
                f"{name} is {length} tokens, past the model's max_position_embeddings "
                f"({self.max_position_embeddings})"
            )


def load_model_config(source: PathLike | ModelConfig | Mapping[str, Any]) -> ModelConfig:
    """Return the config in an `ernie_config.json`, a model's `config.json` or a mapping."""
    values: Any = source
    location = "model config"
    if isinstance(source, str | os.PathLike):
        values, location = read_json(Path(source)), str(source)
        if isinstance(values, dict) and "format_version" in values:
            return parse_config(ModelConfig, values.get("network"), location)
    if isinstance(values, Mapping) and values.get("model_type") not in _USER_MODEL_TYPES:
        raise ConfigError(
            f"{location}: model_type {values['model_type']!r} is not supported in a model config; "
            f"choose from {', '.join(filter(None, _USER_MODEL_TYPES))}"
        )
    return parse_config(ModelConfig, values, location)
