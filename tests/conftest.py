import ernie_mt.backend  # Before Paddle, which would take over the root logger.

# isort: split
import gc

import paddle
import pytest
from helpers import ALL_TASKS, SMALL, make_documents, write_json, write_jsonl

import ernie_mt
from ernie_mt.backend.session import use_static_mode
from ernie_mt.corpus.store.corpus import Corpus

gc.set_threshold(100_000)  # As the command line does.


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("workspace")


@pytest.fixture(scope="session")
def text_file(workspace):
    return write_jsonl(workspace / "text.jsonl", make_documents(400))


@pytest.fixture(scope="session")
def tokenizer_directory(workspace, text_file):
    ernie_mt.train_tokenizer(text_file, workspace / "tokenizer", vocab_size=300)
    return workspace / "tokenizer"


@pytest.fixture(scope="session")
def corpus(workspace, text_file, tokenizer_directory):
    ernie_mt.prepare(text_file, tokenizer_directory, workspace / "corpus")
    return Corpus(workspace / "corpus")


@pytest.fixture
def build_corpus(tmp_path, tokenizer_directory):
    def build(documents, name="own", tokenizer=tokenizer_directory, **settings):
        text = write_jsonl(tmp_path / f"{name}.jsonl", documents)
        ernie_mt.prepare(text, tokenizer, tmp_path / name, **settings)
        return Corpus(tmp_path / name)

    return build


@pytest.fixture(scope="session")
def fast_settings(workspace, corpus):
    """Settings for a run of a second or two, with dropout and every kind of loss."""
    return {
        "corpus": corpus.directory,
        "ernie_config_path": write_json(workspace / "net.json", SMALL | {"use_task_id": True}),
        "task_group_json": write_json(workspace / "group.json", ALL_TASKS),
        "max_seq_len": 64,
        "batch_size": 512,
        "num_train_steps": 6,
        "learning_rate": 2e-3,
        "warmup_steps": 2,
        "skip_steps": 1,
        "threads": 1,
    }


@pytest.fixture(scope="session")
def trained_run(workspace, fast_settings):
    ernie_mt.train(**fast_settings, out=workspace / "trained")
    return workspace / "trained"


@pytest.fixture
def static():
    with use_static_mode():
        yield
    assert paddle.in_dynamic_mode()
