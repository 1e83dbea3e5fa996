"""How an error travels from a rank to the other ranks and to the parent of `--nproc`."""

from contextlib import suppress

import pytest

import ernie_mt
from ernie_mt.distributed import rank
from ernie_mt.distributed.process_group import RankLostError
from ernie_mt.utils.errors import ConfigError, DataError, InputError, JobError, OutOfMemoryError


@pytest.fixture
def log_directory(tmp_path, monkeypatch):
    """Makes this process rank 1 of a launcher that logs to the returned directory."""
    monkeypatch.setenv("PADDLE_LOG_DIR", str(tmp_path))
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    monkeypatch.setattr(rank, "exit_with_parent", lambda: None)
    return tmp_path


def raise_in_rank(error):
    with suppress(type(error)), rank.enter_rank():
        raise error


@pytest.mark.parametrize("error_type", [InputError, ConfigError, OutOfMemoryError])
def test_rank_failure_from_an_input_error_keeps_its_type_and_message(error_type, log_directory):
    raise_in_rank(error_type("invalid value"))
    failure = rank.read_rank_failure(log_directory)
    assert (type(failure), str(failure)) == (error_type, "rank 1: invalid value")


def test_rank_failure_from_a_plugins_subclass_has_the_base_type(log_directory):
    class SchemaError(DataError):
        pass

    raise_in_rank(SchemaError("invalid value"))
    assert type(rank.read_rank_failure(log_directory)) is DataError


def test_rank_failure_from_an_os_error_is_an_input_error_with_the_path(log_directory):
    raise_in_rank(FileNotFoundError(2, "No such file", "corpus"))
    failure = rank.read_rank_failure(log_directory)
    assert (type(failure), str(failure)) == (InputError, "rank 1: corpus: No such file")


def test_rank_failure_from_a_crash_is_a_job_error_with_the_traceback(log_directory):
    raise_in_rank(KeyError("key"))
    failure = rank.read_rank_failure(log_directory)
    assert type(failure) is JobError
    assert "in raise_in_rank" in str(failure)


def test_enter_rank_after_losing_a_failed_rank_raises_that_ranks_error(log_directory):
    raise_in_rank(DataError("invalid value"))
    with pytest.raises(DataError), rank.enter_rank():
        raise RankLostError("connection closed")


def test_enter_rank_with_only_an_earlier_jobs_failure_raises_rank_lost_error(log_directory):
    (log_directory / "failure.earlier.0.DataError").write_text("rank 0: invalid value")
    with pytest.raises(RankLostError), rank.enter_rank():
        raise RankLostError("connection closed")


@pytest.mark.slow
def test_train_with_nproc_raises_the_subclass_that_a_rank_raised(fast_settings, tmp_path):
    # Only the ranks resolve the precision, and a CPU has no float16.
    with pytest.raises(ConfigError, match=r"^rank \d: .*float16"):
        ernie_mt.train(**fast_settings, nproc=2, precision="float16", out=tmp_path / "run")
