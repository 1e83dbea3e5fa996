"""A finished run's record describes its weights, and its best model is the best."""

import shutil

import numpy as np
import pytest
import yaml
from helpers import ROOT, make_documents, read_metrics, run_cli, write_jsonl
from labelled import create_class_rows, write_tsv
from safetensors.numpy import load_file

import ernie_mt
from ernie_mt.utils.errors import InputError


def read_settings(run):
    return yaml.safe_load((run / "run.yaml").read_text())


class StopAtStep(ernie_mt.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer):
        if trainer.state.step == self.step:
            trainer.save_checkpoint()  # The trainer waits for the write as it exits.
            raise KeyboardInterrupt


def train_until(step, **settings):
    """Interrupt a run after it has saved `step`."""
    with pytest.raises(KeyboardInterrupt):
        ernie_mt.train(**settings, callbacks=[StopAtStep(step)])


@pytest.fixture
def finished(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.5},
        {"weight_decay": 0.2},
        {"warmup_steps": 1},
        {"lr_scheduler": "noam_decay"},
        {"clip_norm": 0.0},
        {"valid_tokens": 100},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_request_on_a_finished_run_names_the_change(change, fast_settings, finished):
    before = (finished / "run.yaml").read_bytes()
    with pytest.raises(
        ernie_mt.ResumeError, match=f"no steps left.*changes {next(iter(change))} from"
    ):
        ernie_mt.train(**fast_settings | change, out=finished)
    assert (finished / "run.yaml").read_bytes() == before


def test_same_request_on_a_finished_run_returns_its_metrics(fast_settings, finished, capsys):
    result = ernie_mt.train(**fast_settings, out=finished, keep_checkpoints=2)
    assert result["lm_loss"] == read_metrics(finished, "valid")[-1]["lm_loss"]
    assert "already finished" in capsys.readouterr().err


def test_changed_validation_text_on_a_finished_run_is_rejected(fast_settings, tmp_path):
    valid = write_jsonl(tmp_path / "valid.jsonl", make_documents(9, seed=1))
    ernie_mt.train(**fast_settings, valid_corpus=valid, out=tmp_path / "run")
    write_jsonl(valid, make_documents(9, seed=2))
    with pytest.raises(ernie_mt.ResumeError, match="changes the validation data"):
        ernie_mt.train(**fast_settings, valid_corpus=valid, out=tmp_path / "run")


def test_finetune_after_its_base_model_changed_is_rejected(finished, tmp_path):
    table = write_tsv(tmp_path / "train.tsv", ["text", "label"], create_class_rows(60, 0))
    arguments = (finished, table, tmp_path / "tuned")
    result = ernie_mt.finetune(*arguments, num_train_steps=2, threads=1)
    assert ernie_mt.finetune(*arguments, num_train_steps=2, threads=1) == result
    ernie_mt.train(out=finished, num_train_steps=7, threads=1)
    with pytest.raises(ernie_mt.ResumeError, match=f"the model {finished} has changed"):
        ernie_mt.finetune(*arguments, num_train_steps=2, threads=1)


def test_settings_file_records_changes_made_on_resuming(finished):
    ernie_mt.train(out=finished, num_train_steps=7, learning_rate=0.001, threads=1)
    ernie_mt.train(out=finished, num_train_steps=8, threads=1)
    text = (finished / "run.yaml").read_text()
    assert "# Changed after step 6: " in text
    assert "learning_rate from 0.002 to 0.001" in text


@pytest.mark.parametrize(("warmup_steps", "expected"), [(None, 2), (30, 30)])
def test_shortened_run_rescales_only_a_default_warmup(
    warmup_steps, expected, fast_settings, tmp_path
):
    settings = fast_settings | {
        "num_train_steps": 5000,
        "warmup_steps": warmup_steps,
        "out": tmp_path,
    }
    settings["model"], settings["ernie_config_path"] = "modern-tiny", None
    train_until(1, **settings)
    ernie_mt.train(out=tmp_path, num_train_steps=21, save_steps=100, threads=1)
    assert read_settings(tmp_path)["warmup_steps"] == expected
    rates = [row["learning_rate"] for row in read_metrics(tmp_path, "train")]
    assert rates[1] == pytest.approx(fast_settings["learning_rate"] * 2 / expected)


def test_best_model_is_the_initial_one_if_training_only_harms(fast_settings, trained_run, tmp_path):
    settings = fast_settings | {
        "init_checkpoint": trained_run,
        "ernie_config_path": None,
        "learning_rate": 3,
    }
    result = ernie_mt.train(**settings, keep_best="lm_loss", keep_checkpoints=1, out=tmp_path)
    assert (result["best_step"], result["lm_loss"]) == (
        0,
        read_metrics(trained_run, "valid")[-1]["lm_loss"],
    )
    expected = load_file(trained_run / "step_6/model.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), expected)


@pytest.fixture(scope="module")
def best_run(fast_settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("best")
    ernie_mt.train(**fast_settings, keep_best="lm_loss", out=run)
    return run


def test_step_0_checkpoint_is_removed_once_training_improves(best_run):
    assert [path.name for path in best_run.glob("step_*")] == ["step_6"]


def test_best_model_is_evaluated_on_held_out_documents(best_run, text_file, tmp_path):
    model = shutil.copytree(best_run, tmp_path / "model", ignore=shutil.ignore_patterns("step_*"))
    expected = read_metrics(best_run, "valid")[-1]["lm_loss"]
    assert ernie_mt.evaluate(model, text_file, threads=1)["lm_loss"] == expected


def test_format_version_1_best_model_is_evaluated_on_held_out_documents(tmp_path):
    stored = ROOT / "tests/stored/v1"
    run = shutil.copytree(stored / "adamw", tmp_path / "run")
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        shutil.copy(run / "step_4" / name, run)
    actual = ernie_mt.evaluate(run, stored / "corpus", threads=1)["lm_loss"]
    assert actual == pytest.approx(read_metrics(run, "valid")[-1]["lm_loss"], abs=1e-4)


def test_lengthened_run_does_not_open_as_its_earlier_best_model(best_run, tmp_path):
    run = shutil.copytree(best_run, tmp_path / "run")
    train_until(7, out=run, num_train_steps=9, threads=1)
    assert not (run / "model.safetensors").exists()


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_in_a_settings_file_shows_paddles_log(verbose, fast_settings, tmp_path):
    settings = {name: str(value) for name, value in fast_settings.items()} | {"verbose": verbose}
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))
    result = run_cli("train", tmp_path / "settings.yaml", "--out", tmp_path / "run")
    assert result.returncode == 0
    assert ("pir_interpreter.cc" in result.stderr) == verbose


def test_evaluate_takes_the_table_flags_that_its_errors_name(tmp_path):
    rows = create_class_rows(9, 1)
    path = write_tsv(tmp_path / "test.tsv", ["text", "label"], [*rows, ("ka tu", "-")])
    model = ROOT / "tests/stored/v1/model"
    assert ernie_mt.evaluate(model, path, skip_unlabelled=True, threads=1)["count"] == len(rows)
    with pytest.raises(InputError, match="'-'"):
        ernie_mt.evaluate(model, path, skip_unlabelled=False, threads=1)
