"""`compare` reports what separate `finetune` runs give, and resumes them."""

import json
import shutil
import statistics

import pytest
from finetune_fixtures import MODEL_CONFIGS, train_base_model
from helpers import write_json, write_jsonl
from labelled import create_class_rows, create_score_rows, write_tsv

import ernie_mt
from ernie_mt import InputError
from ernie_mt.cli import main
from ernie_mt.cli.comparison_view import format_comparison

SETTINGS = {"num_train_steps": 6, "validation_steps": 6, "learning_rate": 3e-3, "threads": 1}


@pytest.fixture(scope="module")
def inputs(fast_settings, tmp_path_factory):
    """Two models, two task directories and the output directory."""
    models = [
        str(train_base_model(name, tmp_path_factory.mktemp(name), fast_settings))
        for name in MODEL_CONFIGS
    ]
    moods, scores = tasks = [tmp_path_factory.mktemp(name, False) for name in ("moods", "scores")]
    for seed, split in enumerate(["train", "dev"]):
        write_tsv(moods / f"{split}.tsv", ["text", "label"], create_class_rows(90, seed))
        write_tsv(scores / f"{split}.tsv", ["a", "b", "c"], create_score_rows(90, seed))
    (moods / "test.tsv").write_text("never read")
    write_json(scores / "task.json", {"text_column": ["a", "b"], "label_column": "c"})
    return models, tasks, tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def result(inputs):
    models, tasks, output_directory = inputs
    return ernie_mt.compare(models, tasks, seeds=[3, 4], out=output_directory, **SETTINGS)


def test_cell_is_the_mean_and_spread_of_separate_runs(inputs, result, tmp_path):
    (_, model), (moods, _), _ = inputs
    files = {"train": moods / "train.tsv", "valid": moods / "dev.tsv"}
    values = [
        ernie_mt.finetune(model, out=tmp_path / str(seed), seed=seed, **files, **SETTINGS)[
            "accuracy"
        ]
        for seed in (3, 4)
    ]
    row = result["models"][model]
    assert result["metrics"] == {"moods": "accuracy", "scores": "spearman"}
    assert row["moods"] == pytest.approx(statistics.mean(values))
    assert 0 < result["spreads"][model]["moods"] == pytest.approx(statistics.stdev(values))
    assert row["mean"] == pytest.approx((row["moods"] + row["scores"]) / 2)


def test_repeated_command_trains_only_the_missing_run(inputs, result, capsys):
    models, tasks, output_directory = inputs
    shutil.rmtree(result["runs"][-1]["out"])
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    arguments = [*models, "--tasks", *tasks, "--seeds", 3, 4, "--out", output_directory, *flags]
    assert main(["compare", *map(str, arguments), "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out) == result
    assert output.err.count("already finished") == 7


def test_omitted_flag_does_not_reuse_the_earlier_run(inputs, result):
    models, tasks, output_directory = inputs
    settings = {key: value for key, value in SETTINGS.items() if key != "learning_rate"}
    other = ernie_mt.compare(models[0], tasks[0], seeds=3, out=output_directory, **settings)
    assert other["runs"][0]["out"] != result["runs"][0]["out"]
    assert "one seed" in format_comparison(other)


def test_view_has_a_row_and_a_dot_for_each_model(result):
    view = format_comparison(result)
    for line, (model, means) in zip(view.splitlines()[1:], result["models"].items(), strict=False):
        assert line.startswith(model)
        assert line.endswith(
            f"{100 * means['mean']:.1f} ± {100 * result['spreads'][model]['mean']:.1f}"
        )
    assert view.count("●") == 2


@pytest.mark.parametrize(
    ("filenames", "message"),
    [
        (["dev.jsonl"], "no train file"),
        (["train.jsonl", "train_2.jsonl"], "could be the train file"),
    ],
)
def test_invalid_last_task_raises_before_any_run(inputs, filenames, message, tmp_path):
    for name in filenames:
        write_jsonl(tmp_path / name, [{"text": "ka", "label": "a"}])
    with pytest.raises(InputError, match=message):
        ernie_mt.compare(inputs[0], [inputs[1][0], tmp_path], out=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
