"""What `train` accepts, derives and rejects when it starts a new run."""

import shutil
from contextlib import chdir

import pytest
import yaml
from helpers import SMALL, make_documents, read_metrics, write_json, write_jsonl
from training_helpers import assert_identical_checkpoints, list_saved_steps

import ernie_mt
from ernie_mt import CorruptFileError, InputError
from ernie_mt.checkpoint.model_directory import ModelDirectory


def test_train_from_run_yaml_is_bit_identical(trained_run, tmp_path):
    ernie_mt.train(trained_run / "run.yaml", out=tmp_path, threads=1)
    assert_identical_checkpoints(tmp_path / "step_6", trained_run / "step_6")


def test_train_with_other_seed_gives_other_loss(trained_run, tmp_path):
    result = ernie_mt.train(trained_run / "run.yaml", out=tmp_path, seed=1)
    assert result["lm_loss"] != read_metrics(trained_run, "valid")[-1]["lm_loss"]


@pytest.fixture(scope="module")
def timed_run(text_file, tmp_path_factory):
    """The working directory and the result of a run that names only its text and duration."""
    directory = tmp_path_factory.mktemp("timed")
    with chdir(directory):
        return directory, ernie_mt.train(corpus=text_file, minutes=0.02)


def test_train_with_only_text_records_derived_settings(timed_run):
    directory, result = timed_run
    settings = yaml.safe_load((directory / "runs/text/run.yaml").read_text())
    assert (settings["model"], settings["optimizer"]) == ("modern-tiny", "muon")
    assert settings["num_train_steps"] == result["step"]


def test_train_repeated_with_minutes_keeps_the_step_count(timed_run, text_file):
    directory, expected = timed_run
    with chdir(directory):
        assert ernie_mt.train(corpus=text_file, minutes=0.02) == expected


def test_train_without_the_timing_steps_gives_the_same_loss(timed_run, tmp_path):
    directory, expected = timed_run
    result = ernie_mt.train(directory / "runs/text/run.yaml", out=tmp_path)
    assert result["lm_loss"] == expected["lm_loss"]


def test_train_on_raw_text_fits_tokenizer_to_model_config(fast_settings, text_file, tmp_path):
    ernie_mt.train(**fast_settings | {"corpus": text_file, "num_train_steps": 1}, out=tmp_path)
    assert ModelDirectory(tmp_path).tokenizer.vocab_size == SMALL["vocab_size"]


@pytest.mark.parametrize(
    ("documents", "group"),
    [
        pytest.param(["ka"], "mlm", id="one token"),
        pytest.param(
            make_documents(2, sentences=(3, 3), words=(2, 3)), "ernie2", id="smaller than a batch"
        ),
        pytest.param(make_documents(12, sentences=(60, 60)), "ernie2", id="long documents"),
        pytest.param(["kalo " * 640], "mlm", id="one long sentence"),
    ],
)
def test_train_on_edge_case_corpus_gives_bounded_losses(
    documents, group, fast_settings, build_corpus, tmp_path
):
    overrides = {"corpus": build_corpus(documents).directory, "task_group_json": group}
    assert ernie_mt.train(**fast_settings | overrides, out=tmp_path / "run")["step"] == 6
    assert all(0 < record["loss"] < 20 for record in read_metrics(tmp_path / "run", "train"))


@pytest.mark.parametrize(
    "task", ["next_sentence", "sentence_order", "sentence_distance", "sentence_reordering"]
)
def test_train_pair_task_on_one_sentence_documents_raises(
    task, fast_settings, build_corpus, tmp_path
):
    overrides = {"corpus": build_corpus(make_documents(50, sentences=(1, 1))).directory}
    overrides["task_group_json"] = write_json(tmp_path / "group.json", [{"task_name": task}])
    with pytest.raises(InputError, match=f"task {task}"):
        ernie_mt.train(**fast_settings | overrides, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def mismatched_corpus(tmp_path_factory):
    """Prepared with another vocabulary of the same size, which is in the sibling `other`."""
    directory = tmp_path_factory.mktemp("mismatched")
    text = write_jsonl(directory / "text.jsonl", make_documents(400, seed=9))
    ernie_mt.train_tokenizer(text, directory / "other", vocab_size=300)
    ernie_mt.prepare(write_jsonl(text, make_documents(20)), directory / "other", directory / "data")
    return directory / "data"


@pytest.mark.parametrize(
    "name", ["tokenizer", "valid_corpus", "init_checkpoint", "ernie_config_path", "lowercase"]
)
def test_train_with_mismatched_vocabulary_raises(
    name, fast_settings, trained_run, mismatched_corpus, tmp_path
):
    values = {
        "tokenizer": mismatched_corpus.with_name("other"),
        "valid_corpus": mismatched_corpus,
        "init_checkpoint": trained_run,
        "ernie_config_path": write_json(tmp_path / "model.json", SMALL | {"vocab_size": 299}),
        "lowercase": False,
    }
    settings = fast_settings | {name: values[name]}
    if name == "init_checkpoint":
        settings["corpus"] = mismatched_corpus
    with pytest.raises(InputError, match="tokenizer"):
        ernie_mt.train(**settings, out=tmp_path / "run")


def test_evaluate_with_mismatched_vocabulary_raises(trained_run, mismatched_corpus):
    with pytest.raises(InputError, match="tokenizer"):
        ernie_mt.evaluate(trained_run, mismatched_corpus)


def test_load_with_replaced_vocabulary_raises(trained_run, mismatched_corpus, tmp_path):
    model = shutil.copytree(trained_run / "step_6", tmp_path / "model")
    shutil.copy(mismatched_corpus.with_name("other") / "tokenizer.json", model)
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        ernie_mt.load(model)


def test_train_into_directory_with_foreign_metrics_file_raises(fast_settings, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("the user's")
    with pytest.raises(InputError, match="--overwrite"):
        ernie_mt.train(**fast_settings, out=tmp_path)


@pytest.mark.parametrize("name", ["batch_size", "init_checkpoint"])
def test_overwrite_with_invalid_setting_keeps_the_run(name, fast_settings, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    invalid_value = {"batch_size": 8, "init_checkpoint": run / "step_6"}[name]
    with pytest.raises(InputError):
        ernie_mt.train(**fast_settings | {name: invalid_value}, out=run, overwrite=True)
    assert_identical_checkpoints(run / "step_6", trained_run / "step_6")


def test_train_into_corrupt_run_needs_overwrite(fast_settings, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "step_6" / "config.json").unlink()
    with pytest.raises(CorruptFileError, match=r"step_6: config\.json"):
        ernie_mt.train(**fast_settings, out=run)
    ernie_mt.train(**fast_settings | {"num_train_steps": 1}, out=run, overwrite=True)
    assert list_saved_steps(run) == [1]
    assert not list(run.glob("step_*.*"))
