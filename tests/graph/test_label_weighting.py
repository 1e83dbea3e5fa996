"""Within a step, a task's labels have equal weight however the step is split."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from engine_harness import EngineHarness, assert_same_gradients
from helpers import (
    NO_DROPOUT,
    SMALL,
    build_loader,
    read_metrics,
    write_json,
    write_jsonl,
    write_vocab,
)
from labelled import create_search_rows, write_tsv
from reference import Reference, get_padded_indices

import ernie_mt
from ernie_mt.batching.collator import collate_batch
from ernie_mt.batching.feed_schema import FeedSchema
from ernie_mt.config.loading import load_settings
from ernie_mt.nn.layers import ComputeConfig
from ernie_mt.run_config.inputs import resolve_inputs
from ernie_mt.tasks import load_task_group
from ernie_mt.training import accumulator
from ernie_mt.training.metrics import MajorityBaseline, MetricAccumulator

# (task id, token limit): two unequal micro-batches of each task, and a third of one.
UNEQUAL_BATCHES = [(0, 512), (1, 256), (2, 130), (0, 100), (1, 130), (2, 512), (2, 256)]


def run_step(harness, batches):
    """Return the metrics that a step logs, and the gradient that it applies."""
    harness.train_step(batches)
    metrics, engine = MetricAccumulator(), harness.engine
    loss_factors = engine.label_weighting.read_factors(len(batches))
    for row in zip(batches, engine.accumulator.read_metrics(), loss_factors, strict=True):
        metrics.add(*row)
    # After one step, Adam's first moment is a tenth of the gradient.
    moments = harness.session.read_variables(engine.updater.optimizer_state)
    return metrics.compute_means(), {
        name: 10 * moments[f"{name}.moment1"] for name in engine.parameters
    }


def compute_reference_step(reference, batches):
    """Return each loss summed over all of a task's labels, and divided by their count."""
    sums, label_counts, batch_counts = defaultdict(float), Counter(), Counter()
    for batch in batches:
        task = batch.spec.task_name
        for name, mean in reference.compute_losses(batch).items():
            if name.startswith("token_overlap"):
                key, count = (name, None), len(batch.token_labels["token_overlap"])
            else:
                key, count = (
                    (name, task),
                    batch.masked if name == "lm_loss" else len(batch.examples),
                )
            sums[key] += mean * count
            label_counts[key] += count
            batch_counts[key] += 1
    specs = {batch.spec.task_name: batch.spec for batch in batches}
    means = {key: sums[key] / label_counts[key] for key in sums if key[0] != "loss"}
    loss = lm_loss = 0.0
    for (name, task), mean in means.items():
        task_weight = batch_counts[name, task] / len(batches)
        if name == "lm_loss":
            loss, lm_loss = (
                loss + task_weight * specs[task].lm_weight * mean,
                lm_loss + task_weight * mean,
            )
        elif name == "contrastive_loss":
            loss += task_weight * mean
        elif name.endswith("/loss"):
            loss += task_weight * (specs[task].loss_weight if task else 3.0) * mean
    return {name: mean for (name, _), mean in means.items()} | {"loss": loss, "lm_loss": lm_loss}


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"fixed_shapes": True}], ids=str)
def test_step_with_several_tasks_matches_reference(options, corpus, monkeypatch):
    monkeypatch.setattr(accumulator, "MIN_SLICE_TOKENS", 1)
    harness = EngineHarness(
        SMALL, corpus, micro_batches=len(UNEQUAL_BATCHES), clip_norm=0, **options
    )
    reference = Reference(harness.config, harness.read_weights())
    arguments = [(task_id, seed, limit) for seed, (task_id, limit) in enumerate(UNEQUAL_BATCHES)]
    unpadded = EngineHarness(SMALL, corpus) if harness.feed_schema.fixed_shapes else harness
    expected = compute_reference_step(reference, [unpadded.build_batch(*row) for row in arguments])
    logged, gradients = run_step(harness, [harness.build_batch(*row) for row in arguments])
    for name, value in expected.items():
        assert logged[name] == pytest.approx(float(value), rel=1e-5), name
    assert_same_gradients(gradients, reference.compute_gradients(expected["loss"]))


@pytest.mark.parametrize("magnitude", [1.0, 1e-60, 1e60])
def test_step_with_mask_weights_normalises_over_all_micro_batches(magnitude, corpus, monkeypatch):
    harness = EngineHarness(SMALL, corpus, tasks="mlm", micro_batches=2)
    monkeypatch.setattr(harness.group.tasks[0], "mask_weights", lambda ids, _: magnitude * ids**2)
    batches = [harness.build_batch(0, 0, 512), harness.build_batch(0, 1, 100)]
    reference, losses, weights = Reference(harness.config, harness.read_weights()), [], []
    for batch in batches:
        labels = batch.feeds["mask_label"]
        logits = reference.compute_lm_logits(reference.compute_states(batch.feeds)).numpy()
        logits = logits[get_padded_indices(batch.feeds)[1]][batch.feeds["mask_pos"]]
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels])
        weights += list(labels**2)
    logged, _ = run_step(harness, batches)
    expected = pytest.approx(np.average(losses, weights=weights), rel=1e-5)
    assert (logged["loss"], logged["lm_loss"], logged["mlm/loss"]) == (expected,) * 3


@pytest.fixture(scope="module")
def weighted_batches(corpus):
    """A task group, and two unequal micro-batches in which a token's weight is its id squared."""
    group = load_task_group("mlm")
    group.tasks[0].mask_weights = lambda ids, _: ids**2
    schemas = (FeedSchema(group, [None], 300, 64, batch_size, 0.2) for batch_size in (512, 100))
    return group, [build_loader(corpus, schema).get_batches(1)[0] for schema in schemas]


def test_validation_loss_with_mask_weights_normalises_over_all_micro_batches(weighted_batches):
    metrics, (_, batches), losses = MetricAccumulator(), weighted_batches, [1.0, 5.0]
    for batch, loss in zip(batches, losses, strict=True):
        metrics.add(batch, {"loss": loss, "lm_loss": loss, "lm_acc": 0.0})
    weights = [(batch.feeds["mask_label"] ** 2).sum() for batch in batches]
    assert metrics.compute_means()["mlm/loss"] == pytest.approx(np.average(losses, weights=weights))


def test_majority_baseline_with_mask_weights_counts_weighted_tokens(weighted_batches):
    group, batches = weighted_batches
    baseline, token_weights = MajorityBaseline(group), Counter()
    for batch in batches:
        baseline.add(batch)
        for token in batch.feeds["mask_label"].tolist():
            token_weights[token] += token**2
    expected = max(token_weights.values()) / token_weights.total()
    assert baseline.compute_metrics()["mlm/chance"] == pytest.approx(expected)


def test_step_with_unlabelled_micro_batch_keeps_the_task_weight(corpus, monkeypatch):
    harness = EngineHarness(SMALL, corpus, tasks="mlm", micro_batches=2, clip_norm=0)
    labelled = harness.build_batch(0)
    monkeypatch.setattr(harness.group.tasks[0], "mask_weights", lambda ids, _: 0 * ids)
    expected, expected_gradients = EngineHarness(
        SMALL, corpus, tasks="mlm"
    ).compute_losses_and_gradients(labelled)
    logged, gradients = run_step(harness, [harness.build_batch(0, seed=1), labelled])
    assert logged["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert_same_gradients(gradients, expected_gradients)


def test_step_with_retrieval_logs_the_loss_of_all_its_pairs(trained_run, tmp_path):
    table = write_tsv(tmp_path / "pairs.tsv", ["query", "passage"], create_search_rows(90, 0))
    entry = {"task_name": "retrieval", "table": str(table), "lm_weight": 0}
    settings = {"task_group_json": write_json(tmp_path / "tasks.json", [entry]), "batch_size": 512}
    inputs = resolve_inputs(
        load_settings(None, settings | {"init_checkpoint": trained_run}), tmp_path
    )
    [[documents, _]] = inputs.data.train["retrieval"]
    harness = EngineHarness(
        SMALL, documents.corpus, tasks=inputs.feed_schema.task_group, micro_batches=2
    )
    batches = [harness.build_batch(0, 0, 512), harness.build_batch(0, 1, 100)]
    pair_counts = [len(batch.examples) for batch in batches]
    single = EngineHarness(SMALL, documents.corpus, tasks=harness.group)
    examples, rng = [*batches[0].examples, *batches[1].examples], np.random.default_rng(0)
    merged = collate_batch(examples, single.group.tasks[0], 0, documents, single.feed_schema, rng)
    logged, _ = run_step(harness, batches)
    expected = pytest.approx(single.accumulate_batch(merged)["loss"], rel=1e-5)
    assert pair_counts[0] > 2 * pair_counts[1]
    assert (logged["loss"], logged["retrieval/loss"]) == (expected, expected)


def test_step_on_gpu_fetches_nothing_from_the_device(corpus, monkeypatch):
    harness = EngineHarness(
        SMALL, corpus, compute=ComputeConfig(native_operators=True), micro_batches=2
    )
    run_program, fetched = harness.session.run_program, []

    def record_fetches(program, feeds=None, fetches=()):
        fetched.extend(fetches)
        return run_program(program, feeds, fetches)

    monkeypatch.setattr(harness.session, "run_program", record_fetches)
    monkeypatch.setattr(harness.session, "read_variables", fetched.extend)
    harness.train_step([harness.build_batch(0), harness.build_batch(1)])
    assert fetched == []


@pytest.fixture(scope="module")
def unequal_tagging(tmp_path_factory):
    """Settings for a table of two rows, with 9 and 99 labels, at a learning rate of 0."""
    directory = tmp_path_factory.mktemp("unequal_tagging")
    rows = [
        {"tokens": [word] * count, "tags": [word.upper()] * count}
        for word, count in (("a", 9), ("b", 99))
    ]
    table = str(write_jsonl(directory / "table.jsonl", rows))
    entry = {"task_name": "tagging", "table": table, "valid_table": table, "lm_weight": 0}
    model_config = SMALL | NO_DROPOUT | {"vocab_size": 7, "initializer_range": 0.3}
    return {
        "task_group_json": write_json(directory / "tasks.json", [entry]),
        "tokenizer": write_vocab(directory / "vocab.txt", "ab"),
        "ernie_config_path": write_json(directory / "model.json", model_config),
        "max_seq_len": 101,
        "num_train_steps": 1,
        "learning_rate": 0,
        "threads": 1,
    }


@pytest.mark.parametrize("options", [{}, {"loader_workers": 2}, {"nproc": 2}], ids=str)
def test_step_split_into_micro_batches_logs_the_same_metrics(options, unequal_tagging, tmp_path):
    """Either way the step has the long row once, and the short row nine times."""
    ernie_mt.train(**unequal_tagging, batch_size=202, out=tmp_path / "single")
    ernie_mt.train(
        **unequal_tagging, **options, batch_size=101, micro_batches=2, out=tmp_path / "split"
    )
    [expected], [actual] = (read_metrics(tmp_path / name, "train") for name in ("single", "split"))
    for name in ("tokens", "loss", "tagging/loss", "tagging/acc", "grad_norm"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-5), name
