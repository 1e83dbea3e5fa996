"""The defaults on GPUs, from descriptions of them, and the FLOP count against PyTorch's."""

from dataclasses import replace

import numpy as np
import pytest

from ernie_mt.config.gpus import GpuSpec, find_peak_flops
from ernie_mt.config.loading import load_settings
from ernie_mt.config.model_config import ModelConfig
from ernie_mt.config.presets import GPU_VOCAB_SIZE, PRESETS, get_preset_config
from ernie_mt.run_config import defaults
from ernie_mt.run_config.builders import build_engine_config, build_run_config, build_runtime_config
from ernie_mt.run_config.costs import count_flops, estimate_memory_bytes
from ernie_mt.run_config.defaults import resolve_gpu_settings
from ernie_mt.run_config.inputs import resolve_inputs
from ernie_mt.tokenization import training
from ernie_mt.utils.processes import RankInfo

H100_NODE = GpuSpec(80 * 10**9, 8, 989e12)
H100 = H100_NODE._replace(device_count=1)
T4 = GpuSpec(16 * 10**9, 1, 65e12)


def get_sizes(settings):
    return settings.batch_size, settings.micro_batches


@pytest.mark.parametrize(("preset", "learning_rate"), [("modern-base", 8e-4), ("ernie-base", 5e-4)])
def test_base_preset_on_a_node_takes_the_published_step(preset, learning_rate):
    settings = resolve_gpu_settings(preset, H100_NODE)
    assert get_sizes(settings) == (65_536, 8)
    assert settings.learning_rate == learning_rate


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "gpus", [H100, H100_NODE._replace(device_count=6), T4._replace(device_count=4)]
)
def test_default_step_fits_and_is_about_equal_on_any_gpus(preset, gpus):
    settings = resolve_gpu_settings(preset, gpus._replace(peak_flops=1e16))
    config = ModelConfig(**get_preset_config(preset), vocab_size=GPU_VOCAB_SIZE)
    assert (
        estimate_memory_bytes(config, settings.batch_size, settings.mask_rate) < gpus.memory_bytes
    )
    assert settings.micro_batches % gpus.device_count == 0
    assert 1 <= settings.step_tokens / resolve_gpu_settings(preset, H100_NODE).step_tokens <= 1.125


def test_recompute_allows_a_larger_micro_batch():
    plain, recomputed = (
        resolve_gpu_settings("modern-base", T4, use_recompute=flag) for flag in (False, True)
    )
    assert recomputed.batch_size >= 4 * plain.batch_size


@pytest.mark.parametrize(
    ("token_count", "gpus", "flags", "expected"),
    [
        (10**5, H100_NODE, {}, "modern-tiny"),
        (2 * 10**6, H100_NODE, {}, "modern-mini"),
        (2 * 10**7, H100_NODE, {}, "modern-small"),
        (10**12, H100_NODE, {}, "modern-base"),
        (10**12, H100_NODE._replace(device_count=64), {}, "modern-large"),
        (10**12, H100, {"minutes": 10}, "modern-small"),
        (10**9, H100, {"epoch": 1}, "modern-small"),
        (10**12, H100._replace(memory_bytes=4 * 10**9), {}, "modern-small"),
    ],
)
def test_default_preset_follows_the_text_and_the_gpus(token_count, gpus, flags, expected):
    assert resolve_gpu_settings(None, gpus, token_count, **flags).model == expected


def test_small_corpus_gets_a_smaller_step_and_learning_rate():
    settings = resolve_gpu_settings("modern-base", H100_NODE, token_count=10**8)
    assert settings.step_tokens == 524_288 / 4
    assert 20 * 10**8 / settings.step_tokens >= 10_000
    assert settings.learning_rate == 8e-4 / 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"batch_size": 16_384}, (16_384, 32)),
        ({"micro_batches": 64}, (8192, 64)),
        ({"batch_size": 1000, "micro_batches": 16}, (1000, 16)),
        ({"in_tokens": False}, (128, 8)),
        ({"in_tokens": False, "batch_size": 32}, (32, 32)),
    ],
)
def test_explicit_size_is_kept_and_the_other_completes_the_step(flags, expected):
    settings = resolve_gpu_settings("modern-base", H100_NODE, learning_rate=0.5, **flags)
    assert get_sizes(settings) == expected
    assert settings.learning_rate == 0.5


@pytest.fixture
def load_inputs(tmp_path):
    def load(gpus, **flags):
        settings = load_settings(None, flags | {"out": tmp_path})
        return resolve_inputs(settings, tmp_path, rank_info=RankInfo(world_size=8), gpus=gpus)

    return load


def test_ernie_script_with_batch_size_keeps_one_micro_batch_per_rank(fast_settings, load_inputs):
    assert get_sizes(load_inputs(H100_NODE, **fast_settings).settings) == (512, 8)


def test_finetuning_on_gpus_keeps_the_defaults_of_a_cpu(trained_run, load_inputs, tmp_path):
    rows = "".join(f"ka lo {index}\t{'ab'[index % 2]}\n" for index in range(100))
    (table := tmp_path / "rows.tsv").write_text("text\tlabel\n" + rows)
    entry = {"task_name": "classification", "table": str(table), "lm_weight": 0}
    flags = {"init_checkpoint": trained_run, "task_group_json": [entry]}
    assert load_inputs(H100_NODE, **flags).settings == load_inputs(None, **flags).settings


@pytest.mark.parametrize(
    ("preset", "gpus", "expected"),
    [("modern-base", H100_NODE, 1), ("modern-tiny", H100_NODE, 3), ("modern-tiny", None, 0)],
)
def test_loader_workers_follow_the_speed_of_the_model(preset, gpus, expected, corpus, load_inputs):
    flags = {"corpus": corpus.directory, "task_group_json": "mlm", "threads": 4, "model": preset}
    inputs = load_inputs(gpus, **flags)
    settings = defaults.apply_length(inputs.settings, 10, inputs.feed_schema.task_group)
    inputs = replace(inputs, settings=settings)
    engine = build_engine_config(inputs, build_runtime_config(settings))
    assert build_run_config(inputs, engine, []).data.loader_workers == expected


@pytest.mark.parametrize(("gpus", "expected"), [(None, 32_768), (H100_NODE, GPU_VOCAB_SIZE)])
def test_vocabulary_of_a_large_text_is_larger_on_gpus(
    gpus, expected, monkeypatch, text_file, load_inputs
):
    """The text is reported as 2 GB. It cannot fill the vocabulary, so the request is read."""
    sizes, sample, train = [], training._sample_snippets, training._train_sentencepiece

    def train_sentencepiece(snippets, counts, size):
        sizes.append(size)
        return train(snippets, counts, 300)

    monkeypatch.setattr(training, "_sample_snippets", lambda *items: (sample(*items)[0], 2 * 10**9))
    monkeypatch.setitem(training._TRAINERS, "sentencepiece", train_sentencepiece)
    load_inputs(gpus, corpus=text_file, task_group_json="mlm")
    assert sizes == [expected]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A10", 125e12),
        ("NVIDIA L40S", 362e12),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_find_peak_flops_matches_whole_words(name, expected):
    assert find_peak_flops(name) == expected


@pytest.mark.parametrize("family", ["modern", "ernie"])
def test_count_flops_equals_pytorch_on_the_transformers_model(family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    sizes = {"vocab_size": 500, "hidden_size": 64, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "intermediate_size": 96}
    config_class = transformers.ModernBertConfig if family == "modern" else transformers.BertConfig
    options = {"sparse_prediction": True, "pad_token_id": 0} if family == "modern" else {}
    model = transformers.AutoModelForMaskedLM.from_config(
        config_class(**sizes, **options), attn_implementation="eager"
    )
    lengths, masked_count = [40, 17], 0
    with FlopCounterMode(display=False) as counter:
        for length in lengths:
            ids = torch.arange(1, length + 1)[None]
            # Transformers' BERT computes the logits of every token.
            labels = ids.masked_fill(ids % 3 > 0, -100) if family == "modern" else ids
            masked_count += int((labels >= 0).sum())
            model(ids, labels=labels).loss.backward()
    # Eager attention computes the masked pairs of a windowed layer too.
    values = get_preset_config(f"{family}-tiny") | sizes | {"attention_windows": None}
    actual = count_flops(ModelConfig(**values), np.array(lengths), masked_count)
    assert actual == pytest.approx(counter.get_total_flops(), rel=1e-4)


@pytest.mark.parametrize("length", [3, 5, 6, 7, 40])
def test_count_flops_of_a_window_excludes_the_masked_pairs(length):
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    full, windowed = (
        count_flops(ModelConfig(**sizes, attention_windows=[window]), np.array([length]), 0)
        for window in (None, 5)
    )
    positions = np.arange(length)
    masked_pairs = (abs(positions[:, None] - positions) > 5).sum()
    assert full - windowed == 3 * 2 * 2 * 8 * masked_pairs
