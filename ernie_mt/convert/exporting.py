"""Writes a model as a Transformers or PaddleNLP directory."""

import logging
import pickle
from pathlib import Path

import numpy as np
from tokenizers import models, normalizers

from ernie_mt.checkpoint.model_directory import PretrainedModel, write_tensors
from ernie_mt.checkpoint.parameters import HEAD_PREFIXES, LM_BIAS, is_pooled
from ernie_mt.convert import task_rows
from ernie_mt.convert.architectures.base import ArchitectureAdapter, ConfigValues, select_adapter
from ernie_mt.convert.architectures.bert import DECODER
from ernie_mt.convert.sentence_transformers import can_express_pooling, write_pooling
from ernie_mt.convert.task_heads import EXPORTED_OPTIONS, OPTIONS_KEY
from ernie_mt.convert.weight_map import Tensors, WeightMap
from ernie_mt.outputs.ownership import CONFIG_FILE, WEIGHTS_FILE
from ernie_mt.tasks import TaskSpec
from ernie_mt.tasks.group import build_task
from ernie_mt.tasks.labelled import Regression
from ernie_mt.tasks.multi_label import MultiLabel
from ernie_mt.tasks.question_answering import QuestionAnswering
from ernie_mt.tasks.reranking import Reranking
from ernie_mt.tokenization.loading import VOCAB_FILE
from ernie_mt.tokenization.pretrained import TOKENIZER_CONFIG_FILE
from ernie_mt.tokenization.tokenizer import Tokenizer
from ernie_mt.utils.errors import InputError, ModelError, suggest_closest
from ernie_mt.utils.files import write_json

logger = logging.getLogger(__name__)

_ENCODER_DIRECTORY = "0_Transformer"
_ALL_HEAD_PREFIXES = ("lm_head.", *HEAD_PREFIXES)


def export_to_transformers(model: PretrainedModel, directory: Path, head: str | None) -> str:
    """Write `model` to `directory`, and return the name of the class that loads it.

    `head` is a task's name; None selects the masked-LM head, or else the only task's.
    """
    default_task_id = task_rows.get_default_task_id(model.info, head)
    values = _write_transformers_model(model, directory, head, default_task_id)
    [class_name], task_ids = values["architectures"], values.get(task_rows.CONFIG_KEY, {})
    if task_ids.get("fill") and class_name.endswith("ForMaskedLM"):
        logger.warning(
            f"Task id 0 is that of `embed`; for the logits of `fill`, pass id {task_ids['fill']}"
        )
    if not can_express_pooling(model.info):
        logger.warning(
            "No pooling files are written: Sentence Transformers cannot pool as `embed` does"
        )
        return class_name
    encoder_path = ""
    if task_ids.get("embed"):
        # Sentence Transformers cannot pass task ids, so it gets a copy with that row first.
        encoder_path = _ENCODER_DIRECTORY
        (directory / encoder_path).mkdir()
        _write_transformers_model(model, directory / encoder_path, head, model.info.vector_task_id)
    write_pooling(directory, model.info, model.read_tensors(), encoder_path)
    return class_name


def export_to_paddlenlp(model: PretrainedModel, directory: Path, head: str | None) -> str:
    """Like `export_to_transformers`, for PaddleNLP."""
    config, tokenizer = model.info.network, model.tokenizer
    adapter, weight_map = select_adapter(config).select_paddlenlp_format(config)
    if feature := _find_paddlenlp_error(model):
        raise ModelError(f"PaddleNLP cannot express {feature}")
    task_id = task_rows.get_default_task_id(model.info, head)
    values, tensors = _convert_model(model, adapter, weight_map, head, task_id)
    # PaddleNLP looks up tied tensors under both their names.
    if weight_map.tensors[LM_BIAS] in tensors:
        tensors[f"{DECODER}.weight"] = tensors[weight_map.layers["embeddings.word"] + ".weight"]
        tensors[f"{DECODER}.bias"] = tensors[weight_map.tensors[LM_BIAS]]
    with (directory / "model_state.pdparams").open("wb") as file:
        pickle.dump(tensors, file, protocol=4)
    tokens = map(tokenizer.backend.id_to_token, range(tokenizer.vocab_size))
    (directory / VOCAB_FILE).write_text("".join(f"{token}\n" for token in tokens), encoding="utf-8")
    normalizer = tokenizer.backend.normalizer
    tokenizer_values = {
        "tokenizer_class": f"{adapter.class_prefix}Tokenizer",
        "do_lower_case": normalizer.lowercase,
        "tokenize_chinese_chars": normalizer.handle_chinese_chars,
        "strip_accents": normalizer.strip_accents,
    }
    _write_configs(model, directory, values, tokenizer_values)
    return values["architectures"][0]


def save_tokenizer(model: PretrainedModel, directory: Path) -> None:
    """Save the model's tokenizer with the template of training, and not its own."""
    config, tokenizer = model.info.network, Tokenizer.from_json(model.tokenizer.dump_json())
    tokenizer.set_template(config.separator_count, int(config.type_vocab_size > 1))
    tokenizer.save(directory)


def _write_transformers_model(
    model: PretrainedModel, directory: Path, head: str | None, task_id: int
) -> ConfigValues:
    """Write the weights, tokenizer and configs, and return the values of `config.json`."""
    adapter = select_adapter(model.info.network)
    weight_map = adapter.build_weight_map(adapter.encoder_prefix)
    values, tensors = _convert_model(model, adapter, weight_map, head, task_id)
    adapter.finish_export(values, tensors, model.tokenizer)
    write_tensors(directory / WEIGHTS_FILE, tensors, {"format": "pt"})
    save_tokenizer(model, directory)
    tokenizer_values = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": adapter.input_names,
        "clean_up_tokenization_spaces": False,
    }
    _write_configs(model, directory, values, tokenizer_values)
    return values


def _find_paddlenlp_error(model: PretrainedModel) -> str | None:
    """Return a feature of `model` that no PaddleNLP architecture supports, or None."""
    config, backend = model.info.network, model.tokenizer.backend
    if not config.weight_sharing:
        return "weight_sharing false"
    if config.hidden_act == "gelu_tanh":
        return "hidden_act gelu_tanh"
    if config.separator_count > 1:
        return f"separator_count {config.separator_count}"
    added_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
    if added_tokens - set(model.tokenizer.special_tokens.values()):
        return "tokens that were added to the vocabulary"
    is_wordpiece = isinstance(backend.model, models.WordPiece)
    if not (is_wordpiece and isinstance(backend.normalizer, normalizers.BertNormalizer)):
        return "a tokenizer other than BERT's WordPiece; train one with --kind wordpiece"
    return None


def _convert_model(
    model: PretrainedModel,
    adapter: ArchitectureAdapter,
    weight_map: WeightMap,
    head: str | None,
    task_id: int,
) -> tuple[ConfigValues, Tensors]:
    """Return the external config values and tensors, with `task_id` as row 0 of its embedding."""
    info, config, tensors = model.info, model.info.network, model.read_tensors()
    if not head and LM_BIAS not in tensors and len(info.task_group) == 1:
        head = info.task_names[0]
    if head in info.plugin_heads:
        raise ModelError(
            f"a plugin defines the head {head}, and no external class has an equivalent; use "
            "`predict --plugin`"
        )
    if error := adapter.find_export_error(config):
        raise ModelError(f"{model.path} cannot be exported: {error}")
    values = adapter.export_config(config) | {"pad_token_id": model.tokenizer.pad_id}
    task = info.labelled_tasks.get(head or "")
    if head and not (task and task.pooling):
        layer = _find_head_layer(head, tensors)
        is_token_level = layer.startswith("token_")
        uses_pooler = is_pooled(task, config) if task else not is_token_level
        is_span = isinstance(task, QuestionAnswering)
        map_layers = adapter.map_span_layers if is_span else adapter.map_classifier_layers
        weight_map = weight_map.replace_layers(map_layers(layer, uses_pooler))
        weight, bias = tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]
        if isinstance(task, Regression):  # The external head outputs unstandardized scores.
            weight = weight * np.float32(task.options.deviation)
            bias = task.rescale_scores(bias).astype(np.float32)
        tensors = _drop_tensors(tensors, _ALL_HEAD_PREFIXES + (() if uses_pooler else ("pooler.",)))
        tensors |= {f"{layer}.weight": weight, f"{layer}.bias": bias}
        values |= _describe_labels(_list_label_names(model, head, len(bias)))
        if task and (options := task.options.model_dump(include=EXPORTED_OPTIONS)):
            values[OPTIONS_KEY] = options
        if isinstance(task, MultiLabel):
            values["problem_type"] = "multi_label_classification"
        elif len(bias) == 1 and not isinstance(task, Reranking):
            values["problem_type"] = "regression"
        class_suffix = "ForTokenClassification" if is_token_level else "ForSequenceClassification"
        class_suffix = "ForQuestionAnswering" if is_span else class_suffix
    elif head or LM_BIAS not in tensors:
        class_suffix, tensors = "Model", _drop_tensors(tensors, _ALL_HEAD_PREFIXES)
    else:
        class_suffix, tensors = "ForMaskedLM", _drop_tensors(tensors, HEAD_PREFIXES)
    task_ids = task_rows.TaskIds(fill=info.task_id, embed=info.vector_task_id)
    tensors, task_ids = task_rows.move_row_first(tensors, task_id, task_ids)
    if task_ids != task_rows.TaskIds():
        values[task_rows.CONFIG_KEY] = task_ids.model_dump()
    values["architectures"] = [adapter.class_prefix + class_suffix]
    return values, weight_map.to_external(tensors, config.num_hidden_layers)


def _drop_tensors(tensors: Tensors, prefixes: tuple[str, ...]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


def _find_head_layer(head: str, tensors: Tensors) -> str:
    layers = {
        name.split(".")[1]: name.removesuffix(".bias")
        for name in tensors
        if "heads." in name and name.endswith(".bias")
    }
    if head not in layers:
        suggestion = suggest_closest(head, layers) if layers else "it has no task head"
        raise ModelError(f"the model has no head named {head}; {suggestion}")
    return layers[head]


def _list_label_names(model: PretrainedModel, head: str, label_count: int) -> list[str]:
    """Return the task's label names, or indices if it has none or its code is not loaded."""
    indices = list(map(str, range(label_count)))
    if not (entry := model.info.get_entry(head)):
        return indices
    try:
        return list(build_task(TaskSpec(**entry)).label_names) or indices
    except InputError:
        return indices


def _describe_labels(labels: list[str]) -> ConfigValues:
    label_ids = {label: index for index, label in enumerate(labels)}
    return {"id2label": dict(enumerate(labels)), "label2id": label_ids}


def _write_configs(
    model: PretrainedModel, directory: Path, values: ConfigValues, tokenizer_values: ConfigValues
) -> None:
    tokens = {f"{role}_token": token for role, token in model.tokenizer.special_tokens.items()}
    length = {"model_max_length": model.info.max_seq_len}
    write_json(directory / CONFIG_FILE, values)
    write_json(directory / TOKENIZER_CONFIG_FILE, tokenizer_values | tokens | length)
