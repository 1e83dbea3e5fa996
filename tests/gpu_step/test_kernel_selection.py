"""The start-up check of the GPU's kernels, on replayed kernels with and without a fault."""

import pytest

from ernie_mt.backend import memory
from ernie_mt.backend.session import Session
from ernie_mt.config.loading import load_settings
from ernie_mt.run_config.builders import build_engine_config, build_runtime_config
from ernie_mt.run_config.inputs import resolve_inputs
from ernie_mt.training import runtime
from ernie_mt.utils.errors import ConfigError

pytest.importorskip("torch")
from gpu import faults, flash
from gpu.interpreter import Interpreter
from gpu.kernels import KERNELS
from gpu.session import ReplaySession

ALL_KERNELS = {"flash_attention", "fused_linear", "fused_rope"}

pytestmark = pytest.mark.usefixtures("static")


@pytest.fixture
def select_kernels(corpus, tmp_path, monkeypatch):
    """A function that returns the names of the kernels which a run would use."""

    def create_session(threads, on_gpu):
        return ReplaySession(Interpreter("cpu")) if on_gpu else Session(threads)

    def run_selection(model="modern-tiny", precision="bfloat16", **flags):
        flags |= {"corpus": corpus.directory, "model": model, "task_group_json": "mlm"}
        inputs = resolve_inputs(load_settings(None, flags | {"batch_size": 512}), tmp_path)
        config = build_engine_config(inputs, build_runtime_config(inputs.settings, True, precision))
        config = runtime.select_kernels(config, inputs.data.train, runtime.list_kernels(config))
        return {*config.runtime.optimizations, *["flash_attention"] * config.feed_schema.flash}

    monkeypatch.setattr(memory, "Session", create_session)
    return run_selection


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_correct_kernels_are_all_selected(precision, select_kernels):
    assert select_kernels("modern-tiny", precision) == ALL_KERNELS
    assert select_kernels("ernie-tiny", precision) == ALL_KERNELS - {"fused_rope"}


def test_flash_mask_that_is_off_by_one_falls_back_by_name(select_kernels, monkeypatch, caplog):
    monkeypatch.setattr(flash.AttentionPattern, "mask", property(faults.get_widened_mask))
    assert select_kernels() == ALL_KERNELS - {"flash_attention"}
    assert "Not using flash_attention, as it differs by" in caplog.text


def test_flash_gradient_with_another_dropout_mask_falls_back(select_kernels, monkeypatch):
    monkeypatch.setitem(KERNELS, "flashmask_attention_grad", faults.run_backward_with_other_seed)
    assert select_kernels("ernie-tiny") == {"fused_linear"}


def test_rope_in_the_opposite_direction_falls_back_by_name(select_kernels, monkeypatch, caplog):
    name = "fused_rotary_position_embedding"
    forward, backward = KERNELS[name], KERNELS[f"{name}_grad"]
    monkeypatch.setitem(KERNELS, name, lambda *a: forward(*a[:5], -a[5], *a[6:]))
    monkeypatch.setitem(KERNELS, f"{name}_grad", lambda *a: backward(*a[:2], -a[2], *a[3:]))
    assert select_kernels() == ALL_KERNELS - {"fused_rope"}
    assert "Not using fused_rope, as it differs by" in caplog.text


def test_kernel_that_raises_falls_back_with_its_error(select_kernels, monkeypatch, caplog):
    def raise_error(*arguments):
        raise RuntimeError("no algorithm\nwas found")

    monkeypatch.setitem(KERNELS, "fused_gemm_epilogue", raise_error)
    assert select_kernels() == ALL_KERNELS - {"fused_linear"}
    assert "Not using fused_linear, as it failed: no algorithm was found" in caplog.text


def test_wrong_plain_operator_stops_the_run(select_kernels, monkeypatch):
    monkeypatch.setitem(KERNELS, "gelu_grad", lambda op, device, x, gradient: gradient)
    with pytest.raises(ConfigError, match="bfloat16 on this GPU differs by"):
        select_kernels()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [({"precision": "float32"}, "half precision"), ({"fixed_shapes": True}, "padding")],
)
def test_run_that_flash_attention_cannot_serve_logs_why(flags, reason, select_kernels, caplog):
    assert select_kernels(**flags) == ALL_KERNELS - {"flash_attention"}
    assert reason in caplog.text
