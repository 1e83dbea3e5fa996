"""Runs with a batch-size warm-up and with stages of data settings."""

import numpy as np
import pytest
from helpers import SMALL_MODERN, make_documents, read_metrics, run_cli, write_json, write_jsonl
from safetensors.numpy import load_file
from training_helpers import assert_identical_checkpoints, format_flags, read_untimed_metrics

import ernie_mt
from ernie_mt import ConfigError, DataError, ResumeError
from ernie_mt.batching.schedule import BatchSchedule
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.training import timing


class StopAtStep(ernie_mt.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer):
        if trainer.state.step == self.step:
            trainer.request_stop()


@pytest.fixture(scope="module")
def staged_settings(fast_settings, corpus, tokenizer_directory, tmp_path_factory):
    """Every schedule at once. The learning rate does not depend on the run's length."""
    directory = tmp_path_factory.mktemp("staged")
    text = write_jsonl(directory / "second.jsonl", make_documents(200, seed=1))
    ernie_mt.prepare(text, tokenizer_directory, directory / "second")
    return fast_settings | {
        "corpus": [corpus.directory, directory / "second"],
        "ernie_config_path": write_json(directory / "model.json", SMALL_MODERN),
        "dropout": 0.1,
        "max_seq_len": None,
        "batch_size": 1024,
        "micro_batches": 2,
        "batch_warmup_steps": 5,
        "stage_ends": [3, 6],
        "stage_max_seq_len": [24, 64, 32],
        "stage_mask_rate": [0.3, 0.15, 0.2],
        "stage_corpus_weights": [[1, 0], [0, 1], [1, 1]],
        "num_train_steps": 9,
        "lr_scheduler": "noam_decay",
        "save_steps": 3,
        "valid_tokens": 1000,
    }


@pytest.fixture(scope="module")
def staged_run(staged_settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("staged_run")
    ernie_mt.train(**staged_settings, out=run)
    return run


def test_stage_reads_only_corpora_with_a_positive_weight(staged_run):
    def count_passages(step):
        shards = ModelDirectory(staged_run / f"step_{step}").training_state.lanes
        counts = [
            [source["drawn"] for source in task] for shard in shards for task in shard.values()
        ]
        return np.sum(counts, axis=0)

    assert list(count_passages(3) > 0) == [True, False]
    assert list(count_passages(6) > count_passages(3)) == [False, True]


def test_logged_tokens_follow_the_warmup(staged_run):
    records = read_metrics(staged_run, "train")
    capacities = 2 * np.array([256, 409, 563, 716, 870, 1024, 1024, 1024, 1024])
    tokens = np.diff([0, *(record["tokens"] for record in records)])
    assert ((0.85 * capacities < tokens) & (tokens <= capacities)).all()
    assert [record["stage"] for record in records] == [1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(("step", "length"), [(3, 24), (9, 64)])
def test_checkpoint_is_validated_at_the_longest_length_so_far(
    step, length, staged_settings, corpus, tmp_path
):
    settings = {"corpus": corpus.directory, "stage_corpus_weights": None, "task_group_json": "mlm"}
    result = ernie_mt.train(
        **staged_settings | settings, out=tmp_path, callbacks=[StopAtStep(step)]
    )
    assert ModelDirectory(tmp_path).info.max_seq_len == length
    expected = ernie_mt.evaluate(tmp_path, corpus=corpus.directory, valid_tokens=1000, threads=1)
    assert result["lm_loss"] == pytest.approx(expected["lm_loss"], rel=1e-6)


def test_resume_within_and_between_stages_is_bit_identical(staged_settings, staged_run, tmp_path):
    for step, loader_workers in ((2, 0), (3, 0), (4, 2), (9, 0)):
        options = {"callbacks": [StopAtStep(step)], "loader_workers": loader_workers}
        assert ernie_mt.train(**staged_settings, **options, out=tmp_path)["step"] == step
    assert_identical_checkpoints(tmp_path / "step_9", staged_run / "step_9")
    for split in ("train", "valid"):
        assert read_untimed_metrics(tmp_path, split) == read_untimed_metrics(staged_run, split)


@pytest.mark.slow
def test_resume_on_two_sharded_ranks_matches_one_rank(staged_settings, staged_run, tmp_path):
    ernie_mt.train(**staged_settings, out=tmp_path, callbacks=[StopAtStep(2)])
    ernie_mt.train(out=tmp_path, nproc=2, shard_optimizer=True, num_train_steps=7, threads=1)
    ernie_mt.train(out=tmp_path, num_train_steps=9, threads=1)
    assert (tmp_path / "step_3/optimizer-1.safetensors").exists()
    actual, expected = (
        load_file(run / "step_9/model.safetensors") for run in (tmp_path, staged_run)
    )
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=1e-4, err_msg=name)
    actual, expected = (read_metrics(run, "train") for run in (tmp_path, staged_run))
    assert [record["tokens"] for record in actual] == [record["tokens"] for record in expected]


@pytest.mark.parametrize(
    "change", [{"stage_mask_rate": [0.3, 0.3, 0.3]}, {"batch_warmup_steps": 2}, {"dropout": 0}]
)
def test_resume_with_another_schedule_raises(change, staged_settings, staged_run):
    with pytest.raises(ResumeError, match=f"{next(iter(change))} from"):
        ernie_mt.train(**staged_settings | change | {"num_train_steps": 12}, out=staged_run)


def test_stage_flags_give_the_run_of_the_keywords(staged_settings, staged_run, tmp_path):
    scalars = {key: item for key, item in staged_settings.items() if not isinstance(item, list)}
    flags = format_flags(scalars | {"max_seq_len": "", "out": tmp_path})
    stage_flags = """--stage_fractions 0.33 0.33 0.33 --stage_max_seq_len 24 64 32
        --stage_mask_rate 0.3 0.15 0.2 --stage_corpus_weights 1,0 0,1 1,1"""
    process = run_cli("train", *flags, *stage_flags.split(), "--corpus", *staged_settings["corpus"])
    assert process.returncode == 0, process.stderr
    assert "max_seq_len 64, mask_rate 0.15, corpus_weights [0.0, 1.0]" in process.stderr
    assert_identical_checkpoints(tmp_path / "step_9", staged_run / "step_9")


def test_stages_of_a_task_group_take_the_data_settings(fast_settings, tmp_path):
    group = [
        {"task_name": "mlm", "stages": [1, 0]},
        {"task_name": "next_sentence", "stages": [0, 2]},
    ]
    settings = fast_settings | {"task_group_json": group, "stage_max_seq_len": [16, 64]}
    ernie_mt.train(**settings, out=tmp_path, save_steps=2)
    has_pairs = ["next_sentence/loss" in record for record in read_metrics(tmp_path, "train")]
    assert has_pairs == [False] * 2 + [True] * 4
    assert [ModelDirectory(tmp_path / f"step_{n}").info.max_seq_len for n in (2, 4)] == [16, 64]


def test_best_model_is_never_one_of_a_shorter_length(staged_settings, tmp_path):
    settings = staged_settings | {"stage_max_seq_len": [24, 32, 64], "learning_rate": 0.5}
    assert ernie_mt.train(**settings, keep_best="lm_loss", out=tmp_path)["best_step"] == 9
    losses = [record["lm_loss"] for record in read_metrics(tmp_path, "valid")]
    assert losses[0] < losses[-1], "an earlier validation must have been better"


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"stage_mask_rate": [0.1, 0.2]}, "stage_max_seq_len has 3, stage_mask_rate has 2"),
        ({"stage_mask_rate": [0.1, 0.2, 1.5]}, "stage_mask_rate"),
        ({"stage_ends": None}, "--stage_fractions or --stage_ends"),
        ({"stage_ends": [3]}, "stage_ends needs 2"),
        ({"stage_ends": [3, 9]}, "num_train_steps"),
        ({"stage_fractions": [0.5, 0.1, 0.1]}, "sum to 0.7"),
        ({"max_seq_len": 32}, "largest stage_max_seq_len is 64"),
        ({"corpus_weights": [1, 1]}, "replaces corpus_weights"),
        ({"stage_corpus_weights": [[1, 0], [0, 0], [1, 1]]}, "every stage and every corpus"),
        ({"stage_corpus_weights": [[1, 0], [1, 0], [1, 0]]}, "every stage and every corpus"),
        ({"stage_corpus_weights": [[1], [1, 1], [1, 1]]}, "as many weights"),
        ({"stage_corpus_weights": [1, 1, 1]}, "2 corpus path"),
        ({"task_group_json": "continual"}, "continual has 4 stages"),
    ],
)
def test_inconsistent_stages_raise(change, pattern, staged_settings, tmp_path):
    with pytest.raises(ConfigError, match=pattern):
        ernie_mt.train(**staged_settings | change, out=tmp_path)


def test_later_stage_without_usable_text_raises_before_training(
    staged_settings, corpus, build_corpus, tmp_path
):
    single_sentences = build_corpus(make_documents(60, seed=2, sentences=(1, 1)))
    change = {"corpus": [corpus.directory, single_sentences.directory], "task_group_json": "bert"}
    with pytest.raises(DataError, match="no corpus of stage 2"):
        ernie_mt.train(**staged_settings | change, out=tmp_path / "run")


def test_epoch_limit_counts_the_smaller_steps_of_the_warmup(fast_settings, corpus, tmp_path):
    settings = {"task_group_json": "mlm", "max_seq_len": 32, "num_train_steps": None}
    settings |= {"epoch": 0.25, "batch_warmup_steps": 20, "valid_corpus": make_documents(9, seed=3)}
    result = ernie_mt.train(**fast_settings | settings, out=tmp_path)
    assert result["tokens"] == pytest.approx(0.25 * corpus.text_token_count, abs=512)


def test_sum_step_seconds_equals_the_sum_over_steps():
    schedule = BatchSchedule(1000, 4, initial_size=200, warmup_steps=8)
    timings = [timing.StepTiming(1.0, 0.25), timing.StepTiming(3.0, 0.5)]
    sizes = np.minimum(200 + 100 * np.arange(20), 1000) / 1000
    expected = (2 * sizes[:5] + 0.25).sum() + (2 * 3 * sizes[5:] + 0.5).sum()
    assert timing.sum_step_seconds(timings, [5], 20, schedule, 2) == pytest.approx(expected)


def test_time_budget_accounts_for_the_warmup_and_each_stage(staged_settings, monkeypatch, tmp_path):
    """A full micro-batch is taken to last a second for every 16 tokens of its stage's length."""
    elapsed = []

    def time_step(engine, loader, step, on_gpu):
        stage = loader.data_stages[loader.get_stage_index(step)]
        return timing.StepTiming(stage.max_seq_len / 16, 0.0)

    class StepTimer(StopAtStep):
        def on_train_begin(self, trainer):
            for step in range(1, trainer.config.scheduler.total_steps + 1):
                stage = trainer.loader.data_stages[trainer.loader.get_stage_index(step)]
                fraction = trainer.loader.batch_schedule.get_batch_size(step) / 1024
                elapsed.append(2 * fraction * stage.max_seq_len / 16)

    monkeypatch.setattr(timing, "_time_step", time_step)
    change = {"num_train_steps": None, "minutes": 60, "batch_warmup_steps": 400}
    change |= {"stage_ends": None, "stage_fractions": [0.5, 0.4, 0.1], "valid_tokens": 1}
    ernie_mt.train(**staged_settings | change, out=tmp_path, callbacks=[StepTimer(1)])
    assert sum(elapsed) == pytest.approx(3600, rel=0.01)
