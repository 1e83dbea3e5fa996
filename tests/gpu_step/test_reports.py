"""The cost estimate, and `doctor`'s comparison with Transformers."""

import re
import sys

import pytest

import ernie_mt
from ernie_mt.commands.peer_comparison import compare_with_peer
from ernie_mt.utils.errors import ConfigError

pytest.importorskip("transformers")
from gpu.workload import record_step
from gpu_cost import estimate_step


@pytest.mark.slow
def test_default_step_of_modern_base_is_within_its_budgets():
    report = estimate_step(record_step("modern-base", gpu_count=8), gpu_count=8)
    assert 65_000 < report["tokens_per_gpu"] <= 65_536
    assert report["operator_count"] <= 3000
    assert report["blocking_copy_count"] == 1
    # The blocks' 110 million weights need 6 FLOPs each for a token, at 550 TFLOP/s.
    milliseconds = report["estimated_milliseconds"]
    expected = 6 * 110e6 * report["tokens_per_gpu"] / 550e9
    assert milliseconds["matmul"] + milliseconds["matmul_grad"] == pytest.approx(expected, rel=0.05)


@pytest.mark.stress
@pytest.mark.parametrize("preset", ["modern-tiny", "ernie-tiny"])
def test_peer_comparison_reports_our_speed_and_the_ratio(preset, static):
    outcome = compare_with_peer(sys.executable, preset, 512, on_gpu=False)
    assert re.fullmatch(r"ok: [\d,]+ tokens/s; \d+\.\d\dx eager", outcome)


def test_doctor_comparison_without_a_gpu_is_rejected():
    with pytest.raises(ConfigError, match="needs a GPU"):
        ernie_mt.doctor(compare_with=sys.executable, use_cuda=False)
