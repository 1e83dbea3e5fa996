"""Tells which files of a directory ernie-mt wrote, and as which kind of output.

Corpora, models and runs identify themselves by their content. Files in other tools' formats cannot,
so they get a hidden manifest with their checksums.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

from ernie_mt.utils.files import hash_file, write_versioned_json


class OutputKind(StrEnum):
    """What a command writes. An output can replace only another of its kind."""

    RUN = "run"
    CHECKPOINT = "checkpoint"
    MODEL = "model"
    CORPUS = "corpus"
    EXPORT = "exported model"
    TOKENIZER = "tokenizer"
    VECTORS = "file of vectors"
    WORD_LIST = "word list"


MANIFEST_FILE, MANIFEST_VERSION = ".ernie-mt.json", 1
CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE = "config.json", "model.safetensors", "tokenizer.json"
CHECKSUMS_FILE, STATE_FILE, CORPUS_FILE = "checksums.json", "training_state.json", "corpus.json"
SHARD_DIRECTORY = ".shards.partial"  # Of a corpus that is being prepared.
SETTINGS_FILE, METRICS_FILE = "run.yaml", "metrics.jsonl"
# VisualDL shows only a directory's newest file, so a resumed run appends to the same one.
DASHBOARD_FILE = "visualdl/vdlrecords.0000000000.log"
TENSORBOARD_SUFFIX = ".ernie-mt"
TENSORBOARD_FILES = f"tensorboard/events.out.tfevents.*{TENSORBOARD_SUFFIX}"
SETTINGS_HEADER = "# The resolved settings of an ernie-mt run."
CHECKPOINT_NAME = re.compile("step_(0|[1-9][0-9]*)")

_MODEL_FILES = [CONFIG_FILE, WEIGHTS_FILE, TOKENIZER_FILE, CHECKSUMS_FILE]
_OPTIMIZER_FILES = ["optimizer.safetensors", "optimizer-[0-9]*.safetensors"]
_EXPORT_CONFIGS = [CONFIG_FILE, "tokenizer_config.json"]
_POOLING_FILES = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
_PADDLENLP_FILES = ["model_state.pdparams", "vocab.txt"]
_INFERENCE_FILES = ["inference.json", "inference.pdiparams", TOKENIZER_FILE]
# A foreign file of such a name would be replaced by, or read as part of, an output of that kind.
RESERVED_PATTERNS = {
    OutputKind.RUN: [SETTINGS_FILE, METRICS_FILE, WEIGHTS_FILE],
    OutputKind.CHECKPOINT: [*_MODEL_FILES, STATE_FILE, *_OPTIMIZER_FILES],
    OutputKind.MODEL: [*_MODEL_FILES, STATE_FILE],
    OutputKind.CORPUS: [CORPUS_FILE, TOKENIZER_FILE, "*.bin"],
    OutputKind.EXPORT: [
        *(MANIFEST_FILE, WEIGHTS_FILE, *_EXPORT_CONFIGS, *_POOLING_FILES),
        *(*_PADDLENLP_FILES, *_INFERENCE_FILES, "added_tokens.json", "special_tokens_map.json"),
    ],
    OutputKind.TOKENIZER: [TOKENIZER_FILE, CONFIG_FILE, "tokenizer_config.json"],
}

_VERSIONED_JSON = re.compile(rb'\s*\{\s*"format_version"')
_METRICS_ROW = re.compile(rb'\{"step": \d+, "split": "|\Z')
_SAVED_TOKENIZER = re.compile(rb'\{"version":"1\.0","truncation":null,"padding":null,')
_EXPORTED_JSON = re.compile(
    rb'\{\n "(vocab_size|tokenizer_class|max_seq_l|word_emb)|\[\n \{\n  "idx'
)
_TRAINED_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_PREFIX_BYTES = 200


def detect_kind(directory: Path) -> OutputKind | None:
    """Return the kind of output that `directory` holds, or None."""
    kind = next((kind for kind in _FINDERS if list_owned_files(directory, kind)), None)
    return kind or (OutputKind.CORPUS if (directory / SHARD_DIRECTORY).is_dir() else None)


def list_owned_files(directory: Path, kind: OutputKind) -> list[Path]:
    """Return the files in `directory` that ernie-mt wrote as part of a `kind`."""
    return [path for path in _FINDERS[kind](directory) if path.is_file()]


def list_foreign_files(directory: Path, kind: OutputKind) -> list[Path]:
    """Return the entries of `directory` that have a name reserved for `kind`, but are not its."""
    owned = list_owned_files(directory, kind)
    return [
        path for path in _expand_patterns(directory, RESERVED_PATTERNS[kind]) if path not in owned
    ]


def list_output_files(directory: Path) -> set[Path]:
    """Return the files in `directory` that ernie-mt wrote, as any kind."""
    owned = {path for kind in _FINDERS for path in list_owned_files(directory, kind)}
    for manifest in directory.glob(f".*{MANIFEST_FILE}"):
        owned.update(_verify_manifest(manifest, None))
    return owned


def list_checkpoints(run_directory: Path) -> dict[int, Path]:
    """Return the run's checkpoints by ascending step, damaged ones included."""
    directories = list_step_directories(run_directory).items()
    return {step: path for step, path in directories if _find_checkpoint_files(path)}


def list_step_directories(run_directory: Path) -> dict[int, Path]:
    """Return every `step_N` entry by ascending N, whoever wrote it."""
    matches = (CHECKPOINT_NAME.fullmatch(path.name) for path in run_directory.glob("step_*"))
    return dict(sorted((int(match[1]), run_directory / match[0]) for match in matches if match))


def get_manifest_path(output_file: Path) -> Path:
    """Return the path of the hidden file that stores the checksum of `output_file`."""
    return output_file.with_name(f".{output_file.name}{MANIFEST_FILE}")


def is_owned_file(path: Path, kind: OutputKind) -> bool:
    """Whether ernie-mt wrote the single-file output `path` as a `kind`, and it is unchanged."""
    return path in _verify_manifest(get_manifest_path(path), kind)


def write_manifest(path: Path, kind: OutputKind, files: Mapping[str, Path]) -> None:
    """Record `files`, keyed by the names that they will have relative to the manifest."""
    checksums = {name: _compute_checksum(file) for name, file in files.items()}
    write_versioned_json(path, MANIFEST_VERSION, {"kind": kind, "sha256": checksums})


def _verify_manifest(manifest: Path, kind: OutputKind | None) -> list[Path]:
    """Return the manifest and its unchanged files, if it describes a `kind`."""
    record = _read_versioned_json(manifest)
    if not isinstance(record.get("sha256"), dict) or kind not in (None, record.get("kind")):
        return []
    checksums = {manifest.parent / name: checksum for name, checksum in record["sha256"].items()}
    inside = (
        path for path in checksums if path.resolve().is_relative_to(manifest.parent.resolve())
    )
    unchanged = (path for path in inside if _compute_checksum(path) == checksums[path])
    return [manifest, *unchanged]


def _find_run_files(directory: Path) -> list[Path]:
    settings, metrics = directory / SETTINGS_FILE, directory / METRICS_FILE
    has_settings = _read_prefix(settings).startswith(SETTINGS_HEADER.encode())
    checkpoints = list_checkpoints(directory)
    if not (has_settings or checkpoints):
        return []
    has_metrics = (has_settings and checkpoints) or _METRICS_ROW.match(_read_prefix(metrics))
    files = [settings] * has_settings + [metrics] * bool(has_metrics) + [directory / DASHBOARD_FILE]
    files += [*directory.glob(TENSORBOARD_FILES), *_find_model_files(directory)]
    return files + [file for path in checkpoints.values() for file in _find_checkpoint_files(path)]


def _find_checkpoint_files(directory: Path) -> list[Path]:
    is_checkpoint = STATE_FILE in _read_versioned_json(directory / CHECKSUMS_FILE).get("sha256", ())
    if is_checkpoint or "lanes" in _read_versioned_json(directory / STATE_FILE):
        return _expand_patterns(directory, RESERVED_PATTERNS[OutputKind.CHECKPOINT])
    return []


def _find_model_files(directory: Path) -> list[Path]:
    is_model = "network" in _read_versioned_json(directory / CONFIG_FILE)
    return _expand_patterns(directory, _MODEL_FILES) if is_model else []


def _find_corpus_files(directory: Path) -> list[Path]:
    if not (arrays := _read_versioned_json(directory / CORPUS_FILE).get("arrays")):
        return []
    array_files = [path for path in directory.glob("*.bin") if path.stem in arrays]
    return [directory / CORPUS_FILE, directory / TOKENIZER_FILE, *array_files]


def _find_export_files(directory: Path) -> list[Path]:
    if files := _verify_manifest(directory / MANIFEST_FILE, OutputKind.EXPORT):
        return files
    # Exports of format_version 1 have no manifest; no other tool formats its JSON as they do.
    if all(_is_exported_json(directory / name) for name in _EXPORT_CONFIGS):
        is_transformers = "model_input_names" in (directory / _EXPORT_CONFIGS[1]).read_text()
        names = [WEIGHTS_FILE, TOKENIZER_FILE] if is_transformers else _PADDLENLP_FILES
        pooling = filter(_is_exported_json, _expand_patterns(directory, _POOLING_FILES))
        return [*_expand_patterns(directory, [*_EXPORT_CONFIGS, *names]), *pooling]
    files = _expand_patterns(directory, _INFERENCE_FILES)
    is_complete = len(files) == len(_INFERENCE_FILES)
    return files if is_complete and _SAVED_TOKENIZER.match(_read_prefix(files[-1])) else []


def _find_tokenizer_files(directory: Path) -> list[Path]:
    path = directory / TOKENIZER_FILE
    if (directory / CONFIG_FILE).exists() or not _SAVED_TOKENIZER.match(_read_prefix(path)):
        return []
    special_tokens = [token["content"] for token in _read_json(path).get("added_tokens", [])]
    return [path] if special_tokens == _TRAINED_SPECIAL_TOKENS else []


# In order of precedence: a run holds a model, and every other kind holds a tokenizer.
_FINDERS = {
    OutputKind.RUN: _find_run_files,
    OutputKind.CHECKPOINT: _find_checkpoint_files,
    OutputKind.MODEL: _find_model_files,
    OutputKind.CORPUS: _find_corpus_files,
    OutputKind.EXPORT: _find_export_files,
    OutputKind.TOKENIZER: _find_tokenizer_files,
}


def _expand_patterns(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(directory.glob(pattern))]


def _compute_checksum(path: Path) -> str | None:
    return hash_file(path, hashlib.sha256()).hexdigest() if path.is_file() else None


def _read_prefix(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_PREFIX_BYTES)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}


def _read_versioned_json(path: Path) -> dict[str, Any]:
    """Empty for any other file, which is not parsed, as it may be a user's large dataset."""
    return _read_json(path) if _VERSIONED_JSON.match(_read_prefix(path)) else {}


def _is_exported_json(path: Path) -> bool:
    if not _EXPORTED_JSON.match(_read_prefix(path)):
        return False
    return path.read_bytes() == f"{json.dumps(_read_json(path), indent=1)}\n".encode()
