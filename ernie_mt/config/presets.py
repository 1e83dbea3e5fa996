"""The model presets, and the default hyperparameters for each way of starting a run."""

from typing import Any, NamedTuple

from ernie_mt.utils.errors import ConfigError, suggest_closest


class PresetSize(NamedTuple):
    """The dimensions and default hyperparameters of both presets of one size."""

    hidden_size: int
    head_count: int
    ernie_layers: int
    modern_layers: int
    modern_feed_forward: int
    max_seq_len: int
    batch_size: int
    adamw_learning_rate: float
    ernie_muon_learning_rate: float
    modern_muon_learning_rate: float
    gpu_step_tokens: int

    @property
    def is_tuned(self) -> bool:
        """Whether the size uses mimetic initialization and, with Muon, `TUNED_RECIPE`."""
        return self.hidden_size <= SIZES["mini"].hidden_size


SIZES = {
    "tiny": PresetSize(128, 4, 4, 4, 256, 128, 2048, 1e-3, 3e-3, 8e-3, 32_768),
    "mini": PresetSize(256, 4, 4, 4, 512, 128, 4096, 7e-4, 2e-3, 5e-3, 65_536),
    "small": PresetSize(512, 8, 6, 6, 1024, 512, 8192, 4e-4, 1e-3, 2e-3, 131_072),
    "base": PresetSize(768, 12, 12, 22, 1152, 512, 8192, 1e-4, 3e-4, 8e-4, 524_288),
    "large": PresetSize(1024, 16, 24, 28, 2624, 512, 8192, 1e-4, 2e-4, 5e-4, 1_048_576),
}
PRESETS = [f"{family}-{size}" for family in ("ernie", "modern") for size in SIZES]

LEGACY_ERNIE_RECIPE: dict[str, Any] = {
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "lr_scheduler": "linear_warmup_decay",
    "warmup_steps": 4000,
    "mask_rate": 0.15,
    "max_seq_len": 512,
    "batch_size": 8192,
}
CONTINUED_RECIPE: dict[str, Any] = {
    "optimizer": "adamw",
    "learning_rate": 5e-5,
    "lr_scheduler": "linear_warmup_decay",
    "mask_rate": 0.15,
    "batch_size": 4096,
}
# Tuned on the tiny presets with Muon: low momentum suits short runs with small batches.
TUNED_RECIPE: dict[str, Any] = {
    "momentum": 0.8,
    "lr_scheduler": "warmup_stable_decay",
    "decay_share": 0.3,
}

MAX_FINETUNE_BATCH = 8192
# A run without a given length ends after these epochs or seconds, whichever comes first.
DEFAULT_EPOCHS, DEFAULT_CPU_SECONDS, DEFAULT_GPU_SECONDS = 20, 3600, 86_400
GPU_VOCAB_SIZE = 50_368  # ModernBERT's; the most that a tokenizer trained for GPUs gets by default.


class StepRecipe(NamedTuple):
    """The size of a step on GPUs, given enough text, and the learning rate to scale to it."""

    step_tokens: int
    learning_rate: float
    reference_tokens: int  # The step at which `learning_rate` applies.


# BERT's step.
LEGACY_ERNIE_STEP = StepRecipe(131_072, LEGACY_ERNIE_RECIPE["learning_rate"], 131_072)
CONTINUED_STEP = StepRecipe(
    131_072, CONTINUED_RECIPE["learning_rate"], CONTINUED_RECIPE["batch_size"]
)
# MosaicBERT's learning rates with AdamW, at its step of 4,096 × 128 tokens.
_MOSAIC_STEP_TOKENS, _MOSAIC_LEARNING_RATES = 524_288, {"base": 5e-4, "large": 2e-4}


def get_finetune_recipe(hidden_size: int, initializer: str) -> dict[str, Any]:
    """Return BERT-base's learning rate, scaled up for a smaller `hidden_size` or larger weights."""
    weight_scale = 1.0 if initializer == "normal" else hidden_size**-0.5 / 0.02
    learning_rate = float(f"{3e-5 * (768 / hidden_size) ** 1.5 * weight_scale:.1g}")
    return CONTINUED_RECIPE | {"learning_rate": learning_rate, "head_rate_factor": 10.0}


def _parse_preset(preset: str) -> tuple[str, PresetSize]:
    if preset not in PRESETS:
        raise ConfigError(f"--model {preset} is not a preset; {suggest_closest(preset, PRESETS)}")
    family, size = preset.split("-")
    return family, SIZES[size]


def get_preset_config(preset: str) -> dict[str, Any]:
    """Return the `ModelConfig` fields of `preset`, except `vocab_size`."""
    family, size = _parse_preset(preset)
    shape = {"hidden_size": size.hidden_size, "num_attention_heads": size.head_count}
    if family == "ernie":
        return shape | {
            "num_hidden_layers": size.ernie_layers,
            "type_vocab_size": 4,
            "task_type_vocab_size": 16,
            "layer_norm_eps": 1e-12,
            "initializer": "primed" if size.is_tuned else "normal",
        }
    # The masked-LM loss plateaus until attention becomes local, which a narrow window enforces from
    # the start. Base and large keep ModernBERT's published pattern.
    pattern = [2, None] if size.hidden_size <= 512 else [None, 64, 64]
    return shape | {
        "num_hidden_layers": size.modern_layers,
        "intermediate_size": size.modern_feed_forward,
        "attention_windows": [pattern[i % len(pattern)] for i in range(size.modern_layers)],
        "block": "pre_norm",
        "positions": "rotary",
        # A large base leaves global layers more low-frequency dimensions, to match by content.
        "rope_theta": 1e7 if size.hidden_size <= 512 else 160_000.0,
        "feed_forward": "gated",
        "pooler": "norm",
        "bias": False,
        "type_vocab_size": 0,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "initializer": "primed" if size.is_tuned else "fan_in",
    }


def get_preset_recipe(preset: str, optimizer: str | None) -> dict[str, Any]:
    """Return the default settings of `preset` with `optimizer`, or with its default optimizer."""
    family, size = _parse_preset(preset)
    is_modern = family == "modern"
    optimizer = optimizer or ("muon" if is_modern or size.is_tuned else "adamw")
    settings = {
        "optimizer": optimizer,
        "learning_rate": size.adamw_learning_rate,
        "lr_scheduler": "warmup_stable_decay" if is_modern else "linear_warmup_decay",
        "mask_rate": 0.3 if is_modern else 0.15,
        "max_seq_len": size.max_seq_len,
        "batch_size": size.batch_size,
    }
    if optimizer == "muon":
        settings["learning_rate"] = (
            size.modern_muon_learning_rate if is_modern else size.ernie_muon_learning_rate
        )
        if size.is_tuned:
            settings |= TUNED_RECIPE | {"mask_rate": 0.4 if is_modern else 0.3}
    return settings


def get_preset_step(preset: str, optimizer: str | None) -> StepRecipe:
    """Return the step of `preset` on GPUs, with `optimizer` or with its default optimizer."""
    (_, size), recipe = _parse_preset(preset), get_preset_recipe(preset, optimizer)
    learning_rate, reference_tokens = recipe["learning_rate"], size.batch_size
    if adamw_rate := _MOSAIC_LEARNING_RATES.get(preset.partition("-")[2]):
        reference_tokens = _MOSAIC_STEP_TOKENS
        learning_rate = adamw_rate if recipe["optimizer"] == "adamw" else learning_rate
    return StepRecipe(size.gpu_step_tokens, learning_rate, reference_tokens)
