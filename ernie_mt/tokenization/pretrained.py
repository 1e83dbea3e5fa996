"""Builds the tokenizer that Transformers' `AutoTokenizer` builds from a model directory.

A model-specific class takes only the vocabulary from `tokenizer.json`, and its pipeline from
`tokenizer_config.json`. The generic class does the opposite.
"""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from pydantic import BaseModel, RootModel, model_validator

from ernie_mt.outputs.ownership import CONFIG_FILE, TOKENIZER_FILE
from ernie_mt.tokenization.tokenizer import SPECIAL_TOKENS, TokenizerJson, list_steps
from ernie_mt.utils.errors import ConfigError, TokenizerError, parse_config
from ernie_mt.utils.files import read_json

logger = logging.getLogger(__name__)

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SENTENCE_CONFIG_FILE = "sentence_bert_config.json"
_SPECIAL_TOKENS_FILE, _ADDED_TOKENS_FILE = "special_tokens_map.json", "added_tokens.json"
CONFIG_FILES = (
    TOKENIZER_CONFIG_FILE,
    SENTENCE_CONFIG_FILE,
    _SPECIAL_TOKENS_FILE,
    _ADDED_TOKENS_FILE,
)
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_LOWERCASE = {"type": "Lowercase"}
_ROLE_ORDER = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # As Transformers adds them.


class AddedToken(BaseModel):
    """A token as Transformers' config files list it: a string, or an object with its flags."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # Default: unless special.
    special: bool = False

    @model_validator(mode="before")
    @classmethod
    def _parse_string(cls, value: Any) -> Any:
        return {"content": value} if isinstance(value, str) else value


class TokenizerConfig(BaseModel):
    """The keys of `tokenizer_config.json` that affect ids, with Transformers' defaults."""

    tokenizer_class: str | None = None
    auto_map: Any = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool | None = None
    model_max_length: float | None = None
    added_tokens_decoder: dict[int, AddedToken] | None = None
    additional_special_tokens: list[AddedToken] | None = None
    extra_special_tokens: list[AddedToken] | dict[str, AddedToken] | None = None
    bos_token: AddedToken | None = None
    eos_token: AddedToken | None = None
    unk_token: AddedToken | None = None
    sep_token: AddedToken | None = None
    pad_token: AddedToken | None = None
    cls_token: AddedToken | None = None
    mask_token: AddedToken | None = None

    @property
    def role_tokens(self) -> dict[str, AddedToken]:
        tokens = {role: getattr(self, f"{role}_token") for role in _ROLE_ORDER}
        return {role: token for role, token in tokens.items() if token}

    @property
    def extra_tokens(self) -> list[AddedToken]:
        tokens = self.extra_special_tokens or self.additional_special_tokens or []
        return list(tokens.values()) if isinstance(tokens, dict) else tokens


def read_optional_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if there is no such file."""
    values = read_json(path) if path.is_file() else {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: expected a JSON object")
    return values


def read_tokenizer_config(directory: Path) -> TokenizerConfig:
    """Merge the tokenizer's config files. `tokenizer_class` is None for the generic class."""
    path = directory / TOKENIZER_CONFIG_FILE
    values = read_optional_object(path)
    model_config = read_optional_object(directory / CONFIG_FILE)
    model_type = str(model_config.get("model_type"))
    class_name = (
        values.get("tokenizer_class")
        or values.get("init_class")  # PaddleNLP's key.
        or model_config.get("tokenizer_class")
        # Without a config, the vocabulary file decides, not the class's defaults.
        or (_CLASS_BY_MODEL_TYPE.get(model_type) if path.is_file() else None)
    )
    class_name = str(class_name or "").removesuffix("Fast")
    if class_name in _GENERIC_CLASSES or model_type == "modernbert":
        class_name = ""
    if "added_tokens_decoder" not in values:
        values |= read_optional_object(directory / _SPECIAL_TOKENS_FILE)
    return parse_config(
        TokenizerConfig, values | {"tokenizer_class": class_name or None}, str(path)
    )


def require_supported_class(directory: Path, config: TokenizerConfig) -> None:
    """Raise a TokenizerError unless the pipeline of `config`'s class can be reproduced."""
    if config.auto_map:
        raise _build_class_error(directory, config, "runs the repository's own code (auto_map)")
    if config.tokenizer_class and config.tokenizer_class not in _PIPELINES:
        raise _build_class_error(directory, config, "is not supported")


def apply_tokenizer_config(
    backend: tokenizers.Tokenizer, path: Path, config: TokenizerConfig
) -> tokenizers.Tokenizer:
    """Return `backend`, which was read from `path`, as the files beside `path` configure it."""
    tokenizer_json, directory = json.loads(backend.to_str()), path.parent
    tokens = config.added_tokens_decoder
    if tokens is None:
        tokens = _read_legacy_tokens(directory, tokenizer_json)
    was_lowercasing = bool(backend.normalizer) and "a" in backend.normalizer.normalize_str("A")
    if config.tokenizer_class:
        if path.suffix == ".model":  # Each class renumbers the pieces in its own way.
            raise _build_class_error(
                directory, config, f"is supported only with a {TOKENIZER_FILE}"
            )
        model_type, configure_pipeline = _PIPELINES[config.tokenizer_class]
        if (actual_type := tokenizer_json["model"]["type"]) != model_type:
            reason = f"needs a {model_type} model, not the {actual_type} of {path}"
            raise _build_class_error(directory, config, reason)
        configure_pipeline(tokenizer_json, config)
        tokenizer_json["added_tokens"] = []
        if model_type == "WordPiece" and config.do_lower_case and not was_lowercasing:
            logger.warning(
                f"Lower-casing, as {config.tokenizer_class} does with this {TOKENIZER_CONFIG_FILE},"
                f" although {path} is cased; --lowercase false keeps case"
            )
    elif path.suffix == ".txt" and "do_lower_case" in config.model_fields_set:
        _configure_bert(tokenizer_json, config)
    if read_optional_object(directory / SENTENCE_CONFIG_FILE).get("do_lower_case"):
        steps = list_steps(tokenizer_json["normalizer"], "normalizers")
        if _LOWERCASE not in steps:
            tokenizer_json["normalizer"] = _prepend_lowercase(steps)
    backend = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json))
    _add_tokens(backend, [tokens[token_id] for token_id in sorted(tokens)], config)
    return backend


def _prepend_lowercase(steps: list[TokenizerJson]) -> TokenizerJson:
    if [step["type"] for step in steps] != ["BertNormalizer"]:
        return {"type": "Sequence", "normalizers": [_LOWERCASE, *steps]}
    # The equivalent BertNormalizer can be exported to PaddleNLP.
    [step] = steps
    strip_accents = step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]
    return step | {"lowercase": True, "strip_accents": strip_accents}


def _read_legacy_tokens(directory: Path, tokenizer_json: TokenizerJson) -> dict[int, AddedToken]:
    path = directory / _ADDED_TOKENS_FILE
    ids = parse_config(RootModel[dict[str, int]], read_optional_object(path), str(path)).root
    tokens = {token_id: AddedToken(content=content) for content, token_id in ids.items()}
    return tokens | {entry["id"]: AddedToken(**entry) for entry in tokenizer_json["added_tokens"]}


def _add_tokens(
    backend: tokenizers.Tokenizer, tokens: list[AddedToken], config: TokenizerConfig
) -> None:
    role_names = {token.content for token in config.role_tokens.values()}
    extra_names = {token.content for token in config.extra_tokens}
    listed_names = {token.content for token in tokens}
    appended_names = {
        name
        for name in listed_names
        if backend.model.token_to_id(name) is None and not name.startswith("[vacant")
    }
    marker_names = (extra_names | appended_names).difference(role_names, *SPECIAL_TOKENS.values())
    listed_names |= {token.content for token in backend.get_added_tokens_decoder().values()}
    named_tokens = [*config.role_tokens.values(), *config.extra_tokens]
    for token in tokens + [token for token in named_tokens if token.content not in listed_names]:
        special = token.special or token.content in role_names | extra_names
        normalized = not special if token.normalized is None else token.normalized
        # Markers such as <e1> occur in the user's texts, where an unnormalized special token
        # would be split into characters.
        special &= normalized or token.content not in marker_names
        flags = token.model_dump() | {"special": special, "normalized": normalized}
        backend.add_tokens([tokenizers.AddedToken(**flags)])


def _build_class_error(directory: Path, config: TokenizerConfig, reason: str) -> TokenizerError:
    return TokenizerError(
        f"{directory}: the tokenizer class {config.tokenizer_class or 'AutoTokenizer'} {reason}. "
        f"A {TOKENIZER_FILE} or SentencePiece file that --tokenizer names is used without its "
        "class; to resume a run, omit --tokenizer"
    )


def _configure_bert(tokenizer_json: TokenizerJson, config: TokenizerConfig) -> None:
    tokenizer_json["normalizer"] = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.tokenize_chinese_chars,
        "strip_accents": config.strip_accents,
        "lowercase": config.do_lower_case,
    }
    tokenizer_json["pre_tokenizer"] = {"type": "BertPreTokenizer"}
    tokenizer_json["decoder"] = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    tokenizer_json["post_processor"] = None  # `Tokenizer` adds BERT's.
    tokenizer_json["model"] |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    if config.unk_token and config.unk_token.content in tokenizer_json["model"]["vocab"]:
        tokenizer_json["model"]["unk_token"] = config.unk_token.content


def _configure_xlm_roberta(tokenizer_json: TokenizerJson, config: TokenizerConfig) -> None:
    steps = list_steps(tokenizer_json["normalizer"], "normalizers")
    precompiled = (step for step in steps if step["type"] == "Precompiled")
    tokenizer_json["normalizer"] = next(precompiled, None)
    scheme = "never" if config.add_prefix_space is False else "always"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    steps = [{"type": "WhitespaceSplit"}, metaspace]
    tokenizer_json["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    tokenizer_json["decoder"] = metaspace
    tokenizer_json["model"] |= {"unk_id": 3, "byte_fallback": False}


def _configure_byte_level(tokenizer_json: TokenizerJson, config: TokenizerConfig) -> None:
    flags = {"add_prefix_space": bool(config.add_prefix_space), "trim_offsets": True}
    tokenizer_json["normalizer"] = None
    tokenizer_json["pre_tokenizer"] = tokenizer_json["decoder"] = {"type": "ByteLevel"} | flags


_BERT_CLASSES = ("Bert", "ConvBert", "DistilBert", "Electra", "Ernie", "MobileBert", "MPNet")
_PIPELINES: dict[str, tuple[str, Callable[[TokenizerJson, TokenizerConfig], None]]] = {
    **{f"{name}Tokenizer": ("WordPiece", _configure_bert) for name in _BERT_CLASSES},
    "XLMRobertaTokenizer": ("Unigram", _configure_xlm_roberta),
    "RobertaTokenizer": ("BPE", _configure_byte_level),
    "GPT2Tokenizer": ("BPE", _configure_byte_level),
}
_CLASS_BY_MODEL_TYPE = {name.lower(): f"{name}Tokenizer" for name in _BERT_CLASSES} | {
    "xlm-roberta": "XLMRobertaTokenizer",
    "roberta": "RobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
}
