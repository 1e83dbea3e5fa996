"""A new kind of head is one file: docs/plugins.md's multi-label head, and one with its own rows."""

import json
import random
import re

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import ROOT, SMALL, SMALL_MODERN, read_metrics, run_cli, write_json, write_jsonl
from reference import Reference, get_padded_indices
from safetensors.numpy import load_file
from sklearn.metrics import f1_score

import ernie_mt
from ernie_mt.batching.slices import slice_batch
from ernie_mt.checkpoint.model_directory import ModelDirectory
from ernie_mt.cli.inspection_view import render_inspection
from ernie_mt.corpus.store.corpus import Corpus
from ernie_mt.tasks import Example, ExampleHead, FeedSpec, Task, TaskHead, TokenTask, register
from ernie_mt.tasks.base import TASK_REGISTRY
from ernie_mt.training import accumulator
from ernie_mt.utils.plugins import load_plugins

KEYWORDS = {"politics": "zet zet", "science": "dor dor", "sport": "pel pel"}
RUNTIME_OPTIONS = [{}, {"threads": 2}, {"fixed_shapes": True}]


def create_records(count, seed):
    """A text has a topic exactly if it has that topic's keywords."""
    rng, records = random.Random(seed), []
    for _ in range(count):
        topics = [topic for topic in KEYWORDS if rng.random() < 0.4]
        words = [*map(KEYWORDS.get, topics), *rng.choices(["ka", "lo", "mi", "tu", "sa"], k=9)]
        rng.shuffle(words)
        records.append({"text": " ".join(words), "topics": topics})
    return records


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    page = (ROOT / "docs/plugins.md").read_text()
    path = tmp_path_factory.mktemp("plugin") / "topics.py"
    path.write_text(re.search(r"```python\n(# topics\.py\n.*?)```", page, re.DOTALL)[1])
    load_plugins([str(path)])
    yield path
    del TASK_REGISTRY["topics"]


@pytest.fixture(scope="module")
def settings(plugin, tokenizer_directory):
    directory = plugin.parent
    for name, count, seed in (("train", 600, 0), ("valid", 100, 1)):
        text = write_jsonl(directory / f"{name}.jsonl", create_records(count, seed))
        ernie_mt.prepare(text, tokenizer_directory, directory / name, keep="topics")
    model_config = SMALL_MODERN | {"attention_windows": None, "use_task_id": True}
    return {
        "corpus": directory / "train",
        "valid_corpus": directory / "valid",
        "plugin": plugin,
        "task_group_json": [
            {"task_name": "mlm", "prob": 0.1},
            {"task_name": "topics", "lm_weight": 0},
        ],
        "ernie_config_path": write_json(directory / "model.json", model_config),
        "max_seq_len": 64,
        "batch_size": 512,
        "micro_batches": 2,
        "learning_rate": 3e-3,
        "warmup_steps": 5,
        "threads": 1,
    }


@pytest.fixture(scope="module")
def topics_run(settings, plugin):
    out = plugin.parent / "run"
    flags = {"num_train_steps": 60, "validation_steps": 20, "keep_best": "topics/micro_f1"}
    return out, ernie_mt.train(**settings, **flags, out=out)


@pytest.fixture
def register_task():
    """Register a task named `custom` with these attributes, whose examples have `label`."""

    def register_custom(label=None, **attributes):
        attributes["example"] = lambda self, passage, *_: Example([passage.span], label)
        register("custom")(type("Custom", (Task,), attributes))

    yield register_custom
    TASK_REGISTRY.pop("custom", None)


@pytest.mark.parametrize("options", RUNTIME_OPTIONS, ids=str)
def test_plugin_head_in_any_runtime_matches_reference(options, settings, monkeypatch):
    monkeypatch.setattr(accumulator, "MIN_SLICE_TOKENS", 1)
    corpus = Corpus(settings["corpus"])
    tasks = [{"task_name": "next_sentence"}, {"task_name": "topics", "lm_weight": 0}]
    harness = EngineHarness(SMALL, corpus, tasks, **options)
    unpadded = EngineHarness(SMALL, corpus, tasks) if "fixed_shapes" in options else harness
    batch, reference = unpadded.build_batch(1), Reference(harness.config, harness.read_weights())
    logits = reference.apply_linear(
        reference.pool_states(reference.compute_states(batch.feeds)), "heads.topics"
    )
    targets = paddle.to_tensor([example.label for example in batch.examples], "float64")
    expected = -(targets * F.log_sigmoid(logits) + (1 - targets) * F.log_sigmoid(-logits)).mean()

    metrics, gradients = harness.compute_losses_and_gradients(harness.build_batch(1))
    assert metrics["loss"] == pytest.approx(float(expected), rel=1e-5)
    assert_same_gradients(gradients, reference.compute_gradients(expected))


def test_plugin_head_metric_matches_predictions(topics_run):
    out, result = topics_run
    records = create_records(100, 1)
    predicted = ernie_mt.load(out, threads=1).predict([record["text"] for record in records])
    targets, predictions = (
        [[topic in topics for topic in KEYWORDS] for topics in column]
        for column in ([record["topics"] for record in records], predicted)
    )
    expected = f1_score(targets, predictions, average="micro")
    assert result["topics/micro_f1"] == pytest.approx(expected)
    assert expected > 0.9


def test_plugin_head_metric_with_keep_best_selects_its_maximum(topics_run):
    out, result = topics_run
    scores = {row["step"]: row["topics/micro_f1"] for row in read_metrics(out, "valid")}
    assert scores[result["best_step"]] == max(scores.values()) > scores[0]


def test_plugin_head_row_metric_is_logged_in_training(topics_run):
    assert read_metrics(topics_run[0], "train")[-1]["topics/label_acc"] > 0.5


def test_resume_with_array_labels_matches_uninterrupted_run(settings, tmp_path):
    class Interrupt(ernie_mt.Callback):
        def on_step_end(self, trainer):
            if trainer.state.step == 2:
                trainer.request_save()
            elif trainer.state.step == 3:
                raise InterruptedError

    ernie_mt.train(**settings, num_train_steps=4, out=tmp_path / "single")
    with pytest.raises(InterruptedError):
        ernie_mt.train(
            **settings, num_train_steps=4, out=tmp_path / "resumed", callbacks=[Interrupt()]
        )
    shards = ModelDirectory(tmp_path / "resumed/step_2").training_state.lanes
    carryover = [example for shard in shards for example in shard["topics"][0]["waiting"]]
    assert {len(label) for _, label, *_ in carryover} == {3}

    ernie_mt.train(**settings, num_train_steps=4, out=tmp_path / "resumed")
    np.testing.assert_equal(
        *(load_file(tmp_path / name / "step_4/model.safetensors") for name in ("single", "resumed"))
    )


def test_predict_command_with_plugin_prints_decoded_labels(topics_run, plugin, tmp_path):
    records = create_records(10, 2)
    texts = write_jsonl(tmp_path / "texts.jsonl", records)
    result = run_cli("predict", topics_run[0], texts, "--plugin", plugin, "--threads", 1)
    expected = ernie_mt.load(topics_run[0], threads=1).predict(row["text"] for row in records)
    assert max(map(len, expected)) > 1
    assert result.stdout.splitlines() == list(map(" ".join, expected))


def test_export_of_plugin_head_raises(topics_run, tmp_path):
    with pytest.raises(ernie_mt.ModelError, match="plugin defines the head topics"):
        ernie_mt.export(topics_run[0], out=tmp_path / "out", to="transformers", head="topics")


def test_predict_without_plugin_names_the_flag(topics_run, monkeypatch):
    monkeypatch.delitem(TASK_REGISTRY, "topics")
    with pytest.raises(ernie_mt.PluginError, match="--plugin"):
        ernie_mt.load(topics_run[0], threads=1).predict(["ka"])


def test_predict_after_late_plugin_load_succeeds(topics_run, plugin, monkeypatch):
    monkeypatch.delitem(TASK_REGISTRY, "topics")
    model = ernie_mt.load(topics_run[0], threads=1)
    with pytest.raises(ernie_mt.PluginError):
        model.predict(["ka"])
    expected = ernie_mt.load(topics_run[0], threads=1, plugin=plugin).predict(["pel pel ka"])
    assert model.predict(["pel pel ka"]) == expected


def test_predict_with_auxiliary_token_task_labels_each_word(settings, tmp_path, request):
    @register("is_ka")
    class IsKa(TokenTask):
        num_labels, label_names = 2, ("other", "ka")

        def labels(self, tokens, masked_input_ids, documents):
            return np.isin(masked_input_ids, documents.corpus.tokenizer.encode("ka"))

    request.addfinalizer(lambda: TASK_REGISTRY.pop("is_ka"))
    tasks = [{"task_name": "mlm"}, {"task_name": "is_ka"}]
    ernie_mt.train(**settings | {"task_group_json": tasks}, num_train_steps=30, out=tmp_path / "a")
    labels = ernie_mt.load(tmp_path / "a", threads=1).predict(["lo ka mi tu ka", ""])
    assert labels == [["other", "ka", "other", "other", "ka"], []]


def test_inspect_with_array_labels_prints_them(settings):
    result = ernie_mt.inspect(**settings | {"task_group_json": [{"task_name": "topics"}]})
    [example, *_] = result["tasks"]["topics"]["examples"]
    expected = [float(keywords in example["text"]) for keywords in KEYWORDS.values()]
    assert json.loads(example["label"]) == expected
    assert f"{expected}: " in render_inspection(result).plain


class PositionHead(TaskHead):
    """Regresses each token's position, from its own position feed."""

    def declare_feeds(self, sizes):
        aligned = FeedSpec((sizes.tokens,), "float32", ("all_pos",))
        positions = FeedSpec((sizes.tokens,), "int64", is_position=True)
        return {"all_pos": positions, self.label_feed: aligned, "all_weight": aligned}

    def collate_feeds(self, batch):
        count = len(batch.tokens.ids)
        return {
            "all_pos": np.arange(count),
            self.label_feed: batch.tokens.position / 64,
            "all_weight": np.full(count, 1 / count),
        }, count

    def build_graph(self, graph):
        outputs = graph.apply_linear(self.layer_name, graph.states["all_pos"], 1)
        errors = graph.paddle.square(outputs.reshape([-1]) - graph.feeds[self.label_feed])
        return outputs, graph.losses.sum_rows({"loss": errors}, graph.feeds["all_weight"])


@pytest.mark.parametrize("options", RUNTIME_OPTIONS[1:], ids=str)
def test_head_with_own_position_feed_matches_reference(options, corpus, register_task, monkeypatch):
    monkeypatch.setattr(accumulator, "MIN_SLICE_TOKENS", 1)
    register_task(head_class=PositionHead)
    harness = EngineHarness(SMALL, corpus, [{"task_name": "custom", "lm_weight": 0}], **options)
    batch, reference = harness.build_batch(0), Reference(harness.config, harness.read_weights())
    feeds = {name: values[: batch.tokens] for name, values in batch.feeds.items()}
    outputs = reference.apply_linear(reference.compute_states(feeds), "heads.custom")[..., 0]
    errors = paddle.square(outputs - paddle.arange(outputs.shape[1], dtype="float64") / 64)
    expected = (
        errors * paddle.to_tensor(get_padded_indices(feeds)[1], "float64")
    ).sum() / batch.tokens

    metrics, gradients = harness.compute_losses_and_gradients(batch)
    assert len(slice_batch(batch.feeds, harness.feed_schema, 2)) == options.get("threads", 1)
    assert metrics["loss"] == pytest.approx(float(expected), rel=1e-5)
    assert_same_gradients(gradients, reference.compute_gradients(expected))


class VectorHead(ExampleHead):
    label_shape = (2,)

    def compute_row_metrics(self, graph, outputs, labels):
        return {"loss": graph.paddle.square(outputs - labels).sum(axis=1)}


@pytest.mark.parametrize("label", [None, 1.0, [1.0], [1.0, np.nan], ["a", "b"]], ids=str)
def test_example_head_with_invalid_label_raises(label, corpus, register_task):
    register_task(label, head_class=VectorHead, num_labels=2)
    with pytest.raises(ernie_mt.PluginError, match="label"):
        ernie_mt.inspect(corpus=corpus.directory, task_group_json=[{"task_name": "custom"}])


def test_example_head_with_loss_of_two_axes_raises(corpus, register_task):
    class Unreduced(VectorHead):
        def compute_row_metrics(self, graph, outputs, labels):
            return {"loss": graph.paddle.square(outputs - labels).sum(axis=1, keepdim=True)}

    register_task([0, 1], head_class=Unreduced, num_labels=2)
    with pytest.raises(ernie_mt.PluginError, match=r"\[rows\]"):
        EngineHarness(SMALL, corpus, [{"task_name": "custom"}])


def test_example_head_with_uncomputed_metric_raises(fast_settings, register_task, tmp_path):
    head_class = type("Incomplete", (VectorHead,), {"metric_names": ("f1",)})
    register_task([0, 1], head_class=head_class, num_labels=2)
    flags = {"task_group_json": [{"task_name": "custom"}], "keep_best": "custom/f1"}
    with pytest.raises(ernie_mt.PluginError, match="f1"):
        ernie_mt.train(**fast_settings | flags, out=tmp_path / "run")


def test_register_with_abstract_head_raises(register_task):
    with pytest.raises(ernie_mt.PluginError, match="compute_row_metrics"):
        register_task(head_class=ExampleHead)
