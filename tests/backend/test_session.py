import os
import sys
import traceback
from functools import partial

import numpy as np
import paddle
import pytest
from engine_harness import create_session

from ernie_mt.backend import ops, transfers
from ernie_mt.backend.flat_buffer import FlatBuffer
from ernie_mt.backend.session import Session
from ernie_mt.backend.session_pool import SessionPool
from ernie_mt.utils.errors import ModelError

pytestmark = pytest.mark.usefixtures("static")


def run_on_input(program, fetches, worker, x):
    return worker.run_program(program, {"x": x}, fetches)


def test_build_program_operators_record_no_call_stack():
    with Session(threads=1).build_program():
        call_stack = paddle.ones([1]).get_defining_op().callstack
    assert __file__ not in "".join(call_stack)


def test_build_program_error_keeps_its_traceback():
    with pytest.raises(KeyError) as failure, Session(threads=1).build_program():
        raise KeyError
    assert __file__ in "".join(traceback.format_exception(failure.value))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduling policies")
def test_run_restores_the_callers_scheduling_policy():
    session, policy = Session(threads=1), os.sched_getscheduler(0)
    with session.build_program() as (program, _):
        output = paddle.ones([1]) + 1
    session.run_program(program, fetches=[output])
    assert os.sched_getscheduler(0) == policy


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"weight": np.zeros((3, 2))}, r"source.*weight.*\[3, 2\]"), ({}, "source.*weight")],
    ids=["wrong shape", "missing"],
)
def test_write_with_invalid_array_raises_model_error(arrays, message):
    session = Session()
    with session.build_program():
        variables = {"weight": ops.declare_variable("weight", [2, 3])}
    with pytest.raises(ModelError, match=message):
        session.write_variables(variables, arrays, "source")


def test_workers_view_is_separate_and_readable_from_the_buffer():
    session = Session(threads=2)
    with session.build_program() as (main, startup):
        total = ops.declare_variable("sum", [2], fill=5.0)
        ops.add_in_place(total, paddle.assign(np.float32([1, 2])))
    session.run_program(startup)
    worker, buffer = session.create_worker(1, threads=1), FlatBuffer(session, "sums", {"sum": [2]})
    buffer.create_variables("", worker)
    buffer.create_variables(".1")
    for runner in (worker, worker, session):
        runner.run_program(main)
    np.testing.assert_equal(
        session.read_variables(["sum", "sum.1"]), {"sum": [6, 7], "sum.1": [2, 4]}
    )


def test_operator_on_a_range_of_a_flat_buffer_changes_only_its_tensors():
    session, shapes = Session(threads=1), {"a": [3], "b": [2, 50], "c": [5], "d": [1]}
    buffer = FlatBuffer(session, "buffer", shapes)
    buffer.create_variables("")
    values = {name: np.random.default_rng(0).random(shape) for name, shape in shapes.items()}
    session.write_variables(buffer.views, values, "test")
    with session.build_program() as (program, _):
        ops.scale_in_place(buffer.declare_range(["b", "c"]), 2.0)
        with pytest.raises(AssertionError, match="not consecutive"):
            buffer.declare_range(["a", "c"])
    session.run_program(program)
    for name, actual in session.read_variables(shapes).items():
        np.testing.assert_allclose(actual, values[name] * (1 + (name in "bc")), rtol=1e-6)


def test_merged_transfer_gives_each_run_its_feeds_from_one_copy(monkeypatch):
    session, copies = create_session(threads=1, on_gpu=True), []
    feeds = {"a": np.float32([[1, 2, 3]]), "b": np.int64([4, 2**20]), "c": np.float64([0.5])}
    with session.build_program() as (program, startup):
        total = ops.declare_variable("total", [1])
        for name, array in feeds.items():
            feed = paddle.static.data(name, [-1] * array.ndim, array.dtype.name)
            ops.add_in_place(total, feed.sum().cast("float32").reshape([1]))
        ops.add_in_place(total, ops.declare_host_feed("seed", [1], "int32").cast("float32"))
    session.run_program(startup)
    create_tensor = transfers.create_tensor
    monkeypatch.setattr(
        transfers, "create_tensor", lambda *a: copies.append(a[0].dtype) or create_tensor(*a)
    )
    with session.merge_transfers():
        for factor in (1, 2):
            scaled = {name: array * factor for name, array in feeds.items()}
            session.run_program(program, scaled | {"seed": np.int32([7])})
    assert session.read_variables(["total"])["total"] == [3 * (2**20 + 10.5) + 14]
    assert copies == [np.int32, np.int32, np.uint8]


def test_pool_with_a_worker_limit_divides_the_threads_evenly():
    assert [worker.threads for worker in SessionPool(Session(4), 3).workers] == [2, 2]


def test_pool_map_with_many_items_returns_results_in_order():
    session = Session(4)
    with session.build_program() as (program, _):
        doubled = paddle.static.data("x", [-1], "float32") * 2
    inputs = [np.full(1 + index % 7, index, "float32") for index in range(301)]
    results = SessionPool(session, 3).map(partial(run_on_input, program, [doubled]), inputs)
    np.testing.assert_equal(results, [[2 * x] for x in inputs])


def test_pool_workers_lowering_one_program_concurrently_get_correct_results(request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    session = Session(4)
    pool, inputs = SessionPool(session), [np.float32([value]) for value in range(4)]
    for _ in range(40):
        with session.build_program() as (program, _):
            x = paddle.static.data("x", [-1], "float32")
            outputs = [x * factor for factor in range(10)]
        results = pool.map(partial(run_on_input, program, outputs), inputs)
        np.testing.assert_equal(np.squeeze(results), np.outer(range(4), range(10)))
