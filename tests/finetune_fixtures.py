"""Small pretrained models, and their fine-tuned runs in Transformers."""

import pytest
from helpers import SMALL, SMALL_MODERN, write_json

import ernie_mt

MODEL_CONFIGS = {
    "classic": SMALL | {"use_task_id": True, "initializer_range": 0.1},
    "modern": SMALL_MODERN,
}
FINETUNE_SETTINGS = {"threads": 1, "num_train_steps": 80, "learning_rate": 3e-3}


def train_base_model(name, directory, fast_settings):
    """Return a two-step run in `directory`, with the architecture `MODEL_CONFIGS[name]`."""
    overrides = {"task_group_json": "mlm", "num_train_steps": 2}
    overrides["ernie_config_path"] = write_json(directory / "model.json", MODEL_CONFIGS[name])
    ernie_mt.train(**fast_settings | overrides, out=directory / "run")
    return directory / "run"


def export_and_run(model_path, directory, auto_class, *texts):
    """Export the model, and return Transformers' outputs, config and inputs for one example."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ernie_mt.export(model_path, directory, to="transformers")
    model, loading_info = getattr(transformers, auto_class).from_pretrained(
        directory, output_loading_info=True
    )
    assert not [key for key in loading_info["missing_keys"] if "pooler" not in key]
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(*texts, return_tensors="pt")
    with torch.no_grad():
        return model.eval()(**inputs), model.config, inputs
