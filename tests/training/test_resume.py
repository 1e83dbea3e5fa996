"""A resumed run equals an uninterrupted one, and a request for another run is rejected."""

import shutil

import pytest
from helpers import SMALL, make_documents, read_metrics, write_json
from training_helpers import (
    assert_identical_checkpoints,
    read_dashboard_losses,
    read_untimed_metrics,
)

import ernie_mt
from ernie_mt import DivergenceError, ResumeError
from ernie_mt.checkpoint.model_directory import ModelDirectory


@pytest.mark.parametrize(
    ("optimizer", "micro_batches", "threads"), [("adamw", 1, 1), ("muon", 2, 2)]
)
def test_resume_across_an_epoch_end_is_bit_identical(
    optimizer, micro_batches, threads, fast_settings, build_corpus, tmp_path
):
    settings = fast_settings | {"corpus": build_corpus(make_documents(14)).directory}
    settings |= {"optimizer": optimizer, "micro_batches": micro_batches, "threads": threads}
    settings |= {"lr_scheduler": "noam_decay", "validation_steps": 6}
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    ernie_mt.train(**settings | {"num_train_steps": 20}, out=uninterrupted)
    ernie_mt.train(**settings | {"num_train_steps": 12}, out=resumed)
    assert ernie_mt.train(out=resumed, num_train_steps=20, threads=threads)["step"] == 20

    assert_identical_checkpoints(resumed / "step_20", uninterrupted / "step_20")
    for split in ("train", "valid"):
        assert read_untimed_metrics(resumed, split) == read_untimed_metrics(uninterrupted, split)
    checkpoints = [ModelDirectory(resumed / f"step_{step}") for step in (12, 20)]
    assert checkpoints[0].info.network.hidden_dropout_prob == 0.1, "the run must have dropout"
    first_buffer, last_buffer = (
        checkpoint.training_state.lanes[0]["mlm"][0]["pool_number"] for checkpoint in checkpoints
    )
    assert first_buffer != last_buffer, "an epoch must end after the resume"


@pytest.fixture(scope="module")
def recovered_run(fast_settings, tmp_path_factory):
    """Resumed from step 4 after a crash in mid-line. Its first step_6 is in `../expected`."""
    run = tmp_path_factory.mktemp("recovered") / "run"
    ernie_mt.train(**fast_settings, out=run, save_steps=4)
    shutil.move(run / "step_6", run.parent / "expected")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "spl')
    ernie_mt.train(**fast_settings, out=run, save_steps=4)
    return run


def test_resume_after_crash_is_bit_identical(recovered_run):
    assert_identical_checkpoints(recovered_run / "step_6", recovered_run.parent / "expected")


def test_resume_after_crash_logs_each_step_once(recovered_run):
    records = read_metrics(recovered_run, "train")
    assert [record["step"] for record in records] == [1, 2, 3, 4, 5, 6]
    dashboard_losses = [point.value for point in read_dashboard_losses(recovered_run)]
    assert dashboard_losses == pytest.approx([record["loss"] for record in records])


@pytest.fixture
def copied_run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_resume_with_unparsable_log_appends_without_parsing(copied_run):
    path = copied_run / "metrics.jsonl"
    log = path.read_bytes()
    path.write_bytes(b"?" * len(log))
    ernie_mt.train(out=copied_run, num_train_steps=7)
    path.write_bytes(log + path.read_bytes()[len(log) :])
    assert [record["step"] for record in read_metrics(copied_run, "train")] == [*range(1, 8)]


def test_resume_with_deleted_dashboard_restores_every_step(copied_run):
    shutil.rmtree(copied_run / "visualdl")
    ernie_mt.train(out=copied_run, num_train_steps=8)
    assert [point.id for point in read_dashboard_losses(copied_run)] == [*range(1, 9)]
    assert [record["step"] for record in read_metrics(copied_run, "train")] == [*range(1, 9)]


@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("batch_size", 1024, "batch_size from 512 to 1024"),
        ("corpus", make_documents(30), r"\bcorpus has changed"),
        ("valid_corpus", make_documents(9), "valid_corpus"),
        ("task_group_json", "mlm", "task group mlm"),
        (
            "ernie_config_path",
            SMALL | {"use_task_id": True, "hidden_act": "relu"},
            "hidden_act from gelu to relu",
        ),
        ("num_train_steps", 3, "num_train_steps 3"),
    ],
)
def test_resume_with_conflicting_setting_raises_and_keeps_run_yaml(
    name, value, pattern, fast_settings, copied_run, build_corpus, tmp_path
):
    if name.endswith("corpus"):
        value = build_corpus(value).directory
    elif name == "ernie_config_path":
        value = write_json(tmp_path / "model.json", value)
    expected = (copied_run / "run.yaml").read_text()
    with pytest.raises(ResumeError, match=pattern):
        ernie_mt.train(**fast_settings | {name: value}, out=copied_run)
    assert (copied_run / "run.yaml").read_text() == expected


def test_divergence_leaves_last_checkpoint_resumable(fast_settings, trained_run, copied_run):
    overrides = {"learning_rate": 1e30, "num_train_steps": 30}
    with pytest.raises(DivergenceError, match=r"not finite.*step_6"):
        ernie_mt.train(**fast_settings | overrides, out=copied_run)
    assert [path.name for path in copied_run.glob("*step_*")] == ["step_6"]
    assert_identical_checkpoints(copied_run / "step_6", trained_run / "step_6")
    assert ernie_mt.train(**fast_settings | {"num_train_steps": 9}, out=copied_run)["step"] == 9
