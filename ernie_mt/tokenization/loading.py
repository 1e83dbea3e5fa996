"""Loads a tokenizer from any supported file or directory."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from ernie_mt.outputs.ownership import CONFIG_FILE, TOKENIZER_FILE
from ernie_mt.tokenization import pretrained
from ernie_mt.tokenization.sentencepiece_model import read_sentencepiece
from ernie_mt.tokenization.tokenizer import Tokenizer, list_steps
from ernie_mt.tokenization.wordpiece import read_vocab
from ernie_mt.utils.errors import TokenizerError
from ernie_mt.utils.files import PathLike, read_text

VOCAB_FILE = "vocab.txt"
_FILE_PATTERNS = (TOKENIZER_FILE, VOCAB_FILE, "*.model", f"step_*/{TOKENIZER_FILE}")


def load_tokenizer(source: PathLike, lowercase: bool | None = None) -> Tokenizer:
    """Return the tokenizer in `source`, a file or a directory.

    Another library's config files apply to its directory and to its `vocab.txt`. Any other file
    is self-contained. `lowercase`, unless None, overrides the casing.
    """
    path = Path(source)
    directory = path if path.is_dir() else path.parent if path.name == VOCAB_FILE else None
    config = None
    if directory and not _is_native_directory(directory):
        config = pretrained.read_tokenizer_config(directory)
        pretrained.require_supported_class(directory, config)
        if config.tokenizer_class and lowercase is False:
            config.do_lower_case = False
    if path.is_dir():
        path = next((file for name in _FILE_PATTERNS for file in sorted(path.glob(name))), path)
    if not path.is_file():
        raise TokenizerError(
            f"{path} is not a tokenizer; expected a tokenizer or model directory, a vocab.txt, a "
            "SentencePiece .model or a tokenizer.json"
        )
    readers = {".json": _read_json, ".model": read_sentencepiece, ".spm": read_sentencepiece}
    backend = readers.get(path.suffix.lower(), read_vocab)(path)
    if config and path.parent == directory:
        backend = pretrained.apply_tokenizer_config(backend, path, config)
    tokenizer = Tokenizer(backend)
    if lowercase not in (None, tokenizer.lowercases):
        tokenizer = Tokenizer(_set_lowercase(tokenizer.backend, bool(lowercase)))
        if lowercase != tokenizer.lowercases:
            raise TokenizerError(f"{path} has lower-casing compiled in; omit --lowercase false")
    return tokenizer


def _is_native_directory(directory: Path) -> bool:
    """Whether ernie-mt wrote the directory, whose stored ids no other file may then change."""
    model_config = pretrained.read_optional_object(directory / CONFIG_FILE)
    return "format_version" in model_config or (directory / "tokens.bin").is_file()


def _read_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise TokenizerError(f"{path} is not a tokenizer.json: {error}") from None


def _set_lowercase(backend: tokenizers.Tokenizer, lowercase: bool) -> tokenizers.Tokenizer:
    tokenizer_json = json.loads(backend.to_str())
    normalizer: dict[str, Any] = tokenizer_json["normalizer"] or {"normalizers": []}
    if normalizer.get("type") == "BertNormalizer":
        normalizer["lowercase"] = lowercase
    else:
        steps = list_steps(normalizer, "normalizers")
        steps = [step for step in steps if step["type"] != "Lowercase"]
        steps += [{"type": "Lowercase"}] * lowercase
        tokenizer_json["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json))
