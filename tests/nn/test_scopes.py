"""A student and a teacher, two encoders with different configs, in one program."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import SMALL, SMALL_MODERN
from reference import Reference, get_padded_indices

from ernie_mt.backend.session import Session, use_static_mode
from ernie_mt.config.model_config import load_model_config
from ernie_mt.graph.backward import compute_gradients
from ernie_mt.graph.model import build_encoder, declare_feeds
from ernie_mt.nn.dropout import Dropout
from ernie_mt.nn.encoder import Encoder
from ernie_mt.nn.layers import ComputeConfig, GraphBuilder

STUDENT_SIZE = SMALL["hidden_size"]
# Its dropout must have no effect while it is frozen.
TEACHER = SMALL_MODERN | {"hidden_size": 48, "hidden_dropout_prob": 0.3}
TEACHER_CONFIG = load_model_config(
    TEACHER | {"num_hidden_layers": 3, "attention_windows": [None] * 3}
)


@pytest.fixture(scope="module")
def student(corpus):
    return EngineHarness(SMALL, corpus)


def build_states(builder, feeds, feed_schema):
    """Return the final states of the masked tokens, and each block's output."""
    feed_schema = replace(feed_schema, windows=builder.config.windows)
    states, block_outputs = build_encoder(builder, feeds, feed_schema)
    return states["mask_pos"], block_outputs


def run_distillation(student, recompute, teacher_config=TEACHER_CONFIG, trainable=False):
    """Differentiate the squared distance between the two encoders' final states."""
    session, feed_schema, batch = Session(1), student.feed_schema, student.build_batch(0)
    with use_static_mode():
        with session.build_program() as (program, startup):
            feeds = declare_feeds(feed_schema)
            dropout = Dropout(feeds["dropout_seed"])
            builder = GraphBuilder(student.config, 0, dropout, ComputeConfig(recompute=recompute))
            states, _ = build_states(builder, feeds, feed_schema)
            scope = builder.create_scope("teacher", teacher_config, trainable)
            teacher_states, _ = build_states(scope, feeds, feed_schema)
            loss = paddle.square(states - teacher_states[:, :STUDENT_SIZE]).sum()
            gradients = list(compute_gradients(loss, builder))
        session.run_program(startup)
        session.write_variables(
            select_student(builder.parameters), student.read_weights(), "the student"
        )
        fetches = [teacher_states, *(gradient for _, gradient in gradients)]
        teacher_output, *values = session.run_program(program, batch.feeds, fetches)
    return SimpleNamespace(
        session=session,
        program=program,
        builder=builder,
        feeds=batch.feeds,
        weights=session.read_variables(builder.parameters),
        teacher_states=teacher_output,
        gradients={name: value for (name, _), value in zip(gradients, values, strict=True)},
    )


@pytest.fixture(scope="module", params=[False, True], ids=["stored activations", "recompute"])
def distillation(request, student):
    return run_distillation(student, recompute=request.param)


def select_student(tensors):
    return {name: value for name, value in tensors.items() if not name.startswith("teacher.")}


def list_backward_operators(program):
    return [op.name() for op in program.global_block().ops if op.name().endswith("_grad")]


def test_scope_parameters_are_added_with_the_prefix(distillation):
    assert distillation.weights["embeddings.word.weight"].shape == (300, STUDENT_SIZE)
    assert distillation.weights["teacher.embeddings.word.weight"].shape == (300, 48)


def test_trainable_parameters_with_a_frozen_scope_are_the_students(distillation):
    assert list(distillation.builder.trainable_parameters) == list(
        select_student(distillation.weights)
    )


def test_frozen_encoder_beside_a_student_gives_its_standalone_output(distillation, student, static):
    session, builder = Session(1), GraphBuilder(TEACHER_CONFIG)
    with session.build_program() as (program, _):
        states, _ = build_states(builder, declare_feeds(student.feed_schema), student.feed_schema)
    weights = {name: distillation.weights[f"teacher.{name}"] for name in builder.parameters}
    session.write_variables(builder.parameters, weights, "the teacher")
    [expected] = session.run_program(program, distillation.feeds, [states])
    np.testing.assert_equal(distillation.teacher_states, expected)


def test_frozen_parameters_get_no_gradient(distillation):
    assert distillation.gradients.keys() == select_student(distillation.weights).keys()


def test_frozen_encoder_adds_no_backward_operators(distillation, student, static):
    with Session(1).build_program() as (program, _):
        builder = GraphBuilder(student.config, 0, Dropout(), distillation.builder.compute_config)
        states, _ = build_states(builder, declare_feeds(student.feed_schema), student.feed_schema)
        targets = paddle.static.data("targets", [-1, STUDENT_SIZE], "float32")
        list(compute_gradients(paddle.square(states - targets).sum(), builder))
    assert list_backward_operators(distillation.program) == list_backward_operators(program)


def test_student_gradients_beside_a_frozen_encoder_match_the_reference(distillation, student):
    feeds = distillation.feeds
    reference = Reference(student.config, select_student(distillation.weights))
    masked_rows = np.flatnonzero(get_padded_indices(feeds)[1])[feeds["mask_pos"]]
    states = reference.compute_states(feeds).reshape([-1, STUDENT_SIZE])[
        paddle.to_tensor(masked_rows)
    ]
    targets = paddle.to_tensor(distillation.teacher_states[:, :STUDENT_SIZE], "float64")
    expected = reference.compute_gradients(paddle.square(states - targets).sum())
    assert_same_gradients(distillation.gradients, expected)


def test_two_trainable_encoders_with_recompute_get_the_same_gradients(student):
    config = TEACHER_CONFIG.model_copy(update={"attention_probs_dropout_prob": 0.1})
    expected, actual = (
        run_distillation(student, recompute, config, trainable=True) for recompute in (False, True)
    )
    assert expected.gradients.keys() == expected.weights.keys()
    assert_same_gradients(actual.gradients, expected.gradients)


def test_loss_on_block_outputs_with_recompute_gives_the_same_gradients(student, static):
    def compute_values(recompute):
        session = student.session
        with session.build_program() as (program, _):
            builder = GraphBuilder(student.config, 0, Dropout(), ComputeConfig(recompute=recompute))
            feeds = declare_feeds(student.feed_schema)
            _, block_outputs = build_states(builder, feeds, student.feed_schema)
            loss = sum(paddle.square(output).sum() for output in block_outputs)
            gradients = dict(compute_gradients(loss, builder))
        values = session.run_program(
            program, student.build_batch(0).feeds, list(gradients.values())
        )
        return dict(zip(gradients, values, strict=True))

    assert_same_gradients(compute_values(recompute=True), compute_values(recompute=False))


def test_get_parameter_in_a_scope_returns_the_scopes_own(static):
    with Session(1).build_program():
        builder = GraphBuilder(TEACHER_CONFIG)
        scope = builder.create_scope("teacher", TEACHER_CONFIG)
        builder.create_constant("bias", [1], 0.0)
        scope.create_constant("bias", [2], 0.0)
        assert [owner.get_parameter("bias").shape for owner in (builder, scope)] == [[1], [2]]


def test_scope_nested_in_a_frozen_scope_is_frozen(static):
    with Session(1).build_program():
        builder = GraphBuilder(TEACHER_CONFIG)
        scope = builder.create_scope("teacher", TEACHER_CONFIG, trainable=False)
        scope.create_scope("head", TEACHER_CONFIG).create_constant("bias", [1], 0.0)
        assert list(builder.parameters) == ["teacher.head.bias"]
        assert not builder.trainable_parameters


@pytest.fixture(scope="module", params=["adamw", "muon"])
def training(request, corpus):
    """Two steps of an engine whose heads read the sum of both encoders' states."""
    forward = Encoder.forward

    def add_teacher_states(self, feeds, plans, rows):
        states, block_outputs = forward(self, feeds, plans, rows)
        teacher = Encoder(self.builder.create_scope("teacher", TEACHER_CONFIG, trainable=False))
        teacher_states, _ = forward(teacher, feeds, [plans[0], *plans], rows)
        return states + teacher_states[:, :STUDENT_SIZE], block_outputs

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Encoder, "forward", add_teacher_states)
        harness = EngineHarness(
            SMALL, corpus, dropout=True, threads=2, optimizer=request.param, weight_decay=0.1
        )
    initial_weights = harness.read_weights()
    for step in (1, 2):
        harness.train_step([harness.build_batch(step)], step, learning_rate=0.01)
    return SimpleNamespace(harness=harness, initial_weights=initial_weights)


def test_engine_steps_change_only_the_trainable_parameters(training):
    weights, initial = training.harness.read_weights(), training.initial_weights
    unchanged = {name for name in weights if np.array_equal(weights[name], initial[name])}
    assert "teacher.embeddings.word.weight" in unchanged
    assert unchanged == weights.keys() - select_student(weights).keys()


def test_engine_has_optimizer_state_only_for_trainable_parameters(training):
    state_names = training.harness.engine.updater.optimizer_state
    owners = {name.rpartition(".")[0] for name in state_names}
    assert owners == select_student(training.initial_weights).keys()


def test_engine_has_no_gradient_sums_for_frozen_parameters(training):
    sum_shapes = training.harness.engine.accumulator.buffers.sum_shapes
    assert sum_shapes == select_student(sum_shapes)
