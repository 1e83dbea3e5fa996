"""Saving and pruning checkpoints, and recovering from corrupt ones."""

import shutil
from pathlib import Path

import pytest
from training_helpers import list_saved_steps

import ernie_mt
from ernie_mt import CorruptFileError, InputError


def corrupt_one_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    path.write_text("")


@pytest.fixture(scope="module")
def pruned_run(fast_settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("pruned")
    ernie_mt.train(**fast_settings, out=run, save_steps=1, keep_checkpoints=3)
    return run


@pytest.fixture
def corrupt_run(pruned_run, tmp_path):
    run = shutil.copytree(pruned_run, tmp_path / "run")
    for path in run.glob("step_*/model.safetensors"):
        corrupt_one_bit(path)
    return run


def test_checkpoint_files_have_equal_permissions(trained_run):
    assert len({path.stat().st_mode for path in (trained_run / "step_6").iterdir()}) == 1


def test_train_with_keep_checkpoints_keeps_the_newest(pruned_run):
    assert list_saved_steps(pruned_run) == [4, 5, 6]


def test_train_with_save_minutes_saves_by_elapsed_time(fast_settings, tmp_path):
    ernie_mt.train(**fast_settings, out=tmp_path, save_minutes=1e-9, keep_checkpoints=0)
    assert list_saved_steps(tmp_path) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("filename", "corrupt_file"),
    [
        ("model.safetensors", corrupt_one_bit),
        ("optimizer.safetensors", corrupt_one_bit),
        ("training_state.json", corrupt_one_bit),
        ("config.json", Path.unlink),
        ("checksums.json", truncate_file),
    ],
)
def test_resume_with_corrupt_checkpoint_uses_the_previous_one(
    filename, corrupt_file, pruned_run, tmp_path, capsys
):
    run = shutil.copytree(pruned_run, tmp_path / "run")
    corrupt_file(run / "step_6" / filename)
    ernie_mt.train(out=run, threads=1)
    log = capsys.readouterr().err
    assert f"step_6 is damaged: {filename}" in log
    assert "step_5, step 5 of 6" in log
    weights = "step_6/model.safetensors"
    assert (run / weights).read_bytes() == (pruned_run / weights).read_bytes()
    assert len(list(run.glob("step_6.damaged*"))) == 1


def test_load_with_corrupt_weights_raises(corrupt_run):
    with pytest.raises(InputError, match=r"model\.safetensors.*checksum"):
        ernie_mt.load(corrupt_run)


def test_resume_without_valid_checkpoint_raises_and_deletes_none(corrupt_run):
    with pytest.raises(CorruptFileError, match="--overwrite"):
        ernie_mt.train(out=corrupt_run)
    assert list_saved_steps(corrupt_run) == [4, 5, 6]
