"""Stages within a run, and continued pretraining with another task group."""

import io
from collections import Counter
from contextlib import redirect_stderr
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import SMALL, read_metrics, write_json
from training_helpers import GROWN_TENSORS, NEW_TASK_EMBEDDINGS, NEW_TENSORS, UNUSED_TENSORS

import ernie_mt
from ernie_mt import InputError
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.batching.loader import DataLoader, build_uniform_mixtures
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.corpus.documents import Documents
from ernie_mt.tasks import load_task_group
from ernie_mt.tasks.stages import scale_stage_ends

STAGED_GROUP = [
    {"task_name": "mlm", "stages": [1, 0, 1]},
    {"task_name": "sentence_order", "stages": [0, 2, 1]},
    {"task_name": "token_document", "first_stage": 3},
]


def train_group(directory, entries, settings):
    """Train into `directory / "run"`, and return that path, the result and the console log."""
    run, group = directory / "run", write_json(directory / "group.json", entries)
    with redirect_stderr(io.StringIO()) as stderr:
        result = ernie_mt.train(**settings | {"task_group_json": group}, out=run)
    return SimpleNamespace(path=run, result=result, log=stderr.getvalue())


def build_entries(*task_names):
    return [{"task_name": name} for name in task_names]


@pytest.mark.parametrize(
    ("total_steps", "expected"), [(200_000, [20_000, 60_000, 120_000]), (4, [1, 2, 3])]
)
def test_continual_group_at_any_length_has_the_papers_stages(total_steps, expected):
    assert scale_stage_ends(load_task_group("continual").stages, total_steps) == expected


def test_continual_group_samples_tasks_in_the_papers_proportions(corpus):
    group, stage_ends = load_task_group("continual"), [40, 120, 240]
    feed_schema = FeedSchema(group, [None], 300, 48, 48, 0.15)
    mixtures = build_uniform_mixtures(Documents(corpus), group)
    loader = DataLoader(mixtures, feed_schema, 0, 5, stage_ends)
    batch_counts = Counter(
        (batch.spec.task_name, sum(step > end for end in stage_ends))
        for step in range(1, 401)
        for batch in loader.get_batches(step)
    )
    paper_counts = [[200, 100, 100, 100], [0, 300, 100, 100], [0, 0, 400, 100], [0, 0, 0, 500]]
    for name, expected in zip(group.names, paper_counts, strict=True):
        actual = [batch_counts[name, stage] for stage in range(4)]
        assert actual == pytest.approx(expected, rel=0.25)


@pytest.fixture(scope="module")
def extended_run(fast_settings, tmp_path_factory):
    """A staged run of 10 steps that was then extended to 20."""
    directory, settings = tmp_path_factory.mktemp("staged"), fast_settings | {"warmup_steps": 0}
    train_group(directory, STAGED_GROUP, settings | {"num_train_steps": 10})
    return train_group(directory, STAGED_GROUP, settings | {"num_train_steps": 20})


def test_staged_run_when_extended_lengthens_only_the_last_stage(extended_run):
    stages = [record["stage"] for record in read_metrics(extended_run.path, "train")]
    assert stages == [1] * 2 + [2] * 4 + [3] * 14


def test_staged_run_trains_only_the_tasks_of_each_stage(extended_run):
    tasks_by_step = [
        {name.removesuffix("/acc") for name in record if name.endswith("/acc")}
        for record in read_metrics(extended_run.path, "train")
    ]
    assert tasks_by_step[:6] == [{"mlm"}] * 2 + [{"sentence_order"}] * 4
    assert set().union(*tasks_by_step[6:]) == {"mlm", "sentence_order", "token_document"}


def test_staged_run_validates_at_each_stage_end(extended_run):
    assert [record["step"] for record in read_metrics(extended_run.path, "valid")] == [2, 6, 10, 20]


def test_staged_run_from_run_yaml_gives_the_same_loss(extended_run, tmp_path):
    result = ernie_mt.train(extended_run.path / "run.yaml", out=tmp_path, threads=1)
    assert result["loss"] == extended_run.result["loss"]


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"num_train_steps": 2}, "3 stages.*num_train_steps"),
        ({"stage_ends": 3}, r"stage_ends.*\b2\b"),
    ],
)
def test_staged_run_with_inconsistent_length_raises(overrides, pattern, fast_settings, tmp_path):
    with pytest.raises(InputError, match=pattern):
        train_group(tmp_path, STAGED_GROUP, fast_settings | overrides)


@pytest.fixture(scope="module")
def sampled_token_task_run(fast_settings, tmp_path_factory):
    """With a `prob`, a token-level task is sampled, and is not an auxiliary task."""
    entries = [{"task_name": "mlm"}, {"task_name": "capitalisation", "prob": 1, "lm_weight": 0}]
    directory = tmp_path_factory.mktemp("token_task")
    return train_group(directory, entries, fast_settings | {"num_train_steps": 80})


def test_token_task_with_prob_labels_only_its_micro_batches(sampled_token_task_run):
    for record in read_metrics(sampled_token_task_run.path, "train"):
        assert ("capitalisation/loss" in record) != ("mlm/loss" in record)
        assert record["loss"] == record.get("capitalisation/loss", record["lm_loss"])


def test_token_task_with_prob_exceeds_the_majority_baseline(sampled_token_task_run):
    result = sampled_token_task_run.result
    assert result["capitalisation/acc"] > 0.99 > result["capitalisation/chance"]


@pytest.fixture(scope="module")
def continued_run(trained_run, corpus, tmp_path_factory):
    settings = {"corpus": corpus.directory, "init_checkpoint": trained_run}
    settings |= {"num_train_steps": 1, "threads": 1}
    entries = build_entries("next_sentence", "mlm")
    return train_group(tmp_path_factory.mktemp("continued"), entries, settings)


def test_init_checkpoint_at_step_0_has_its_final_loss(continued_run, trained_run):
    record = read_metrics(continued_run.path, "valid")[0]
    assert record["step"] == 0
    assert record["lm_loss"] == read_metrics(trained_run, "valid")[-1]["lm_loss"]


def test_init_checkpoint_with_other_heads_reports_them(continued_run):
    log = continued_run.log
    assert f"{NEW_TENSORS}: heads.next_sentence.weight, heads.next_sentence.bias" in log
    assert f"{UNUSED_TENSORS}: heads.sentence_distance" in log


@pytest.fixture(scope="module")
def reordered_runs(fast_settings, tmp_path_factory):
    """A run, and one that continues it at learning rate 0 with new and reordered tasks."""
    directory = tmp_path_factory.mktemp("initial")
    model_config = write_json(directory / "model.json", SMALL | {"task_type_vocab_size": 3})
    settings = fast_settings | {"ernie_config_path": model_config}
    entries = build_entries("sentence_order", "mlm", "next_sentence")
    initial = train_group(directory, entries, settings)
    settings |= {"init_checkpoint": initial.path, "learning_rate": 0, "num_train_steps": 1}
    entries = build_entries("sentence_reordering", "mlm", "token_document", "sentence_order")
    return initial, train_group(tmp_path_factory.mktemp("reordered"), entries, settings)


@pytest.mark.parametrize("metric", ["lm_loss", "sentence_order/loss"])
def test_init_checkpoint_with_reordered_tasks_keeps_their_losses(metric, reordered_runs):
    initial, continued = reordered_runs
    assert continued.result[metric] == initial.result[metric]


@pytest.mark.parametrize(
    ("name", "source_rows"),
    [("embeddings.task.weight", [1, 1, 1, 0]), ("embeddings.segment.weight", [0, 1, 1, 1])],
)
def test_init_checkpoint_with_reordered_tasks_maps_embedding_rows(
    name, source_rows, reordered_runs
):
    initial, continued = (ModelDirectory(run.path).read_tensors()[name] for run in reordered_runs)
    np.testing.assert_equal(continued, initial[source_rows])


def test_init_checkpoint_with_reordered_tasks_reports_each_change(reordered_runs):
    _, continued = reordered_runs
    for line in (
        f"{NEW_TENSORS}: heads.sentence_reordering.weight, heads.sentence_reordering.bias, token_",
        f"{GROWN_TENSORS}: embeddings.segment.weight, embeddings.task.weight",
        f"{UNUSED_TENSORS}: heads.next_sentence",
        f"{NEW_TASK_EMBEDDINGS}: sentence_reordering, token_document",
    ):
        assert line in continued.log
