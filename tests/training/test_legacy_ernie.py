"""ERNIE 1.0's and 2.0's commands, record files and flags."""

import json
import random

import pytest
from helpers import (
    SMALL,
    format_record,
    read_metrics,
    run_cli,
    write_json,
    write_records,
    write_vocab,
)

import ernie_mt
from ernie_mt import ConfigError, InputError
from ernie_mt.checkpoint.model_directory import ModelDirectory

VALID_RECORD = format_record([[7, 8], [9]], 1)
ERNIE_1_FLAGS = {
    **{"num_train_steps": 120, "learning_rate": 3e-3, "warmup_steps": 5},
    **{"use_cuda": "False", "is_distributed": "False", "use_fast_executor": "True"},
    **{"weight_sharing": "t", "in_tokens": "1", "use_fp16": "false", "init_checkpoint": ""},
    **{"nccl_comm_num": 1, "use_hierarchical_allreduce": "False", "use_fuse": "False"},
    **{"hierarchical_allreduce_inter_nranks": 8, "use_recompute": "True", "epoch": 100},
    **{"use_dynamic_loss_scaling": "True", "init_loss_scaling": 128, "incr_ratio": 2},
    **{"incr_every_n_steps": 1000, "decr_every_n_nan_or_inf": 2, "decr_ratio": 0.8},
    **{"hack_old_data": "False", "generate_neg_sample": "False", "do_test": "False"},
}


def create_pair_records(count, seed=0):
    """The label is 1 if the second segment's token ids are above 100."""
    rng = random.Random(seed)

    def create_record(label):
        first = rng.choices(range(5, 200), k=9)
        second = rng.choices(range(5 + 100 * label, 100 + 100 * label), k=9)
        return format_record([first, second], label)

    return [create_record(label) for label in rng.choices([0, 1], k=count)]


def write_legacy_inputs(directory):
    """Return the settings of a run on them."""
    return {
        "vocab_path": write_vocab(directory / "vocab.txt", (f"w{index}" for index in range(200))),
        "ernie_config_path": write_json(
            directory / "model.json", SMALL | {"initializer_range": 0.1}
        ),
        "train_filelist": write_records(directory, "train", create_pair_records(300)),
        "valid_filelist": write_records(directory, "valid", create_pair_records(100, seed=1)),
        "checkpoints": directory / "run",
        **{"max_seq_len": 32, "batch_size": 512, "num_train_steps": 2, "threads": 1},
    }


@pytest.fixture
def legacy_settings(tmp_path):
    return write_legacy_inputs(tmp_path)


@pytest.fixture(scope="module")
def ernie_1_run(tmp_path_factory):
    """The flags, the result and the console log of ERNIE 1.0's pretraining command."""
    flags = write_legacy_inputs(tmp_path_factory.mktemp("ernie_1")) | ERNIE_1_FLAGS
    arguments = [word for name, value in flags.items() for word in (f"--{name}", value)]
    process = run_cli("train", "--json", *arguments)
    assert process.returncode == 0, process.stderr
    return flags, json.loads(process.stdout), process.stderr


def test_ernie_1_command_learns_next_sentence_prediction(ernie_1_run):
    flags, result, _ = ernie_1_run
    assert result["next_sent/acc"] > 0.9
    assert result["next_sent/count"] == 100
    assert ModelDirectory(flags["checkpoints"]).info.network.type_vocab_size == 2


def test_ernie_1_command_reports_ignored_flags_once(ernie_1_run):
    *_, log = ernie_1_run
    [line] = [line for line in log.splitlines() if "No effect" in line]
    assert "--nccl_comm_num" in line
    assert "--use_fast_executor" in line


def test_do_test_reproduces_validation_and_writes_nothing(ernie_1_run, tmp_path):
    flags, expected, _ = ernie_1_run
    inputs = {"test_filelist": flags["valid_filelist"], "init_checkpoint": flags["checkpoints"]}
    metrics = ernie_mt.train(do_test=True, **inputs, checkpoints=tmp_path / "unused", threads=1)
    assert "next_sent/loss" in metrics
    assert metrics == {name: expected[name] for name in metrics}
    assert not (tmp_path / "unused").exists()


@pytest.fixture(scope="module")
def multi_task_run(tmp_path_factory):
    """The settings and the result of eight steps of an ERNIE 2.0 task group."""
    directory, rng = tmp_path_factory.mktemp("multi_task"), random.Random(0)
    settings = write_legacy_inputs(directory)
    file_lists = {name: str(settings.pop(name)) for name in ("train_filelist", "valid_filelist")}
    sort_records = [
        format_record([rng.choices(range(5, 200), k=12) for _ in range(segment_count)], label)
        for segment_count, label in [(2, 0), (3, 2), (4, 8)] * 30
    ]
    relation_entry = {"task_name": "sent_rel", "data_func": "sent_rel_16cls", "num_labels": 16}
    sort_entry = {"task_name": "sort", "data_func": "multi_sent_sorted", "num_labels": 33}
    group = [
        relation_entry | {"lm_weight": 0.0, "constart": True} | file_lists,
        {"task_name": "mlm", "num_labels": 2} | file_lists,
        sort_entry | {"train_filelist": str(write_records(directory, "sort", sort_records))},
    ]
    settings |= {"task_group_json": write_json(directory / "task.json", group), "warmup_steps": 0}
    settings |= {"generate_neg_sample": True, "micro_batches": 2, "num_train_steps": 8}
    return settings, ernie_mt.train(**settings)


def test_multi_task_group_validates_every_task(multi_task_run):
    _, result = multi_task_run
    assert result["contrastive_loss"] > 0
    assert result["mlm/count"] > 140
    assert (result["sent_rel/count"], result["sort/count"]) == (100, 4)


def test_multi_task_group_with_four_segments_grows_the_embedding(multi_task_run):
    settings, _ = multi_task_run
    assert ModelDirectory(settings["checkpoints"]).info.network.type_vocab_size == 4


def test_multi_task_group_when_resumed_gives_the_same_loss(multi_task_run, tmp_path):
    settings, expected = multi_task_run
    ernie_mt.train(**settings | {"checkpoints": tmp_path, "num_train_steps": 5})
    assert ernie_mt.train(**settings | {"checkpoints": tmp_path})["loss"] == expected["loss"]


def test_batch_size_in_examples_and_epoch_set_the_length(legacy_settings, tmp_path):
    settings = legacy_settings | {"max_seq_len": 16, "in_tokens": False, "batch_size": 10}
    settings |= {"epoch": 0.5, "num_train_steps": 1000, "skip_steps": 1}
    for _ in range(2):  # Repeating the command must not extend the run.
        assert ernie_mt.train(**settings)["step"] == 20  # Half of 300 × 21 tokens, 160 a step.
    assert read_metrics(tmp_path / "run", "train")[0]["tokens"] == 160


def test_records_longer_than_max_seq_len_are_counted(legacy_settings, capsys):
    ernie_mt.train(**legacy_settings | {"max_seq_len": 16, "batch_size": 160})
    assert "next_sent truncated 20 example(s)" in capsys.readouterr().err


def test_weight_sharing_false_adds_a_decoder_matrix(legacy_settings, tmp_path):
    ernie_mt.train(**legacy_settings, weight_sharing=False)
    assert "lm_head.decoder.weight" in ModelDirectory(tmp_path / "run").read_tensors()


@pytest.mark.parametrize(
    ("record", "pattern"),
    [
        (VALID_RECORD + ";0", r"6 field.*\b5\b"),
        (format_record([[7], [9]], 1, old=True), "4 field.*--hack_old_data"),
        (format_record([[7], [205]], 1), "token_ids.*205.*204"),
        (format_record([[7], [9]], 2), r"label.* 2\b.*num_labels.*next_sent"),
        (format_record([[7], [9]], -1), "label.* -1"),
        (format_record([[7], [9]], "yes"), "label.*'yes'"),
        (VALID_RECORD.replace("7 8", "7"), "5 token_ids.*6 sent_ids"),
        (VALID_RECORD.replace("7 8", "7 x"), "token_ids.*integers"),
        ("101" + VALID_RECORD[1:], r"token_ids.*\[CLS\]"),
        (VALID_RECORD.replace("0 0 0 0 1 1", "0 0 1 1 1 1"), r"sent_ids.*\[SEP\]"),
        (VALID_RECORD.replace("0 1 2 3 4 5", "2 3 4 5 6 7"), "pos_ids"),
    ],
)
@pytest.mark.parametrize("split", ["train", "valid"])
def test_invalid_record_raises_with_file_and_line(
    record, pattern, split, legacy_settings, tmp_path
):
    write_records(tmp_path, split, [*create_pair_records(40, seed=2), "", record, VALID_RECORD])
    with pytest.raises(InputError, match=rf"{split}\.gz\.1560940366, line 42: .*{pattern}"):
        ernie_mt.train(**legacy_settings)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("data_func", "num_labels", "pattern"),
    [
        ("multi_sent_sorted", 32, "label 1.*2 segment.*0, 2 or 8"),
        ("next_sent_3cls", 2, r"label.* 1\b.*data_func.* 2\b"),
        ("sent_rel_16cls", 15, "data_func.* 15"),
    ],
)
def test_record_unsuitable_for_data_func_raises(
    data_func, num_labels, pattern, legacy_settings, tmp_path
):
    entry = {"task_name": "a", "data_func": data_func, "num_labels": num_labels}
    entry["train_filelist"] = str(write_records(tmp_path, "task", [VALID_RECORD]))
    group = write_json(tmp_path / "task.json", [entry])
    with pytest.raises(InputError, match=f"line 1: .*{pattern}"):
        ernie_mt.train(**legacy_settings, task_group_json=group)


@pytest.mark.parametrize(
    ("overrides", "error", "pattern"),
    [
        ({"vocab_path": None}, InputError, "--vocab_path"),
        ({"use_cuda": True}, InputError, "PADDLE_GPU_INDEX"),
        ({"do_test": True}, ConfigError, "--init_checkpoint"),
        ({"corpus": __file__}, ConfigError, "drop --corpus"),
    ],
    ids=["vocab_path", "use_cuda", "do_test", "corpus"],
)
def test_inconsistent_flags_raise_with_the_fix(overrides, error, pattern, legacy_settings):
    with pytest.raises(error, match=pattern):
        ernie_mt.train(**legacy_settings | overrides)


def test_empty_record_file_raises(legacy_settings, tmp_path):
    write_records(tmp_path, "train", [])
    with pytest.raises(InputError, match=r"train\.gz\.1560940366.* empty"):
        ernie_mt.train(**legacy_settings)


@pytest.mark.parametrize(
    ("content", "pattern"),
    [("\npart-0.gz\n", "line 2: .*tab"), ("part-0.gz\t1.0\n", r"line 1: .*part-0\.gz")],
    ids=["no probability", "missing file"],
)
def test_invalid_file_list_raises_with_line(content, pattern, legacy_settings):
    legacy_settings["train_filelist"].write_text(content)
    with pytest.raises(InputError, match=f"train_filelist, {pattern}"):
        ernie_mt.train(**legacy_settings)
