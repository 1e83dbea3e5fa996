"""Times our training step beside that of Transformers, on this machine."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ernie_mt.commands.synthetic_run import create_synthetic_inputs
from ernie_mt.config import presets
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.config.schema import TrainSettings
from ernie_mt.convert.configs import build_external_config
from ernie_mt.training.runtime import resolve_engine_config
from ernie_mt.training.timing import measure_step_seconds
from ernie_mt.utils.errors import ConfigError

PRESETS, BATCH_SIZES = ("modern-base", "ernie-base"), (8192, 65_536)
VOCAB_SIZE = 50_368  # ModernBERT's.
_PEER_SCRIPT = str(Path(__file__).with_name("peer_step.py"))


def describe_peer_workload(preset: str, batch_size: int) -> dict[str, Any]:
    """Return the workload of `peer_step` that matches `preset`. For `ernie-*` it is a BERT."""
    config = ModelConfig(**presets.get_preset_config(preset), vocab_size=VOCAB_SIZE)
    recipe, values = presets.get_preset_recipe(preset, None), build_external_config(config)
    values.pop("model_type", None)
    return {
        "model_type": "modernbert" if preset.startswith("modern") else "bert",
        "config": values,
        "batch_size": batch_size,
        "max_seq_len": recipe["max_seq_len"],
        "mask_rate": recipe["mask_rate"],
    }


def compare_with_peer(python: str, preset: str, batch_size: int, on_gpu: bool) -> str:
    """Return our tokens per second and those of each mode of the peer, which `python` runs."""
    command = [python, "-P", _PEER_SCRIPT, json.dumps(describe_peer_workload(preset, batch_size))]
    peer = subprocess.run([*command, "cuda" if on_gpu else "cpu"], capture_output=True, text=True)
    if peer.returncode:
        raise ConfigError(f"{python} could not run Transformers: {peer.stderr.strip()[-300:]}")
    flags = {"model": preset, "task_group_json": "mlm", "use_cuda": on_gpu}
    with TemporaryDirectory() as directory:
        settings = TrainSettings.model_validate(flags | {"batch_size": batch_size})
        inputs = create_synthetic_inputs(settings, Path(directory), VOCAB_SIZE)
        seconds = measure_step_seconds(resolve_engine_config(inputs), inputs.data.train, 1)
    throughput, peer_throughputs = batch_size / seconds, json.loads(peer.stdout.splitlines()[-1])
    ratios = (f"{throughput / value:.2f}x {mode}" for mode, value in peer_throughputs.items())
    return f"ok: {throughput:,.0f} tokens/s; {', '.join(ratios)}"
