"""A task directory of `compare`: its labelled files, and the flags that read them."""

import logging
import re
from pathlib import Path
from typing import Any

from ernie_mt.utils.errors import ConfigError, DataError
from ernie_mt.utils.files import read_json

logger = logging.getLogger(__name__)

FLAGS_FILE = "task.json"
_SPLIT_PATTERNS = {
    "train": re.compile(r"train([-._].*)?", re.IGNORECASE),
    "valid": re.compile(r"(dev|val|valid|validation)([-._].*)?", re.IGNORECASE),
}
_RESERVED_FLAGS = {"out", "seed", "keep_best"}


def read_task_flags(directory: Path) -> dict[str, Any]:
    """Return `finetune`'s flags for `directory`: `train`, any `valid`, and those of FLAGS_FILE."""
    if not directory.is_dir():
        raise DataError(
            f"{directory} is not a directory; give --tasks directories of labelled files"
        )
    path = directory / FLAGS_FILE
    flags = read_json(path) if path.is_file() else {}
    if not isinstance(flags, dict) or flags.keys() & _RESERVED_FLAGS:
        raise ConfigError(f"{path}: expected flags of finetune, other than out, seed and keep_best")
    files = [file for file in sorted(directory.iterdir()) if file.is_file()]
    for split, pattern in _SPLIT_PATTERNS.items():
        names = [file.name for file in files if pattern.fullmatch(file.name)]
        names = [str(flags[split])] if split in flags else names
        if len(names) > 1:
            raise DataError(
                f"{directory}: each of {', '.join(names)} could be the {split} file; write "
                f'{{"{split}": NAME}} in {FLAGS_FILE}'
            )
        if names:
            flags[split] = directory / names[0]
    if "train" not in flags:
        raise DataError(f"{directory} has no train file, such as train.tsv or train.jsonl")
    if "valid" not in flags:
        logger.info(f"{directory} has no dev file, so rows are held out of its train file")
    return flags
