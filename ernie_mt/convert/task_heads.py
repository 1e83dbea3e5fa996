"""Finds the fine-tuned head of an external model, and the task that predicts with it."""

import logging
import re
from typing import Any, NamedTuple

from ernie_mt.config.model_config import ModelConfig
from ernie_mt.convert.architectures.base import ConfigValues, select_adapter
from ernie_mt.convert.weight_map import Tensors, WeightMap
from ernie_mt.tasks import TaskSpec
from ernie_mt.tasks.group import build_task
from ernie_mt.tasks.question_answering import AnswerOptions
from ernie_mt.tokenization.spans import HAN
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import ConfigError

logger = logging.getLogger(__name__)

# In an exported config, the task options that `predict` needs and Transformers has no key for.
OPTIONS_KEY = "ernie_mt_task_options"
EXPORTED_OPTIONS = {"by_character", "unanswerable", "max_answer_tokens"}
_HEAD_CLASS = re.compile(r".*For(SequenceClassification|TokenClassification|QuestionAnswering)")
_HAN_CHARACTER = re.compile(f"[{HAN}]")
_MIN_CHINESE_VOCABULARY_FRACTION = 0.15


class ImportedHead(NamedTuple):
    """A task group's entry, which has no table, and the weight map that includes its head."""

    entry: dict[str, Any]
    weight_map: WeightMap


def find_task_head(
    values: ConfigValues,
    config: ModelConfig,
    weight_map: WeightMap,
    external: Tensors,
    tokenizer: Tokenizer,
) -> ImportedHead | None:
    """Return the head of the class that the config `values` name. Log why if it is unsupported."""
    if not (match := _HEAD_CLASS.fullmatch(str((values.get("architectures") or [""])[0]))):
        return None
    try:
        return _map_head(match[1], values, config, weight_map, external, tokenizer)
    except ConfigError as error:
        logger.warning(f"The head of {match[0]} is not imported: {error}")
        return None


def _map_head(
    head_type: str,
    values: ConfigValues,
    config: ModelConfig,
    weight_map: WeightMap,
    external: Tensors,
    tokenizer: Tokenizer,
) -> ImportedHead:
    labels = _read_labels(values)
    name, options = _select_task(head_type, values, labels, tokenizer)
    options |= {"label_column": "label"} | values.get(OPTIONS_KEY, {})
    entry = {"task_name": name, "prob": 1.0, "lm_weight": 0.0, "options": options}
    head, adapter = build_task(TaskSpec(**entry)).head, select_adapter(config)
    assert head
    is_pooled, is_span = head.uses_pooler(config), head_type == "QuestionAnswering"
    layers = adapter.map_classifier_layers(head.layer_name, is_pooled)
    if is_span and f"{adapter.span_layer}.weight" in external:  # PaddleNLP's is a classifier.
        layers = adapter.map_span_layers(head.layer_name, is_pooled)
    weight_map = weight_map.replace_layers(layers)
    tensors, _ = weight_map.from_external(external, 0)
    width, hidden = 2 if is_span else len(labels), config.hidden_size
    shapes = {f"{head.layer_name}.weight": (hidden, width), f"{head.layer_name}.bias": (width,)}
    shapes |= {"pooler.dense.weight": (hidden, hidden)} if is_pooled else {}
    for tensor_name, shape in shapes.items():
        if tensor_name not in tensors or tensors[tensor_name].shape != shape:
            raise ConfigError(f"no tensor gives {tensor_name} the shape {list(shape)}")
    return ImportedHead(entry, weight_map)


def _read_labels(values: ConfigValues) -> list[str]:
    """Transformers omits the labels from its config if they are the default two."""
    if not (names := values.get("id2label")):
        return [f"LABEL_{index}" for index in range(values.get("num_labels", 2))]
    indices = list(map(str, range(len(names))))
    if not isinstance(names, dict) or set(names) != set(indices):
        raise ConfigError(f"id2label must have the keys 0 to {len(names) - 1}")
    return [str(names[index]) for index in indices]


def _select_task(
    head_type: str, values: ConfigValues, labels: list[str], tokenizer: Tokenizer
) -> tuple[str, dict[str, Any]]:
    """Return the task that decodes as Transformers' pipelines do, and its options."""
    if head_type == "QuestionAnswering":
        return "question_answering", AnswerOptions(
            text_column=["question", "context"], label_column="answers"
        ).model_dump()
    if head_type == "TokenClassification":
        han_count = sum(bool(_HAN_CHARACTER.fullmatch(token or "")) for token in tokenizer.tokens)
        by_character = han_count > _MIN_CHINESE_VOCABULARY_FRACTION * tokenizer.vocab_size
        return "tagging", {
            "text_column": ["tokens"],
            "labels": labels,
            "by_character": by_character,
        }
    if (pooling := values.get("classifier_pooling", "cls")) != "cls":
        raise ConfigError(f"classifier_pooling {pooling} is not supported")
    problem_type = values.get("problem_type")
    if problem_type == "regression":
        if len(labels) > 1:
            raise ConfigError(f"regression has one output, not {len(labels)}")
        return "regression", {"text_column": ["text"], "mean": 0.0, "deviation": 1.0}
    if len(labels) == 1:
        return "reranking", {"text_column": ["query", "passage"], "output_name": labels[0]}
    name = "multi_label" if problem_type == "multi_label_classification" else "classification"
    return name, {"text_column": ["text"], "labels": labels}
