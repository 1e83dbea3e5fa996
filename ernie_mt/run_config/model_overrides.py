"""The settings that change a model's config: dropout, weight sharing and the context length."""

from typing import Any

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.config.schema import TrainSettings
from ernie_mt.utils.errors import ConfigError


def apply_model_overrides(config: ModelConfig, settings: TrainSettings) -> ModelConfig:
    """Return `config` as `settings` change it. An initial model's context may grow."""
    is_rotary, length = config.positions == "rotary", settings.max_seq_len or 0
    if settings.rope_theta and not is_rotary:
        raise ConfigError("--rope_theta needs rotary positions, but the model's are learned")
    updates: dict[str, Any] = {
        "weight_sharing": settings.weight_sharing,
        "hidden_dropout_prob": settings.dropout,
        "attention_probs_dropout_prob": settings.dropout,
        "rope_theta": settings.rope_theta,
    }
    if settings.init_checkpoint and length > config.max_position_embeddings:
        if not is_rotary:
            raise ConfigError(
                f"max_seq_len is {length} tokens, past the model's max_position_embeddings "
                f"({config.max_position_embeddings}); its positions are learned, and only rotary "
                "ones can be extended"
            )
        theta = settings.rope_theta or max(config.rope_theta, compute_min_rope_theta(length))
        updates |= {"max_position_embeddings": length, "rope_theta": theta}
    return config.model_copy(
        update={key: value for key, value in updates.items() if value is not None}
    )


def compute_min_rope_theta(max_seq_len: int) -> float:
    """Return the power law through ModernBERT's 10,000 at 1,024 tokens and 160,000 at 8,192."""
    return round(10_000 * (max_seq_len / 1024) ** (4 / 3), -3)
