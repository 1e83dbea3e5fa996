"""Downloads a model from Hugging Face, unless its name is evidently a local path."""

import logging
import re
from difflib import SequenceMatcher
from pathlib import Path

from ernie_mt.outputs.ownership import WEIGHTS_FILE
from ernie_mt.utils.errors import ModelError

logger = logging.getLogger(__name__)

# In order of preference; only the first format that the repository has is downloaded.
_WEIGHT_PATTERNS = (
    [WEIGHTS_FILE, "model-*-of-*.safetensors"],
    ["pytorch_model*.bin"],
    ["model_state*.pdparams"],
)
# Opening a connection overflows if its timeout exceeds 2**31 milliseconds.
_MAX_TIMEOUT_SECONDS = 2_000_000
_LOCAL_LAST_COMPONENT = re.compile(
    r"step_\d+|checkpoint-\d+|params|.*\.(bin|ckpt|csv|gz|h5|jsonl?|model|np[yz]|onnx|pdparams"
    r"|pth?|safetensors|tar|tgz|tsv|txt|ya?ml|zip)"
)
_DEFAULT_RUN_DIRECTORY = "runs"
_LOCAL_FIRST_COMPONENTS = {"checkpoints", "data", "models", "out", "output", "outputs", "tmp"}


def download_model(name: Path, patterns: list[str]) -> Path:
    """Download the weights of `name` and its files that match `patterns`; return the directory."""
    if reason := _find_local_path_evidence(name):
        raise ModelError(
            f"{name} does not exist. It was not requested from Hugging Face, as {reason}; correct "
            f"the path or, if it is a model there, run `hf download {name} --local-dir DIRECTORY`"
        )
    from huggingface_hub import constants, snapshot_download  # Here, as it is slow to import.

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    logger.info(
        f"{name} is not a local path; requesting it from Hugging Face ({constants.ENDPOINT})"
    )
    try:
        for weight_patterns in _WEIGHT_PATTERNS:
            allowed = patterns + weight_patterns
            directory = Path(snapshot_download(name.as_posix(), allow_patterns=allowed))
            if any(any(directory.glob(pattern)) for pattern in weight_patterns):
                break
    except Exception as error:  # The library's errors share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{name} is not a local path, and its download from Hugging Face failed: {reason}"
        ) from None
    return directory


def _find_local_path_evidence(name: Path) -> str | None:
    """Return the reason to treat `name` as a mistyped local path, or None."""
    first_component = name.parts[0]
    if _LOCAL_LAST_COMPONENT.fullmatch(name.name):
        return f"{name.name} is the name of a file or checkpoint"
    for path in sorted(Path().iterdir()):
        if _is_typo(first_component, path.name) and path.is_dir():
            return f"it resembles {Path(path, *name.parts[1:])}"
    resembles_runs = _is_typo(first_component, _DEFAULT_RUN_DIRECTORY)
    if resembles_runs or first_component in _LOCAL_FIRST_COMPONENTS:
        return f"{first_component} looks like a local directory's name"
    return None


def _is_typo(actual: str, expected: str) -> bool:
    """Whether the two differ by case and at most one wrong, missing, extra or moved character."""
    blocks = SequenceMatcher(None, actual.lower(), expected.lower()).get_matching_blocks()
    return sum(block.size for block in blocks) >= max(len(actual), len(expected), 3) - 1
