"""A test for each private Paddle name, which fails if Paddle changes it."""

import ctypes
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from ernie_mt.backend import ops
from ernie_mt.backend.session import Session

pytestmark = pytest.mark.usefixtures("static")


def run_program(build_fetches, run_count=1):
    """Return the fetched values of the last run."""
    session = Session(threads=1)
    with session.build_program() as (main, startup):
        fetches = build_fetches()
    session.run_program(startup)
    for _ in range(run_count):
        values = session.run_program(main, fetches=fetches)
    return values


def create_constant(values, dtype="float32"):
    return paddle.assign(np.array(values, dtype))


def test_declared_variable_updated_in_place_persists_between_runs():
    def build_fetches():
        state = ops.declare_variable("state", [2], fill=1.0)
        ops.add_in_place(state, create_constant([1, 2]))
        ops.scale_in_place(state, create_constant([2]))
        return [state + 0]

    assert run_program(build_fetches, run_count=2)[0].tolist() == [10, 16]


def test_fill_in_place_on_nan_clears_the_variable():
    def build_fetches():
        variable = ops.declare_variable("variable", [2], fill=float("nan"))
        ops.fill_in_place(variable, 0.0)
        return [variable + 0]

    assert run_program(build_fetches)[0].tolist() == [0, 0]


def test_set_rows_with_one_index_overwrites_only_that_row():
    def build_fetches():
        matrix = ops.declare_variable("matrix", [2, 2], fill=1.0)
        ops.set_rows(matrix, create_constant([1], "int64"), create_constant([[3, 4]]))
        return [matrix + 0]

    assert run_program(build_fetches)[0].tolist() == [[1, 1], [3, 4]]


def test_add_to_rows_with_repeated_index_adds_every_increment():
    def build_fetches():
        matrix = ops.declare_variable("matrix", [3, 1], fill=1.0)
        rows = create_constant([2, 0, 2], "int64")
        ops.add_to_rows_in_place(matrix, rows, create_constant([[1], [2], [4]]))
        return [matrix + 0]

    assert run_program(build_fetches, run_count=2)[0].tolist() == [[5], [1], [11]]


def test_share_memory_after_a_write_to_the_source_shows_the_new_values():
    scope, device = paddle.static.Scope(), paddle.CPUPlace()
    source, alias = scope.var("source").get_tensor(), scope.var("alias").get_tensor()
    source.set(np.float32([1, 2]), device)
    ops.share_memory(alias, source)
    source.set(np.float32([3, 4]), device)
    assert np.array(alias).tolist() == [3, 4]


def test_use_dynamic_mode_on_exit_restores_static_mode():
    with ops.use_dynamic_mode():
        assert paddle.in_dynamic_mode()
    assert not paddle.in_dynamic_mode()


def test_use_dynamic_mode_with_a_device_ignores_the_default_device(monkeypatch):
    # As a GPU build's default would, this one makes a CPU run fail.
    monkeypatch.setattr(paddle.base.framework, "_global_expected_place_", paddle.base.core.Place())
    monkeypatch.setattr(paddle.base.framework, "_current_expected_place_", lambda: "unusable")
    with ops.use_dynamic_mode(paddle.CPUPlace()):
        assert paddle.base.framework._dygraph_tracer()._expected_place._equals(paddle.CPUPlace())


def test_cpu_has_bfloat16_on_this_processor_matches_cpuinfo():
    assert ops.has_cpu_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_caching_executor_on_second_run_does_not_print_the_program(monkeypatch):
    session, printed = Session(), []
    with session.build_program() as (program, _):
        doubled = paddle.static.data("x", [1], "float32") * 2
    format_program = type(program).__str__

    def record_call(self):
        printed.append(self)
        return format_program(self)

    monkeypatch.setattr(type(program), "__str__", record_call)
    assert session.run_program(program, {"x": np.float32([1])}, [doubled]) == [2]
    assert printed
    printed.clear()
    assert session.run_program(program, {"x": np.float32([5])}, [doubled]) == [10]
    assert not printed


def test_caching_executor_with_other_fetches_returns_their_values():
    session, feeds = Session(), {"x": np.float32([5])}
    with session.build_program() as (program, _):
        x = paddle.static.data("x", [1], "float32")
        fetches = [x * 2, x * 3]
    assert [session.run_program(program, feeds, [fetch])[0].item() for fetch in fetches] == [10, 15]


def test_take_rows_with_2d_indices_keeps_their_shape():
    def build_fetches():
        matrix, indices = create_constant([[1, 2], [3, 4]]), create_constant([[1], [0]], "int64")
        return [ops.take_rows(matrix, indices)]

    assert run_program(build_fetches)[0].tolist() == [[[3, 4]], [[1, 2]]]


def test_squared_norm_of_a_matrix_sums_all_squares():
    [norm] = run_program(lambda: [ops.compute_squared_norm(create_constant([[1, 2], [3, 4]]))])
    assert norm.tolist() == [30]


def draw_dropout_masks(*seeds):
    def build_fetches():
        ones = paddle.ones([10_000])
        return [ops.apply_dropout(ones, create_constant([seed], "int32"), 0.2) for seed in seeds]

    return run_program(build_fetches)


def test_dropout_mask_depends_on_the_fed_seed():
    mask, repeated, other = draw_dropout_masks(5, 5, 6)
    assert (mask == repeated).all()
    assert (mask != other).any()


def test_dropout_of_ones_preserves_the_mean():
    [mask] = draw_dropout_masks(5)
    assert set(mask) == {0, 1.25}
    assert mask.mean() == pytest.approx(1, abs=0.02)


def draw_normal_weights(*seeds):
    def create_weight(seed):
        initializer = ops.create_seeded_normal(2.0, seed)
        return paddle.create_parameter([9999], "float32", default_initializer=initializer)

    return run_program(lambda: [create_weight(seed) + 0 for seed in seeds])


def test_seeded_normal_values_depend_on_the_seed():
    weight, other, repeated = draw_normal_weights(5, 6, 5)
    assert (weight == repeated).all()
    assert (weight != other).any()


def test_seeded_normal_values_have_the_requested_std():
    assert draw_normal_weights(5)[0].std() == pytest.approx(2, rel=0.03)


def run_first_adamw_step(on_gpu):
    """Return the weight and the beta powers afterwards."""

    def build_fetches():
        weight = ops.declare_variable("weight", [2], fill=1.0)
        moments = ops.declare_variable("moment1", [2]), ops.declare_variable("moment2", [2])
        powers = ops.declare_variable("power1", [1], 0.9), ops.declare_variable("power2", [1], 0.98)
        options = {"betas": (0.9, 0.98), "epsilon": 1e-9, "weight_decay": 0.5, "on_gpu": on_gpu}
        gradient, learning_rate = create_constant([3, -7]), create_constant([0.1])
        ops.apply_adamw_in_place(weight, gradient, moments, powers, learning_rate, **options)
        return [weight + 0, paddle.concat(powers)]

    return run_program(build_fetches)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_adamw_first_step_decays_and_moves_by_the_learning_rate(on_gpu):
    assert run_first_adamw_step(on_gpu)[0] == pytest.approx([0.85, 1.05])


@pytest.mark.parametrize("on_gpu", [False, True])
def test_adamw_step_leaves_the_beta_powers_unchanged(on_gpu):
    assert run_first_adamw_step(on_gpu)[1] == pytest.approx([0.9, 0.98])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only the x86 build uses MKL")
def test_set_threads_after_import_changes_the_mkl_thread_count():
    mkl = ctypes.CDLL(str(Path(paddle.__file__).parent / "libs" / "libmklml_intel.so"))
    for thread_count in (2, 1):
        ops.set_threads(thread_count)
        assert mkl.omp_get_max_threads() == thread_count


@pytest.mark.parametrize(("enabled", "expected"), [(True, [0, 2]), (False, [2, 2])])
def test_show_paddle_log_lowers_the_glog_level_only_inside(enabled, expected, monkeypatch):
    library = ctypes.CDLL(paddle.base.libpaddle.__file__)
    level = ctypes.c_int.in_dll(library, "_ZN3fLI17FLAGS_minloglevelE")
    monkeypatch.setattr(level, "value", 2)
    with ops.show_paddle_log(enabled):
        level_inside = level.value
    assert [level_inside, level.value] == expected


def test_show_paddle_log_when_enabled_prints_the_executors_messages():
    # In a new process, as Paddle logs them only on its first run.
    code = """
from ernie_mt.backend import ops, session
with session.use_static_mode(), ops.show_paddle_log(True):
    runner = session.Session(threads=1)
    with runner.build_program() as (_, startup):
        ops.declare_variable("variable", [1])
    runner.run_program(startup)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert b"pir_interpreter.cc" in process.stderr
