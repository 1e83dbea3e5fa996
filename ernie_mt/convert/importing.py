"""Opens a Transformers, PaddleNLP or legacy ERNIE model as a `PretrainedModel`."""

import logging
import re
from pathlib import Path

import numpy as np

from ernie_mt.checkpoint.model_directory import (
    ModelDirectory,
    ModelInfo,
    PretrainedModel,
    list_trained_checkpoints,
)
from ernie_mt.checkpoint.parameters import (
    DECODER_WEIGHT,
    SEGMENT_EMBEDDING,
    TASK_EMBEDDING,
    WORD_EMBEDDING,
    compute_encoder_shapes,
    compute_lm_head_shapes,
)
from ernie_mt.config.fields import resolve_model_source
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.config.schema import ImportSettings, TrainSettings
from ernie_mt.convert import configs, sentence_transformers, task_rows
from ernie_mt.convert.architectures.base import ADAPTER_REGISTRY, ConfigValues
from ernie_mt.convert.hub import download_model
from ernie_mt.convert.legacy_ernie import find_variable_directory, read_legacy_checkpoint
from ernie_mt.convert.task_heads import find_task_head
from ernie_mt.convert.weight_files import read_weights
from ernie_mt.convert.weight_map import Tensors, WeightMap
from ernie_mt.outputs.ownership import CONFIG_FILE, TOKENIZER_FILE
from ernie_mt.tokenization import pretrained
from ernie_mt.tokenization.loading import VOCAB_FILE, load_tokenizer
from ernie_mt.tokenization.tokenizer import SPECIAL_TOKENS, Tokenizer
from ernie_mt.utils.errors import ModelError, TokenizerError
from ernie_mt.utils.files import PathLike, read_json

logger = logging.getLogger(__name__)

ImportOptions = ImportSettings | TrainSettings

_HUB_FILES = [
    *(*configs.CONFIG_FILES, TOKENIZER_FILE, VOCAB_FILE),
    *(*pretrained.CONFIG_FILES, *sentence_transformers.FILE_PATTERNS),
]
_DEFAULT_SEQ_LEN = 512


class ImportedModel(PretrainedModel):
    """An external model, converted in memory.

    Args:
        source: An absolute path to a directory, or a Hugging Face name.
        options: Its `tokenizer`, `lowercase` and `ernie_config_path` override the model's.

    Attributes:
        initialized_names: The tensors that the source lacks, which were newly initialized.
        unused_names: The tensors of the source that the encoder has no parameter for.
    """

    def __init__(self, source: Path, options: ImportOptions) -> None:
        self.path = source
        directory = source if source.is_absolute() else download_model(source, _HUB_FILES)
        if not directory.is_dir():
            problem = "is a file" if directory.exists() else "does not exist"
            raise ModelError(f"{source} {problem}; give a model directory")
        if variables := find_variable_directory(directory):
            values: ConfigValues = {}
            config, weight_map, external = read_legacy_checkpoint(
                variables, options.ernie_config_path
            )
        else:
            values = configs.read_external_config(directory)
            config, weight_map, external = _read_pretrained_model(directory, values)
        self.tokenizer = _load_model_tokenizer(directory, options)
        if self.tokenizer.vocab_size > config.vocab_size:
            raise TokenizerError(
                f"the tokenizer of {source} has {self.tokenizer.vocab_size} tokens, but its "
                f"vocab_size is {config.vocab_size}"
            )
        head = find_task_head(values, config, weight_map, external, self.tokenizer)
        weight_map = head.weight_map if head else weight_map
        tensors, self.unused_names = weight_map.from_external(external, config.num_hidden_layers)
        config = _apply_pair_template(self.tokenizer, config, tensors if head else {})
        if config.weight_sharing:
            tensors.pop(DECODER_WEIGHT, None)
        self.initialized_names = _check_and_complete_tensors(
            tensors, config, weight_map, source, needs_lm_head=not head
        )
        pooling, pooler_tensors = sentence_transformers.read_pooling(directory, config)
        self._tensors = tensors | pooler_tensors
        self.info = ModelInfo(
            network=config,
            task_group=[head.entry] if head else task_rows.restore_rows(self._tensors, values),
            # An exported head's task has row 0, and plain text is only ever embedded.
            task_id=task_rows.read_task_ids(self._tensors, values).embed if head else 0,
            max_seq_len=_read_max_seq_len(directory, config),
            vocabulary_digest=self.tokenizer.vocabulary_digest,
            **pooling,
        )
        listed = {"Newly initialized": self.initialized_names, "Unused": self.unused_names}
        for status, names in listed.items():
            if names:
                logger.warning(f"{status} tensors in the import of {source}: {', '.join(names)}")

    def read_tensors(self, verify: bool = True) -> Tensors:
        return dict(self._tensors)


def open_any_model(model: PathLike) -> PretrainedModel:
    """Open a command's MODEL: a directory, or any other source that `import` takes."""
    return open_model(resolve_model_source(model), ImportSettings())


def open_model(source: Path, options: ImportOptions) -> PretrainedModel:
    """Open the model, checkpoint or run at `source`, or else import it with `options`."""
    config_path = source / CONFIG_FILE
    is_native = list_trained_checkpoints(source) or (
        config_path.is_file() and "format_version" in read_json(config_path)
    )
    return ModelDirectory(source) if is_native else ImportedModel(source, options)


def _read_pretrained_model(
    directory: Path, values: ConfigValues
) -> tuple[ModelConfig, WeightMap, Tensors]:
    """Return the config, weight map and external tensors for the config `values`."""
    # Reject an unsupported architecture before reading its weights.
    location = str(directory)
    config = configs.parse_external_config(values, location) if values.get("model_type") else None
    tensors = {
        re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)): tensor
        for name, tensor in read_weights(directory).items()
        if not name.endswith("_ids")
    }
    embedding_name = next((name for name in tensors if "embeddings." in name), "")
    encoder_prefix = embedding_name.partition("embeddings.")[0]
    model_type = values.get("model_type") or configs.infer_model_type(values, encoder_prefix)
    if not config:
        config = configs.parse_external_config(values | {"model_type": model_type}, location)
        logger.warning(f"The config of {directory} has no model_type; reading it as {model_type}")
    return *ADAPTER_REGISTRY[model_type].prepare_import(config, tensors, encoder_prefix), tensors


def _apply_pair_template(
    tokenizer: Tokenizer, config: ModelConfig, tensors: Tensors
) -> ModelConfig:
    """Return `config` with the tokenizer's separators. A BERT may have RoBERTa's tokenizer.

    If that gives both texts segment id 0, segment 1 in the fine-tuned `tensors` copies segment 0.
    """
    template = tokenizer.backend.encode("", "")
    if SEGMENT_EMBEDDING in tensors and template.ids and not any(template.type_ids):
        tensors[SEGMENT_EMBEDDING] = tensors[SEGMENT_EMBEDDING][[0] * config.type_vocab_size]
    is_repeated = template.ids.count(tokenizer.sep_id) > 2
    return config.model_copy(update={"separator_count": 2}) if is_repeated else config


def _read_max_seq_len(directory: Path, config: ModelConfig) -> int:
    length = sentence_transformers.read_max_seq_length(directory)
    if not length:
        limits = [pretrained.read_tokenizer_config(directory).model_max_length]
        if not (directory / sentence_transformers.MODULES_FILE).is_file():
            limits.append(_DEFAULT_SEQ_LEN)
        length = int(min(filter(None, [*limits, config.max_position_embeddings])))
    return min(length, config.max_position_embeddings)


def _load_model_tokenizer(directory: Path, options: ImportOptions) -> Tokenizer:
    if options.tokenizer:
        return load_tokenizer(options.tokenizer, options.lowercase)
    has_vocabulary = any((directory / name).is_file() for name in (TOKENIZER_FILE, VOCAB_FILE))
    if not has_vocabulary and directory.name == "params":
        return _load_model_tokenizer(directory.parent, options)
    config = pretrained.read_tokenizer_config(directory)
    if not has_vocabulary:
        pretrained.require_supported_class(directory, config)
        raise TokenizerError(
            f"{directory} has no {TOKENIZER_FILE} or {VOCAB_FILE}; give --vocab_path"
        )
    tokenizer = load_tokenizer(directory, options.lowercase)
    # The weights expect their own special tokens, whereas `Tokenizer` finds them by spelling.
    expected = [(role, token.content) for role, token in config.role_tokens.items()]
    if template := tokenizer.backend.encode("").tokens:
        expected += [("cls", template[0]), ("sep", " ".join(template[1:]))]
    for role, token in expected:
        if role in ("cls", "sep", "mask") and token != tokenizer.special_tokens[role]:
            raise TokenizerError(
                f"{directory}: the {role}_token {token!r} of the tokenizer class "
                f"{config.tokenizer_class or 'PreTrainedTokenizerFast'} is not supported; it must "
                f"be the first of {', '.join(SPECIAL_TOKENS[role])} that the vocabulary has"
            )
    return tokenizer


def _check_and_complete_tensors(
    tensors: Tensors, config: ModelConfig, weight_map: WeightMap, source: Path, needs_lm_head: bool
) -> list[str]:
    """Check every shape, add the missing optional tensors, and return their names."""
    mapping = weight_map.map_tensor_names(config.num_hidden_layers)
    external_names = {name: target for target, names in mapping.items() for name in names}
    lm_head_shapes, initialized_names = compute_lm_head_shapes(config) if needs_lm_head else {}, []
    for name, shape in (compute_encoder_shapes(config) | lm_head_shapes).items():
        if name in tensors:
            if tensors[name].shape != shape:
                raise ModelError(
                    f"{source}: {external_names[name]} gives {name} the shape "
                    f"{list(tensors[name].shape)}, but the config requires {list(shape)}"
                )
        elif name in lm_head_shapes or name == TASK_EMBEDDING:
            tensors[name] = _initialize_tensor(name, shape, tensors).astype(np.float32)
            initialized_names.append(name)
        else:
            raise ModelError(f"{source} lacks the tensor {external_names.get(name, name)}")
    return initialized_names


def _initialize_tensor(name: str, shape: tuple[int, ...], tensors: Tensors) -> np.ndarray:
    """A new masked-LM head scores each token by its word embedding; anything else is zero."""
    if name == DECODER_WEIGHT:
        return tensors[WORD_EMBEDDING]
    if name == "lm_head.dense.weight":
        return np.eye(shape[0], shape[1])
    return np.ones(shape) if name == "lm_head.norm.weight" else np.zeros(shape)
