"""The command line: its output, flags and exit statuses, and the presets."""

import json
import os
import pty
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import read_metrics, run_cli

from ernie_mt.config.loading import dump_settings, load_settings
from ernie_mt.config.model_config import load_model_config
from ernie_mt.config.presets import PRESETS, get_preset_config, get_preset_recipe


@pytest.fixture(scope="module")
def workflow(text_file, tmp_path_factory):
    """Each command's JSON result and stderr, from training a tokenizer to `fill`."""
    directory = tmp_path_factory.mktemp("workflow")
    (directory / "run.yaml").write_text("model: ernie-tiny\nlearning_rate: 1e-3\nbatch_size: 9")
    flags = ["--corpus", "语料 one", "--checkpoints", "run", "--batch-size=256"]
    flags += ["--max_seq_len", 32, "--num_train_steps", 3]
    flags += ["--init_checkpoint", "", "--fixed_shapes", "False"]
    commands = {
        "tokenizer": ["tokenizer", "train", text_file, "--out", "tok", "--vocab-size", 200],
        "encode": ["tokenizer", "encode", "tok", "At [MASK]"],
        "prepare": ["prepare", text_file, "--tokenizer", "tok", "--out", "语料 one"],
        "train": ["train", "run.yaml", *flags],
        "evaluate": ["evaluate", "run", "--corpus", "语料 one"],
        "fill": ["fill", "run/step_3", "At [MASK] [MASK]"],
    }
    results, logs = {}, {}
    for name, arguments in commands.items():
        process = run_cli(*arguments, "--json", cwd=directory)
        assert process.returncode == 0, process.stderr
        results[name], logs[name] = json.loads(process.stdout), process.stderr
    return SimpleNamespace(directory=directory, results=results, logs=logs)


def test_tokenizer_train_with_hyphenated_flag_sets_vocab_size(workflow):
    assert workflow.results["tokenizer"]["vocab_size"] == 200


def test_tokenizer_encode_with_special_token_returns_its_id(workflow):
    assert workflow.results["encode"]["tokens"] == ["▁at", "[MASK]"]
    assert workflow.results["encode"]["ids"][1] == 4


def test_prepare_with_json_lines_reports_one_document_per_record(workflow):
    assert workflow.results["prepare"]["documents"] == 400
    assert "A document is a record" in workflow.logs["prepare"]


def test_train_with_yaml_and_flags_reaches_the_last_step(workflow):
    assert workflow.results["train"]["step"] == 3


@pytest.mark.parametrize("expected", ["tokens/s", "visualdl --host 127.0.0.1 --disable-telemetry"])
def test_train_by_default_logs_throughput_and_dashboard(expected, workflow):
    assert expected in workflow.logs["train"]


@pytest.mark.parametrize("noise", ["\x1b", "Warning", "WARNING", ".cc:"])
def test_train_without_terminal_logs_no_escape_or_warning(noise, workflow):
    assert noise not in workflow.logs["train"]


def test_evaluate_on_training_corpus_matches_last_validation(workflow):
    expected = read_metrics(workflow.directory / "run", "valid")[-1]["lm_loss"]
    assert workflow.results["evaluate"]["lm_loss"] == expected


def test_fill_with_two_masks_returns_five_candidates_each(workflow):
    assert [len(mask) for mask in workflow.results["fill"]["masks"]] == [5, 5]


def test_demo_with_short_budget_prints_every_section(tmp_path):
    process = run_cli("demo", "--minutes", 0.05, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    for section in ("loss by step", "chance", "sentence_order", "[MASK]", "train --corpus"):
        assert section in process.stdout
    assert (tmp_path / "runs/demo/python_docs.jsonl").stat().st_size > 1_000_000


def test_progress_on_terminal_shows_live_bar(text_file, tmp_path):
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "ernie_mt", "tokenizer", "train", text_file, "--out", tmp_path]
    subprocess.run(command, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    assert "━".encode() in os.read(controller, 1 << 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "COMMAND"),
        (["train"], "--corpus"),
        (["train", "--learning-rat", 1], "did you mean --learning_rate"),
        (["train", "--batch_size", "many"], "batch_size is 'many'"),
        (["train", "typo.yaml"], "typo.yaml: unknown key modle; did you mean model"),
        (["train", "absent.yaml"], "absent.yaml: No such file"),
        (["train", "--corpus", "empty.txt"], "corpus is empty"),
        (["train", "--corpus", "empty.txt", "--model", "modern-tny"], "did you mean modern-tiny"),
        (["fill", "./absent", "[MASK]"], "absent does not exist"),
        (["prepare", "empty.txt", "--tokenizer", "\x1b[31m", "--out", "o"], "\\x1b[31m is not a"),
    ],
)
def test_cli_with_invalid_input_exits_2_with_one_line(arguments, message, tmp_path):
    (tmp_path / "typo.yaml").write_text("modle: ernie-tiny")
    (tmp_path / "empty.txt").touch()
    process = run_cli(*arguments, cwd=tmp_path)
    assert (process.returncode, process.stdout) == (2, "")
    [line] = process.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_help_for_train_does_not_import_paddle():
    command = [sys.executable, "-X", "importtime", "-m", "ernie_mt", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--micro_batches" in process.stdout
    assert "pydantic" in process.stderr
    assert "paddle" not in process.stderr


def test_load_settings_with_equivalent_flag_overrides_yaml_key(tmp_path):
    (tmp_path / "run.yaml").write_text("num_train_steps: 5\nseed: 1\nvocab_path: /a")
    settings = load_settings(tmp_path / "run.yaml", {"minutes": 2, "tokenizer": "/b"})
    assert (settings.num_train_steps, settings.seed, settings.tokenizer.name) == (None, 1, "b")


def test_dump_settings_with_ignored_flag_omits_the_flag():
    settings = load_settings(None, {"use_fuse": True, "nccl_comm_num": 2, "epoch": 1})
    assert dump_settings(settings).keys() & {"use_fuse", "nccl_comm_num", "epoch"} == {"epoch"}


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_config_of_each_size_is_valid(preset):
    config = load_model_config(get_preset_config(preset) | {"vocab_size": 100})
    assert (config.positions == "rotary") == preset.startswith("modern")


@pytest.mark.parametrize(
    ("preset", "optimizer", "expected"),
    [
        ("modern-tiny", None, ("muon", 8e-3, 0.4, 0.8)),
        ("modern-tiny", "adamw", ("adamw", 1e-3, 0.3, None)),
        ("modern-base", None, ("muon", 8e-4, 0.3, None)),
        ("ernie-tiny", None, ("muon", 3e-3, 0.3, 0.8)),
        ("ernie-base", None, ("adamw", 1e-4, 0.15, None)),
    ],
)
def test_preset_recipe_by_optimizer_matches_the_docs(preset, optimizer, expected):
    keys = ("optimizer", "learning_rate", "mask_rate", "momentum")
    assert tuple(map(get_preset_recipe(preset, optimizer).get, keys)) == expected


@pytest.mark.parametrize("flags", [[], ["--json"], ["--help"]])
def test_cli_with_closed_stdout_exits_silently(flags, tokenizer_directory, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # argparse ignores its own write errors.
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ernie_mt", "tokenizer", "encode", tokenizer_directory, "ka"]
    process = subprocess.run([*command, *flags], stdout=writer, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (141, b"")


def test_cli_with_closed_stderr_completes(text_file, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ernie_mt", "tokenizer", "train", text_file, "--out", tmp_path]
    assert subprocess.run(command, stderr=writer, stdout=subprocess.DEVNULL).returncode == 0
    assert (tmp_path / "tokenizer.json").exists()
