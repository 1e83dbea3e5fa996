"""The task plugin of docs/plugins.md and the grid example, run as documented."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SMALL, build_batches, make_documents, run_cli, write_json, write_jsonl

from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.utils.plugins import load_plugins

GRIDS = ROOT / "examples/grids"
PAGE = (ROOT / "docs/plugins.md").read_text()
EVALUATE = ["evaluate", "run", "--corpus", "news.jsonl", "--threads", 1, "--json"]


def get_documented_arguments(command):
    [arguments] = re.findall(rf"^ernie-mt ({command} .*year\.py.*)$", PAGE, re.MULTILINE)
    return arguments.split()


@pytest.fixture(scope="module")
def year_run(tokenizer_directory, tmp_path_factory):
    """The working directory and the result of training. The plugin creates `ran` as it loads."""
    directory = tmp_path_factory.mktemp("year")
    code = re.search(r"```python\n(# year\.py\n.*?)```", PAGE, re.DOTALL)[1]
    (directory / "year.py").write_text(code + "\nopen('ran', 'w').close()\n")
    (directory / "tasks.json").write_text(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    records = [
        {"text": text.replace("At", "Zet zet" if index % 2 else "At"), "year": 1999 + index % 2}
        for index, text in enumerate(make_documents(200))
    ]
    write_jsonl(directory / "news.jsonl", records)
    config = SMALL | {"use_task_id": True, "initializer_range": 0.1}
    flags = ["--ernie_config_path", write_json(directory / "model.json", config), "--json"]
    flags += ["--tokenizer", tokenizer_directory, "--batch_size", 512, "--num_train_steps", 100]
    flags += ["--max_seq_len", 64, "--learning_rate", 3e-3, "--warmup_steps", 5, "--threads", 1]
    result = run_cli(*get_documented_arguments("train"), *flags, cwd=directory)
    assert result.returncode == 0, result.stderr
    return directory, json.loads(result.stdout)


def run_without_plugin(directory, *arguments):
    (directory / "ran").unlink(missing_ok=True)
    result = run_cli(*arguments, cwd=directory)
    assert not (directory / "ran").exists()
    return result


def test_train_with_plugin_learns_its_task(year_run):
    _, metrics = year_run
    assert metrics["recent/acc"] > 0.9 > metrics["recent/chance"]


def test_evaluate_without_plugin_scores_only_the_other_tasks(year_run):
    directory, expected = year_run
    result = run_without_plugin(directory, *EVALUATE)
    metrics = json.loads(result.stdout)
    assert metrics["not_scored"] == ["recent"]
    assert re.search("--plugin.*recent", result.stderr)
    assert metrics["lm_loss"] == expected["lm_loss"]
    assert "recent/acc" not in metrics


def test_evaluate_with_plugin_repeats_validation(year_run):
    directory, expected = year_run
    result = run_cli(*EVALUATE, "--plugin", "year.py", "--keep", "year", cwd=directory)
    assert json.loads(result.stdout)["recent/loss"] == expected["recent/loss"]


def test_resume_without_plugin_names_the_flag(year_run):
    result = run_without_plugin(year_run[0], "train", "--out", "run", "--num_train_steps", 101)
    assert result.returncode == 2
    assert "--plugin" in result.stderr


def test_predict_with_plugin_prints_class_indices(year_run):
    directory, _ = year_run
    [text] = make_documents(1, seed=1, sentences=(3, 3))
    (directory / "texts.txt").write_text(f"{text}\n{text.replace('At', 'Zet zet')}\n")
    result = run_cli(*get_documented_arguments("predict"), "--threads", 1, cwd=directory)
    assert result.stdout == "0\n1\n", result.stderr


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ("bad.py", "bad.py, line 2: ZeroDivisionError"),
        ("no.py", "FileNotFound"),
        ("no.such", "No module"),
    ],
)
def test_plugin_that_fails_to_load_gives_one_message(plugin, message, tmp_path):
    (tmp_path / "bad.py").write_text("import os\n1 / 0\n")
    result = run_cli("inspect", "--plugin", plugin, "--corpus", "a.txt", cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def create_level(seed, width=60):
    """Return rows of ground, sky of spaces, and pipes two tiles wide whose top is b and B."""
    rng = random.Random(seed)
    columns = []
    while len(columns) < width:
        height = rng.randint(1, 3)
        pipe = [f"X{side * height}{top}".ljust(6) for side, top in ("[b", "]B")]
        columns += ["X     "] * rng.randint(1, 2) + pipe
    return ["".join(row) for row in zip(*columns[:width], strict=True)][::-1]


def run_script(*command):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    arguments = list(map(str, command))
    result = subprocess.run(arguments, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def grid_run(tmp_path_factory):
    levels, run_directory = tmp_path_factory.mktemp("grids"), tmp_path_factory.mktemp("grid_run")
    for seed in range(30):
        (levels / f"{seed}.txt").write_text("\n".join(create_level(seed)) + "\n")
    (levels / "LICENSE.txt").write_text("Free.\nOf charge.")
    flags = ["--num_train_steps", 200, "--max_seq_len", 38, "--batch_size", 512, "--threads", 1]
    run_script("bash", GRIDS / "train.sh", levels, run_directory, *flags)
    return run_directory


@pytest.fixture(scope="module")
def grid_corpus(grid_run):
    load_plugins([str(GRIDS / "grids.py")])
    [directory] = (grid_run / "prepared").iterdir()
    return Corpus(directory)


@pytest.fixture(scope="module", params=[False, True], ids=["column_start", "start_anywhere"])
def grid_batch(request, grid_corpus):
    entry = {"task_name": "grid_regions", "options": {"start_anywhere": request.param, "rarity": 1}}
    [batch] = build_batches([entry], grid_corpus, max_seq_len=38)
    return batch


def test_grid_repair_of_unseen_level_restores_the_marked_column(grid_run, tmp_path):
    rows = create_level(100, width=30)
    column = rows[4].index("]", 10)
    damaged = tmp_path / "damaged.txt"
    damaged.write_text("\r\n".join(row[:column] + "*" + row[column + 1 :] for row in rows))
    output = run_script(sys.executable, GRIDS / "repair.py", grid_run, damaged)
    assert output == "\n".join(rows) + "\n"


def test_grid_score_of_unseen_level_exceeds_the_majority_baseline(grid_run, tmp_path):
    (unseen := tmp_path / "unseen.txt").write_text("\n".join(create_level(100)))
    scores = json.loads(run_script(sys.executable, GRIDS / "score.py", grid_run, unseen))
    assert scores["accuracy"] > scores["commonest_tile"] + 0.1


def test_grid_reader_yields_columns_from_bottom_to_top(grid_corpus):
    tiles = [grid_corpus.tokenizer.spellings[token] for token in grid_corpus.tokens[:360]]
    expected = "".join(row[column] for column in range(60) for row in create_level(0)[::-1])
    assert "".join(tiles).replace("␣", " ") == expected


def test_grid_windows_start_as_the_option_says(grid_batch):
    starts, stops = np.array([example.segments[0] for example in grid_batch.examples]).T
    assert (stops - starts == 36).all()
    assert (starts % 6).any() == grid_batch.spec.options["start_anywhere"]


def test_grid_mask_weights_with_rarity_are_inverse_frequencies(grid_batch, grid_corpus):
    weights = grid_batch.feeds["mask_weight"]
    products = weights * grid_corpus.counts[grid_batch.feeds["mask_label"]]
    assert products == pytest.approx(products[0])
    assert weights.sum() == pytest.approx(1)


def test_grid_masks_are_contiguous_regions(grid_batch):
    masked = np.isin(np.arange(grid_batch.tokens), grid_batch.feeds["mask_pos"])
    masked = masked.reshape(-1, 38)[:, 1:-1]
    beside, above = ((masked[:, gap:] & masked[:, :-gap]).sum() / masked.sum() for gap in (6, 1))
    assert min(beside, above) > 0.4  # With independent masks it would be below the rate of 0.2.
