"""The names and shapes of a model's parameters, computed without building its graph."""

from collections.abc import Mapping

import numpy as np

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.tasks import Task, TaskHead, TokenHead

Shapes = dict[str, tuple[int, ...]]

SEGMENT_EMBEDDING, TASK_EMBEDDING = "embeddings.segment.weight", "embeddings.task.weight"
WORD_EMBEDDING, DECODER_WEIGHT = "embeddings.word.weight", "lm_head.decoder.weight"
LM_BIAS, RELATIVE_POSITION_BIAS = "lm_head.bias", "embeddings.relative_position.weight"
VOCABULARY_PARAMETERS = (WORD_EMBEDDING, DECODER_WEIGHT, LM_BIAS)
HEAD_PREFIXES = (TaskHead.layer_prefix, TokenHead.layer_prefix)


def has_trained_lm_head(tensors: Mapping[str, np.ndarray]) -> bool:
    """A new head's output bias is exactly zero, here and in Transformers, until its first step."""
    return LM_BIAS in tensors and bool(tensors[LM_BIAS].any())


def is_pooled(task: Task, config: ModelConfig) -> bool:
    """Whether `task`'s head reads the states through the pooler."""
    return bool(task.head and task.head.uses_pooler(config))


def compute_encoder_shapes(config: ModelConfig) -> Shapes:
    """Return the shapes of the encoder's parameters by name, without the pooler and the heads."""
    hidden, inner, width = config.hidden_size, config.intermediate_size, config.embedding_width
    row_counts = {
        "word": config.vocab_size,
        "position": config.max_position_embeddings * (config.positions == "learned"),
        "segment": config.type_vocab_size,
        "task": config.task_type_vocab_size,
    }
    shapes: Shapes = {
        f"embeddings.{name}.weight": (rows, width) for name, rows in row_counts.items() if rows
    }
    layers: Shapes = {"embeddings.norm": (width,)}
    if config.embedding_size:
        layers["embedding_projection"] = (width, hidden)
    if bucket_count := config.relative_position_buckets:
        shapes[RELATIVE_POSITION_BIAS] = (bucket_count, config.num_attention_heads)
    for block in (f"layers.{index}" for index in range(config.num_hidden_layers)):
        for part in ("query", "key", "value", "output"):
            layers[f"{block}.attention.{part}"] = (hidden, hidden)
        for part in ["up", "gate"] if config.feed_forward == "gated" else ["up"]:
            layers[f"{block}.feed_forward.{part}"] = (hidden, inner)
        layers[f"{block}.feed_forward.down"] = (inner, hidden)
        for part in ("attention", "feed_forward"):
            if config.block == "rezero":
                shapes[f"{block}.{part}_gain"] = (1,)
            else:
                layers[f"{block}.{part}_norm"] = (hidden,)
    if config.block == "pre_norm":
        layers["final_norm"] = layers.pop("layers.0.attention_norm")
    return shapes | _add_biases(layers, config)


def compute_lm_head_shapes(config: ModelConfig) -> Shapes:
    """Return the shapes of the masked-LM head's own parameters, by name."""
    hidden, width = config.hidden_size, config.embedding_width
    shapes = _add_biases({"lm_head.dense": (hidden, width), "lm_head.norm": (width,)}, config)
    if not config.weight_sharing:
        shapes[DECODER_WEIGHT] = (config.vocab_size, width)
    return shapes | {LM_BIAS: (config.vocab_size,)}


def _add_biases(layers: Shapes, config: ModelConfig) -> Shapes:
    biases = {f"{name}.bias": shape[-1:] for name, shape in layers.items() if config.bias}
    return {f"{name}.weight": shape for name, shape in layers.items()} | biases
